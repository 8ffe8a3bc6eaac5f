"""What Pascal VOC's entries mean, and what is refused."""

import pytest

from autoassign_jax import InputError, open_dataset
from tests.formats.exports import BOX, described, read, voc, write, write_tree

CORNERS = "<bndbox><xmin>10</xmin><ymin>5</ymin><xmax>50</xmax><ymax>45</ymax></bndbox>"


def test_voc_difficult_objects_are_ignored_regions_and_parts_are_not_boxes(tmp_path):
    corners = "<xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax>"
    part = f"<part><name>paw</name><bndbox>{corners}</bndbox></part>"
    dataset = open_dataset(write(tmp_path / "a.xml", voc(extra=f"{part}<difficult>1</difficult>")))
    assert described(dataset) == [[("cat", BOX)]] and dataset[0].crowd.tolist() == [True]


def test_voc_splits_share_their_classes(tmp_path):
    root = write_tree(tmp_path, {"train/a.xml": voc(name="dog"), "val/a.xml": voc(name="cat")})
    assert open_dataset(root).class_names == open_dataset(root, split="val").class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY x "cat">]>' + voc(name="&x;"), "entities"),
        ('<!DOCTYPE a [<!ENTITY x SYSTEM "a.xml">]>' + voc(name="&x;"), "entities"),
        (voc(extra="<a>" * 200 + "</a>" * 200), "nested deeper"),
        (voc()[:-20], "not valid XML"),
        ("", "not valid XML"),
        (voc().replace("<ymin>5</ymin>", ""), r"(?s)needs a <bndbox>.*b\.xml, object 1"),
    ],
    ids=range(6),
)
def test_bad_voc_is_refused_with_the_place(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        open_dataset(write_tree(tmp_path, {"a.xml": voc(), "b.xml": text}))


@pytest.mark.parametrize(
    "outline",
    [
        "<polygon><x1>10</x1><y1>20</y1><x2>30</x2><y2>5</y2><x3>50</x3><y3>45</y3></polygon>",
        "<polygon><pt><x>10</x><y>5</y></pt><pt><x>50</x><y>9</y></pt><pt><x>20</x><y>45</y></pt></polygon>",
        "<robndbox><cx>30</cx><cy>25</cy><w>40</w><h>40</h><angle>0</angle></robndbox>",
    ],
)
def test_a_voc_outline_becomes_its_box(tmp_path, outline):
    deleted = f"<object><name>dog</name><deleted>1</deleted>{outline}</object></annotation>"
    text = voc().replace(CORNERS, outline).replace("</annotation>", deleted)
    assert read(tmp_path, {"a.xml": text})[0] == [[("cat", BOX)]]


@pytest.mark.parametrize("name", ["Cat", "cat.", "\uff43\uff41\uff54", "cat\u200b"])
def test_class_names_that_look_alike_are_named(tmp_path, name):
    assert read(tmp_path, {"a.xml": voc(name=name), "b.xml": voc()})[1] == ["class names that look alike"]

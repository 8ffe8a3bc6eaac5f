"""What each format's entries mean, and what is refused."""

import json

import pytest

from autoassign_jax.errors import InputError
from autoassign_jax.formats.open import open_dataset
from tests.formats.exports import BOX, YOLO_ROW, coco, described, kinds, voc, write, write_coco, write_tree

YAML = "train: images\nnames: [cat, dog]\n"


def open_yolo(root, labels=f"0 {YOLO_ROW}", description=YAML):
    return open_dataset(
        write_tree(root, {"data.yaml": description, "images/a.jpg": None, "labels/a.txt": labels})
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_every_format_reads_the_same_in_any_encoding(tmp_path, encoding):
    def saved(text):
        return text.replace("\n", "\r\n").encode(encoding)

    document = json.dumps(coco(categories=[(1, "café")]), ensure_ascii=False, indent=1)
    datasets = [
        open_dataset(write_tree(tmp_path / "coco", {"x.json": saved(document)})),
        open_dataset(write_tree(tmp_path / "voc", {"a.xml": saved("\n" + voc(name="café"))})),
        open_yolo(tmp_path / "yolo", saved(f"0 {YOLO_ROW}\n"), saved(YAML.replace("cat", "café"))),
    ]
    for dataset in datasets:
        assert described(dataset) == [[("café", BOX)]]
        assert kinds(dataset.problems) == ["guessed encoding"] * (encoding == "cp1252")


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": ["10", "5.0", " 40", "40,0"], "image_id": "0", "category_id": 1.0, "iscrowd": "false"},
        {"bbox": [], "segmentation": [[10, 5, 30, 20, 20, 9], [50, 45, 40, 40, 45, 30]], "id": None},
        {"area": float("nan"), "segmentation": {"counts": "x", "size": [1, 1]}},
    ],
)
def test_coco_boxes_in_other_spellings(tmp_path, fields):
    dataset = open_dataset(write_coco(tmp_path / "x.json", coco(**fields)))
    assert described(dataset) == [[("cat", BOX)]]
    assert dataset[0].areas.tolist() == [1600] and dataset[0].crowd.tolist() == [False]


def test_coco_keeps_ids_areas_crowds_and_unused_classes(tmp_path):
    document = coco(categories=[(90, "cat"), ("x7", "dog")], area=12.5, iscrowd=1, image_id="frame-1")
    document["images"][0]["id"] = "frame-1"
    document["categories"].insert(0, {"id": 0, "name": "_background_"})
    dataset = open_dataset(write_coco(tmp_path / "x.json", document))
    assert (dataset.class_names, dataset.category_ids) == (("cat", "dog"), (90, "x7"))
    assert (dataset[0].image_id, dataset[0].areas.tolist(), dataset[0].crowd.tolist()) == (
        "frame-1",
        [12.5],
        [True],
    )


def test_an_odd_annotation_among_thousands_leaves_the_others_in_place(tmp_path):
    boxes = [{"image_id": n % 2, "category_id": 1, "bbox": [n, 0, 1, 1]} for n in range(2500)]
    boxes[1200]["bbox"] = None
    dataset = open_dataset(write_coco(tmp_path / "x.json", coco("ab") | {"annotations": boxes}))
    kept = [n for n in range(0, 2500, 2) if n != 1200]
    assert dataset[0].boxes[:, 0].tolist() == kept
    assert list(dataset[0].origin.entries) == [f"number {n + 1}" for n in kept]
    assert [problem.entry for problem in dataset.problems] == ["annotation number 1201"]


def test_coco_edited_by_hand_keeps_its_strings(tmp_path):
    text = json.dumps(coco(categories=[(1, "a//b, ] NaN /*")]))[:-1] + ", // done\n /* all */}"
    assert open_dataset(write(tmp_path / "x.json", text)).class_names == ("a//b, ] NaN /*",)


def test_lvis_names_its_images_by_url(tmp_path):
    document = coco()
    document["images"][0] |= {"file_name": None, "coco_url": "http://images.example/train2017/a.jpg"}
    root = write_tree(
        tmp_path, {"lvis_v1_val.json": document, "train2017/a.jpg": None, "val2017/b.jpg": None}
    )
    assert open_dataset(root)[0].image.shape == (50, 100, 3)


@pytest.mark.parametrize(
    ("fields", "kind"),
    [({"image_id": 9}, "box without an image"), ({"bbox": None}, "annotation without a box")],
)
def test_a_coco_annotation_that_is_left_out_is_named(tmp_path, caplog, fields, kind):
    assert described(open_dataset(write_coco(tmp_path / "x.json", coco(**fields)))) == [[]]
    assert kind in caplog.text and "annotation 70" in caplog.text


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (coco(bbox=[1, 2, 3]), r"(?s)must be \[x, y, width, height\].*annotation 70"),
        (coco(bbox=[1, 2, 3, float("inf")]), "not a plain number"),
        (coco(bbox=[1, 2, 3, "1,234"]), "not a plain number"),
        (coco(category_id=5), 'Category 5 is not in "categories"'),
        (coco(categories=[(1, "cat"), (1, "dog")]), "also called 'cat'"),
        (coco() | {"images": [{"id": 0, "file_name": name} for name in "ab"]}, "also belongs to a"),
        (coco() | {"images": [{"id": 0, "file_name": "a", "width": 1e6, "height": 1e6}]}, "over the limit"),
        (coco() | {"annotations": coco()["annotations"] * 10_001}, "over the limit of 10,000"),
        ('{"images": [],\n "annotations": [}', "line 2, column"),
        ('{"images": [], "x": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(10),
)
def test_bad_coco_is_refused_with_the_place(tmp_path, document, message):
    with pytest.raises(InputError, match=message):
        open_dataset(write_tree(tmp_path, {"x.json": document}))


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("autoassign_jax.formats.coco.MAX_JSON_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        open_dataset(write_coco(tmp_path / "x.json", coco()))


def test_voc_difficult_objects_are_ignored_regions_and_parts_are_not_boxes(tmp_path):
    corners = "<xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax>"
    part = f"<part><name>paw</name><bndbox>{corners}</bndbox></part>"
    dataset = open_dataset(write(tmp_path / "a.xml", voc(extra=f"{part}<difficult>1</difficult>")))
    assert described(dataset) == [[("cat", BOX)]] and dataset[0].crowd.tolist() == [True]


@pytest.mark.parametrize(
    ("name", "declared", "saved"),
    [
        ("猫", "GBK", "gbk"),  # also valid as UTF-8
        ("猫狗", "GBK", "gbk"),
        ("猫狗", "GBK", "utf-8"),
        ("кот", "windows-1251", "cp1251"),
        ("café", "ISO-8859-1", "utf-8"),
        ("café", "utf-16", "utf-8"),
        ("cafés", "utf-16", "utf-8"),
    ],
)
def test_voc_in_its_declared_encoding_or_saved_again_as_utf8(tmp_path, name, declared, saved):
    data = (f'<?xml version="1.0" encoding="{declared}"?>' + voc(name=name)).encode(saved)
    assert open_dataset(write(tmp_path / "a.xml", data)).class_names == (name,)


def test_a_file_that_is_valid_in_two_encodings_is_named(tmp_path):
    data = ('<?xml version="1.0" encoding="GBK"?>' + voc(name="猫")).encode("gbk")
    [problem] = open_dataset(write(tmp_path / "a.xml", data)).problems
    assert problem.kind == "valid in two encodings" and "read as gbk" in problem.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_label_file_is_background_in_any_encoding(tmp_path, caplog, encoding):
    assert described(open_yolo(tmp_path, "".encode(encoding))) == [[]] and not caplog.text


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
    "row",
    [
        f"\n# checked\n 1.0\t{YOLO_ROW} 0.97\n\n",
        "1 0,3 0,5 0,4 0,8",
        "1,0.3,0.5,0.4,0.8",
        "1 0.1 0.1 0.5 0.2 0.3 0.9",
    ],
)
def test_yolo_rows_in_other_spellings(tmp_path, row):
    assert described(open_yolo(tmp_path, row)) == [[("dog", BOX)]]


def test_yolo_keypoints_are_not_taken_for_a_polygon(tmp_path):
    dataset = open_yolo(tmp_path, f"0 {YOLO_ROW} 0.2 0.2 0.3 0.3", YAML + "kpt_shape: [2, 2]")
    assert described(dataset) == [[("cat", BOX)]]


def test_yolo_names_stay_text_and_keep_their_numbers(tmp_path):
    dataset = open_yolo(tmp_path, f"5 {YOLO_ROW}", "train: images\nnames: {5: no, 0: 007, 1: 1e3}")
    assert (dataset.class_names, dataset.category_ids) == (("007", "1e3", "no"), (0, 1, 5))
    assert described(dataset) == [[("no", BOX)]]


@pytest.mark.parametrize("names", ["names:\n\t0: a cat", "names:\xa0[a\xa0cat]", "names:\n\xa0 - a cat"])
def test_yaml_typed_with_tabs_or_pasted_from_a_page(tmp_path, names):
    assert open_yolo(tmp_path, description=f"train: images\n{names}").class_names == ("a cat",)


def test_yolo_names_every_unpaired_or_broken_file(tmp_path):
    write_tree(tmp_path, {"images/b.jpg": None, "labels/c.txt": "", "images/d.jpg": "no", "labels/d.txt": ""})
    found = {problem.kind: problem.file[-5:] for problem in open_yolo(tmp_path).problems}
    assert found == {
        "image without a label file": "b.jpg",
        "label file without an image": "c.txt",
        "unreadable image": "d.jpg",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": f"0 {YOLO_ROW}\n2 {YOLO_ROW}"}, r"(?s)Class 2 has no name.*a\.txt, line 2"),
        ({"labels": "0 30 25 40 40"}, "must be fractions"),
        ({"labels": "0 0.3 0.5"}, "A line must be"),
        ({"labels": "0 nan 0.5 0.1 0.1"}, "not a plain number"),
        ({"description": YAML + "x: !!python/object/apply:print [1]"}, "Tags are never run"),
        ({"description": YAML + "x: " + "[" * 101 + "]" * 101}, "nested deeper"),
        ({"description": YAML + "x: " + "[" * 100_000}, "nested deeper|nesting depth"),
        ({"description": "train: images\nnames: &a [*a]"}, "must be plain text"),
        ({"description": "train: images\nnames: {0: cat, 0: dog}"}, "repeats the key"),
        ({"description": "train: images\nnames: [cat"}, "not valid YAML"),
        ({"description": "train: images\nnames:\n - cat\n\t- dog"}, "line 4.*not tabs"),
    ],
)
def test_bad_yolo_is_refused_with_the_place(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        open_yolo(tmp_path, **arguments)

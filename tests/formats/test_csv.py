"""A table reads alike however it was saved, and one that is in doubt is refused."""

import pytest

from autoassign_jax import InputError, open_dataset
from tests.formats.exports import BOX, described, kinds, write_tree

HEADER = "filename,class,xmin,ymin,xmax,ymax"
ROW = "a.jpg,café,10,5,50,45"


def open_table(root, content, **options):
    return open_dataset(write_tree(root, {"boxes.csv": content, "a.jpg": None, "b.jpg": None}), **options)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", ", "])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_separator_and_encoding_with_a_title_and_empty_rows(tmp_path, separator, encoding):
    lines = ["Boxes of March,,,,,", "", HEADER.upper(), ",,,,,", ROW, "", "# checked"]
    text = "\r\n".join(lines).replace(",", separator)
    assert described(open_table(tmp_path, text.encode(encoding))) == [[("café", BOX)]]


@pytest.mark.parametrize(
    "text",
    [
        "Image Name,X Max (px),Y Max (px),X Min (px),Y Min (px),Label\na.jpg,50,45,10,5,café",
        ',image_id,width,height,bbox,label\n0,a,100,50,"[10.0, 5.0, 40.0, 40.0]",café',
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "café,10,5,40,40,a.jpg,100,50",
        "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax\na,café,1,0.1,0.5,0.1,0.9",
        "image,x_center,y_center,width,height,class\na.jpg,30,25,40,40,café",
        "name,left,top,width,height,label\na.jpg,10,5,40,40,café",
        "images/a.jpg,10,5,50,45,café",
        f"sep=;\n{HEADER.replace(',', ';')}\na.jpg;café;10,0;5,000;50;45",
    ],
)
def test_the_header_says_what_the_numbers_are(tmp_path, text):
    assert described(open_table(tmp_path, text)) == [[("café", BOX)]]


def test_without_a_header_a_class_of_another_script_is_no_number(tmp_path):
    assert described(open_table(tmp_path, "a.jpg,10,5,50,45,类别1")) == [[("类别1", BOX)]]


@pytest.mark.parametrize(
    "numbers",
    ["10.5;5;1,250.25;1,000", "10,5;5;1.250,25;1.000", "10,500;5;1 250,25;1\xa0000", "10.5;5;1'250.25;1e3"],
)
def test_the_table_as_a_whole_shows_its_decimal_mark(tmp_path, numbers):
    text = f"{HEADER.replace(',', ';')}\na.jpg;cat;{numbers}"
    assert described(open_table(tmp_path, text)) == [[("cat", [10.5, 5, 1250.25, 1000])]]


def test_rows_of_an_image_may_lie_apart_and_an_image_may_have_no_box(tmp_path):
    text = f"{HEADER}\na.jpg,1.0,10,5,50,45\nb.jpg,,NaN,NaN,NaN,NaN\n{HEADER}\na.jpg,0.0,10,5,50,45"
    dataset = open_table(tmp_path, text)
    assert described(dataset) == [[("1", BOX), ("0", BOX)], []] and dataset.category_ids == (0, 1)


def test_a_split_column_makes_the_splits(tmp_path):
    text = f"{HEADER},split\n{ROW},TRAIN\nb.jpg,dog,10,5,50,45,validation"
    assert described(open_table(tmp_path, text, split="val")) == [[("dog", BOX)]]


def test_a_table_without_classes_says_so(tmp_path):
    dataset = open_table(tmp_path, "image,xmin,ymin,xmax,ymax\na.jpg,10,5,50,45")
    assert described(dataset) == [[("object", BOX)]] and kinds(dataset.problems) == ["no class names"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER}\n{ROW}\na.jpg,cat,10,5,,45", r"(?s)four numbers.*line 3"),
        (f"{HEADER}\na.jpg,cat,10,5,5,50,45", "more cells than there are columns"),
        (f"{HEADER}\na.jpg,,10,5,50,45", "needs a class name"),
        (f'{HEADER}\na.jpg,cat,10,5,"1,234",45', "not a plain number"),
        (f'{HEADER}\na.jpg,cat,"10,5",5,50.5,45', "decimal commas"),
        ("file,width,height,x,y,width,height\na.jpg,100,50,10,5,40,40", "Two columns are called width"),
        ("Bild,links,rechts,oben,unten,Art\na.jpg,10,50,5,45,cat", "needs a header"),
        ("a.jpg,0,10,5,50,45", "needs a header"),
        ("a.jpg,60,30,20,10,cat", r"look like xywh or cxcywh.*--box-format"),
    ],
)
def test_a_table_in_doubt_is_refused_with_the_cause(tmp_path, text, message):
    write_tree(tmp_path, {"boxes.csv": text, "a.jpg": None})
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path / "boxes.csv")

"""A file reads alike in the usual encodings. In any other, it is named or refused with the cause."""

import json

import pytest

from autoassign_jax import InputError, open_dataset
from tests.formats.exports import (
    BOX,
    YAML,
    YOLO_ROW,
    coco,
    described,
    kinds,
    open_yolo,
    read,
    voc,
    write,
    write_coco,
    write_tree,
)


def in_every_format(root, name, encoding):
    """A data set of the class `name` in each of JSON, XML, YAML and CSV, as saved on Windows."""
    trees = [
        {"x.json": json.dumps(coco(categories=[(1, name)]), ensure_ascii=False, indent=1)},
        {"a.xml": "\n" + voc(name=name)},
        {"data.yaml": YAML.replace("cat", name), "labels/a.txt": f"0 {YOLO_ROW}\n"},
        {"x.csv": f"filename,class,xmin,ymin,xmax,ymax\na.jpg,{name},10,5,50,45"},
    ]
    for number, files in enumerate(trees):
        saved = {path: text.replace("\n", "\r\n").encode(encoding) for path, text in files.items()}
        yield write_tree(root / str(number), saved | {"images/a.jpg": None})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_every_format_reads_the_same_in_the_usual_encodings(tmp_path, encoding):
    for root in in_every_format(tmp_path, "café", encoding):
        assert read(root, {}) == ([[("café", BOX)]], ["guessed encoding"] * (encoding == "cp1252"))


@pytest.mark.parametrize(
    ("name", "encoding"), [("crème", "mac-roman"), ("猫、犬", "shift-jis"), ("кот", "cp1251")]
)
def test_another_encoding_is_named_and_no_installed_detector_has_a_say(tmp_path, monkeypatch, name, encoding):
    monkeypatch.setattr("bs4.dammit.chardet_module", object())  # asking it would fail
    for root in in_every_format(tmp_path, name, encoding):
        dataset = open_dataset(root)
        assert dataset[0].boxes.round(6).tolist() == [BOX] and kinds(dataset.problems) == ["guessed encoding"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_byte_order_mark_is_refused_with_the_cause(tmp_path, encoding):
    for root in in_every_format(tmp_path, "café", encoding):
        with pytest.raises(InputError, match="UTF-16 without a byte-order mark"):
            open_dataset(root)


def test_a_label_file_that_a_crash_filled_with_zeros_is_no_background(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt holds zero bytes"):
        open_yolo(tmp_path, bytes(40))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_label_file_is_background_in_any_encoding(tmp_path, caplog, encoding):
    assert described(open_yolo(tmp_path, "".encode(encoding))) == [[]] and not caplog.text


def open_declared(root, name, declared, saved):
    text = f'<?xml version="1.0" encoding="{declared}"?>' + voc(name=name)
    return open_dataset(write(root / "a.xml", text.encode(saved)))


@pytest.mark.parametrize(
    ("name", "declared"),
    [("猫", "GBK"), ("café", "ISO-8859-1"), ("café", "latin1"), ("café", "utf-16"), ("cafés", "utf-16")],
)
def test_xml_that_was_saved_again_as_utf8_reads_despite_its_declaration(tmp_path, name, declared):
    assert open_declared(tmp_path, name, declared, "utf-8").class_names == (name,)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("猫", "GBK"), ("猫狗", "GBK"), ("кот", "windows-1251")],  # the first is valid UTF-8 too
)
def test_xml_that_declares_another_encoding_is_read_so_and_named_unless_it_is_ascii(
    tmp_path, caplog, name, encoding
):
    assert not open_declared(tmp_path, "cat", encoding, encoding).problems
    assert open_declared(tmp_path, name, encoding, encoding).class_names == (name,)
    assert f"read as {encoding.lower()}" in caplog.text


def test_coco_edited_by_hand_keeps_its_strings(tmp_path):
    text = json.dumps(coco(categories=[(1, "a//b, ] NaN /*")]))[:-1] + ", // done\n /* all */}"
    assert open_dataset(write(tmp_path / "x.json", text)).class_names == ("a//b, ] NaN /*",)


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("autoassign_jax.formats.coco.MAX_JSON_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        open_dataset(write_coco(tmp_path / "x.json", coco()))

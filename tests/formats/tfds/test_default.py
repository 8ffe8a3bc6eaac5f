import hashlib
import logging
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from autoassign_jax import InputError, download
from autoassign_jax.formats.tfds import prepare
from autoassign_jax.formats.tfds.layout import import_tfds
from autoassign_jax.formats.tfds.prepare import ensure_coco
from tests.file_server import dead_url, serving
from tests.formats.tfds.coco_folder import assert_same_as_json, is_tfds_directory, write_zips


@pytest.fixture
def mirror(coco, tmp_path, monkeypatch):
    with serving() as server:
        server.files = write_zips(coco, tmp_path / "zips")
        monkeypatch.setenv("AUTOASSIGN_COCO_URL", server.url)
        yield server


@pytest.fixture
def official(mirror, monkeypatch):
    """The loopback server in the role of COCO's own host, whose files have known hashes."""
    archives = [
        prepare.Archive(path[1:], len(data), hashlib.sha256(data).hexdigest())
        for path, data in mirror.files.items()
    ]
    monkeypatch.setattr(prepare, "COCO_URL", mirror.url)
    monkeypatch.setattr(prepare, "ARCHIVES", archives)
    return mirror


def test_missing_coco_is_announced_downloaded_and_prepared_once(mirror, coco, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        assert ensure_coco() == tmp_path / "tfds"
    assert "20.4 GB" in caplog.text and all(record.levelno == logging.INFO for record in caplog.records)
    assert_same_as_json(ensure_coco(), coco)
    assert len(mirror.requests) == 3
    assert not list((tmp_path / "tfds").rglob("*.zip*"))


def test_a_subset_in_cocos_place_is_pointed_out(coco, tmp_path, caplog):
    prepare.prepare_coco(tmp_path / "tfds", coco)
    ensure_coco()
    assert "not the whole of COCO 2017: it has 9 train and 4 validation images" in caplog.text


def test_an_interrupted_download_goes_on_where_it_stopped(official, coco, tmp_path):
    official.cuts["/zips/val2017.zip"] = [2000, 0]
    with pytest.raises(InputError, match="what has arrived is kept"):
        ensure_coco()
    assert not is_tfds_directory(tmp_path / "tfds")
    official.requests.clear()
    assert_same_as_json(ensure_coco(), coco)
    assert official.requests == [("/zips/val2017.zip", "bytes=2000-")]


def flip_a_byte(server):
    data = bytearray(server.files["/zips/train2017.zip"])
    data[1000] ^= 1
    server.files["/zips/train2017.zip"] = bytes(data)


def test_a_damaged_download_fails_its_hash(official):
    flip_a_byte(official)
    with pytest.raises(InputError, match="SHA-256"):
        ensure_coco()


def test_a_damaged_download_from_a_mirror_fails_its_crc(mirror):
    flip_a_byte(mirror)
    with pytest.raises(InputError, match=r"train2017\.zip: Bad CRC"):
        ensure_coco()


def test_too_little_disk_is_reported_before_the_download(official, monkeypatch):
    only_the_zips = sum(map(len, official.files.values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=only_the_zips))
    with pytest.raises(InputError, match="GB free"):
        ensure_coco()
    assert not official.requests


@pytest.mark.parametrize("hangs", [False, True])
def test_offline_the_ways_forward_are_named(monkeypatch, hangs):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.2)
    with dead_url(hangs=hangs) as url:
        monkeypatch.setenv("AUTOASSIGN_COCO_URL", url)
        with pytest.raises(InputError, match=r"(?s)20\.4 GB.*--data.*prepare-coco --from.*quickstart"):
            ensure_coco()


@pytest.mark.parametrize("module", ["tensorflow_datasets", "array_record.python.array_record_module"])
def test_without_tfds_the_recipe_says_what_it_needs_before_the_download(mirror, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"cannot be imported.*Python 3\.11 to 3\.14.*--data"):
        ensure_coco()
    assert not mirror.requests


def test_the_archives_are_those_of_tfdss_checksum_list():
    listed = (Path(import_tfds().__file__).parent / "url_checksums/coco.txt").read_text()
    for archive in prepare.ARCHIVES:
        assert f"{prepare.COCO_URL}/{archive.path}\t{archive.size}\t{archive.sha256}\t" in listed

import pytest

from tests.file_server import dead_url
from tests.formats.tfds.coco_folder import write_coco


@pytest.fixture(autouse=True)
def _never_the_real_coco(monkeypatch, tmp_path):
    with dead_url() as url:
        monkeypatch.setenv("AUTOASSIGN_COCO_URL", url)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("AUTOASSIGN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "source")

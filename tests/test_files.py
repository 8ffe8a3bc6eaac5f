"""Numbered folders, and addresses where a local path is needed."""

import itertools

import pytest

from autoassign_jax import InputError
from autoassign_jax.files import folder_suffixes
from autoassign_jax.remote import place, require_local


def test_the_numbers_of_existing_folders_come_first(tmp_path):
    for name in ("run.1-3", "run.1-12", "run.1-04", "run.1-x", "runs1-2"):
        (tmp_path / name).mkdir()
    assert list(itertools.islice(folder_suffixes(tmp_path / "run.1"), 5)) == ["-3", "-12", "", "-2", "-4"]


@pytest.mark.parametrize("address", ["s3://me:s3cr@place/x", "https:/place/x?key=s3cr", "me:s3cr@place/1"])
def test_an_address_is_refused_without_its_secrets(address):
    with pytest.raises(InputError, match="--out must be a local path") as refusal:
        require_local(address, "--out")
    assert "s3cr" not in str(refusal.value)


def test_a_windows_path_is_no_address():
    require_local("C:\\photos\\me@home.jpg", "--out")


def test_a_local_folder_does_not_stand_in_for_an_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s3:/bucket/run").mkdir(parents=True)
    with pytest.raises(InputError, match="only local folders and gs://"):
        place("s3://bucket/run")

import hashlib
import shutil
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from autoassign_jax import InputError
from autoassign_jax import download as module
from autoassign_jax.download import cached_download, download
from tests.file_server import dead_url, serving

DATA = np.random.default_rng(0).bytes(50_000)
SHA256 = hashlib.sha256(DATA).hexdigest()


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AUTOASSIGN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def server():
    with serving() as server:
        server.files["/a"] = DATA
        yield server


def interrupt(server, destination):
    """Leave a download that has its first 20,000 bytes."""
    server.cuts["/a"] = [20_000, 0]
    with pytest.raises(InputError, match="what has arrived is kept"):
        download(f"{server.url}/a", destination)
    assert not destination.exists()
    server.requests.clear()


def test_a_file_is_fetched_once(server, tmp_path):
    for _ in range(2):
        path = download(f"{server.url}/a", tmp_path / "new" / "a", sha256_prefix=SHA256[:8], size=len(DATA))
        assert path.read_bytes() == DATA
    assert len(server.requests) == 1


def test_broken_connections_are_resumed(server, tmp_path):
    server.cuts["/a"] = [10_000, 15_000]
    assert download(f"{server.url}/a", tmp_path / "a").read_bytes() == DATA
    assert [wanted for _, wanted in server.requests] == [None, "bytes=10000-", "bytes=25000-"]


@pytest.mark.parametrize("honours_range", [True, False])
def test_the_next_run_completes_an_interrupted_download(server, tmp_path, honours_range):
    interrupt(server, tmp_path / "a")
    server.honours_range = honours_range
    assert download(f"{server.url}/a", tmp_path / "a").read_bytes() == DATA
    assert server.requests == [("/a", "bytes=20000-")]


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:100]], ids=["same size", "shorter"])
def test_a_file_that_changed_on_the_server_is_not_spliced(server, tmp_path, new):
    interrupt(server, tmp_path / "a")
    server.files["/a"] = new
    assert download(f"{server.url}/a", tmp_path / "a").read_bytes() == new


@pytest.mark.parametrize(
    ("check", "message"), [({"sha256_prefix": "0" * 8}, SHA256), ({"size": 7}, "50000 bytes, not 7")]
)
def test_the_wrong_content_is_discarded(server, tmp_path, check, message):
    with pytest.raises(InputError, match=message):
        download(f"{server.url}/a", tmp_path / "a", **check)
    assert {path.name for path in tmp_path.iterdir()} <= {"a.lock"}


def test_a_damaged_copy_is_replaced(server, tmp_path):
    (tmp_path / "a").write_bytes(DATA[:-1])
    assert download(f"{server.url}/a", tmp_path / "a", sha256_prefix=SHA256).read_bytes() == DATA


def test_two_processes_at_once_fetch_it_once(server, tmp_path):
    program = (
        "import logging, pathlib, sys; from autoassign_jax.download import download;"
        "logging.basicConfig(level='INFO', stream=sys.stdout);"
        "print(len(download(sys.argv[1], pathlib.Path(sys.argv[2])).read_bytes()))"
    )
    command = [sys.executable, "-u", "-c", program, f"{server.url}/a", tmp_path / "a"]
    others = []

    def start_another_and_see_it_wait():
        server.before_body = lambda: None
        other = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        others.append((other, other.stdout.readline()))

    server.before_body = start_another_and_see_it_wait
    assert download(f"{server.url}/a", tmp_path / "a").read_bytes() == DATA
    [(other, first_line)] = others
    assert "Waiting for another process" in first_line
    assert other.communicate()[0].strip() == str(len(DATA))
    assert len(server.requests) == 1


@pytest.mark.parametrize(("hangs", "message"), [(False, "refused"), (True, "no answer within 0.2 seconds")])
def test_being_offline_is_an_input_error(tmp_path, monkeypatch, hangs, message):
    if hangs:
        monkeypatch.setattr(module, "TIMEOUT_SECONDS", 0.2)
    with dead_url(hangs=hangs) as url, pytest.raises(InputError, match=message):
        download(f"{url}/a", tmp_path / "a")
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("stage", ["name lookup", "body"])
def test_a_hang_at_any_other_stage_is_given_up_on(server, tmp_path, monkeypatch, stage):
    released = threading.Event()
    monkeypatch.setattr(module, "TIMEOUT_SECONDS", 0.2)
    if stage == "body":
        server.before_body = released.wait
    else:
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: released.wait() and [])
    try:
        with pytest.raises(InputError, match="no answer"):
            download(f"{server.url}/a", tmp_path / "a")
    finally:
        released.set()


def test_a_missing_file_is_reported_without_the_urls_secret(server, tmp_path):
    with pytest.raises(InputError, match="HTTP 404") as error:
        download(f"{server.url}/missing?token=secret", tmp_path / "a")
    assert "secret" not in str(error.value)


def test_a_full_disk_is_reported_before_the_transfer(server, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(InputError, match="GB free"):
        download(f"{server.url}/a", tmp_path / "a")


def test_only_web_urls_are_accepted(tmp_path):
    (tmp_path / "b").write_bytes(DATA)
    with pytest.raises(InputError, match="not an http or https URL"):
        download((tmp_path / "b").as_uri(), tmp_path / "a")


def fetched(url):
    with cached_download(url) as path:
        return path.read_bytes()


@pytest.mark.parametrize("pattern", ["/resnet50-{}.pth", "/w-{}.pth.tar?raw=1", "/w.pth#sha256={}"])
def test_a_hash_that_the_user_or_the_publisher_vouches_for_is_checked(server, monkeypatch, pattern):
    if "#" not in pattern:
        monkeypatch.setattr(module, "HASHED_NAMES", (server.url,))
    right, wrong = pattern.format(SHA256[:8]), pattern.format("abcdef12")
    server.files = {url.partition("#")[0].partition("?")[0]: DATA for url in (right, wrong)}
    assert fetched(server.url + right) == DATA
    with pytest.raises(InputError, match="does not start with abcdef12"):
        fetched(server.url + wrong)


@pytest.mark.parametrize("name", ["w.pth", "resnet50_msra-5891d200.pth"])
def test_other_files_are_taken_in_silence_and_told_apart_by_url(server, tmp_path, caplog, name):
    server.files = {f"/one/{name}": b"1", f"/two/{name}": b"2"}
    assert [fetched(server.url + path) for path in server.files] == [b"1", b"2"]
    assert len(list((tmp_path / "cache").rglob(name))) == 2 and not caplog.records


def test_a_malformed_hash_is_refused(server):
    with pytest.raises(InputError, match="hex digits"):
        fetched(f"{server.url}/a#sha256=xyz")


def test_a_servers_error_and_a_failed_name_lookup_are_tried_again(server, tmp_path, monkeypatch):
    lookup, failures = socket.getaddrinfo, [socket.gaierror(socket.EAI_AGAIN, "Temporary failure")]

    def flaky_lookup(*arguments, **options):
        if failures:
            raise failures.pop()
        return lookup(*arguments, **options)

    monkeypatch.setattr(module, "RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setattr(socket, "getaddrinfo", flaky_lookup)
    server.errors["/a"] = [503, 500]
    assert download(f"{server.url}/a", tmp_path / "a").read_bytes() == DATA
    for errors, requests in (([502] * 9, 4), ([403] * 9, 1)):
        server.errors["/a"], server.requests = list(errors), []
        with pytest.raises(InputError, match=f"HTTP {errors[0]}"):
            download(f"{server.url}/a", tmp_path / "b")
        assert len(server.requests) == requests

"""The ready model and the hub's models, from servers of the tests' own."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from autoassign_jax import BackboneConfig, Config, Detector, InputError, ModelConfig, build_model, load_config
from autoassign_jax.cli import prepare_coco
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.weights import hub
from tests.file_server import dead_url, serving
from tests.formats.tfds.coco_folder import write_coco, write_zips
from tests.weights.detectors import GOLDEN, assert_same_tensors, tiny_detector

CHECKPOINT = (GOLDEN / "tiny_caffe.pth").read_bytes()
NAME = "/auto_assign_20210413_115540-5e17991f.pth"
"""As with some of OpenMMLab's files, the end of the name is not the start of the hash."""


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """It stands in for both the publisher and the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOASSIGN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with serving() as server:
        monkeypatch.setenv("AUTOASSIGN_COCO_MODEL_URL", server.url + NAME)
        point_the_hub_at(server.url, monkeypatch)
        server.files[NAME] = CHECKPOINT
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that the hub's client would have waited."""
    pauses = []
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=pauses.append))
    return pauses


def point_the_hub_at(url, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )


def publish(server, spec, files, commit="a" * 40):
    """Put a model on the stand-in hub. Returns the address of its files at the revision that is asked for."""
    name, _, revision = spec.partition("@")
    tree = [{"type": "file", "path": path, "size": len(data), "oid": path} for path, data in files.items()]
    revision = revision or hub.REVISIONS.get(name, "main")
    server.files[f"/api/models/{name}/tree/{commit}"] = json.dumps(tree).encode()
    for known_as in (revision, commit):
        server.files[f"/api/models/{name}/revision/{known_as}"] = json.dumps(
            {"id": name, "sha": commit}
        ).encode()
        server.files |= {f"/{name}/resolve/{known_as}/{path}": data for path, data in files.items()}
    server.headers["X-Repo-Commit"] = commit
    return f"/{name}/resolve/{revision}"


def test_coco_resumes_its_download_and_is_then_kept_converted(server, tmp_path):
    server.cuts[NAME] = [1000, 0]
    with pytest.raises(InputError, match="what has arrived is kept"):
        Detector.load("coco")
    wanted = Detector.load(GOLDEN / "tiny_caffe.pth")
    assert_same_tensors(tensors_of(Detector.load("coco").model), tensors_of(wanted.model))
    assert server.requests[-1] == (NAME, "bytes=1000-") and not list(tmp_path.rglob("*.pth"))

    server.requests.clear()
    config = Config(init_from=load_config("finetune_coco").init_from)
    assert_same_tensors(tensors_of(build_model(config, wanted.class_names)), tensors_of(wanted.model))
    assert not server.requests
    next(tmp_path.rglob("*.safetensors")).write_bytes(b"damaged")
    assert Detector.load("coco").class_names == wanted.class_names and server.requests


def test_a_download_with_another_hash_than_the_users_is_refused(server, monkeypatch):
    monkeypatch.setenv("AUTOASSIGN_COCO_MODEL_URL", f"{server.url}{NAME}#sha256=5e17991f")
    with pytest.raises(InputError, match="SHA-256"):
        Detector.load("coco")


@pytest.mark.parametrize("content", [CHECKPOINT[:-100], b"<html>Log in</html>"], ids=["cut", "page"])
def test_a_download_that_is_no_whole_checkpoint_is_not_kept(server, content):
    server.files[NAME] = content
    with pytest.raises(InputError, match=r"as a PyTorch checkpoint.*fetched again next time"):
        Detector.load("coco")
    server.files[NAME] = CHECKPOINT
    assert Detector.load("coco").class_names


def test_the_data_set_and_the_checkpoint_each_have_their_own_mirror(server, tmp_path, monkeypatch):
    with serving() as mirror:
        mirror.files = write_zips(write_coco(tmp_path / "source"), tmp_path / "zips")
        monkeypatch.setenv("AUTOASSIGN_COCO_URL", mirror.url)
        assert Detector.load("coco").class_names
        assert prepare_coco.main(["--to", "tfds"]) == 0
    assert {path for path, _ in mirror.requests} == mirror.files.keys()
    assert [path for path, _ in server.requests] == [NAME]


def test_a_local_model_called_coco_wins_but_a_data_set_does_not(server, tmp_path):
    tiny_detector().save("coco")
    assert Detector.load("coco").class_names[1] == "猫" and not server.requests
    shutil.rmtree("coco")
    (tmp_path / "coco" / "val2017").mkdir(parents=True)
    assert Detector.load("coco").class_names[1] != "猫"


def test_a_saved_model_loads_by_its_hub_name_and_then_without_the_hub(server, tmp_path, monkeypatch):
    saved = tiny_detector()
    saved.min_score = 0.7
    saved.save("upload")
    earlier = f"weights-{'0' * 16}.safetensors"
    files = {file.name: file.read_bytes() for file in Path("upload").iterdir()}
    publish(server, "someone/pets", files | {earlier: b"of an earlier upload"})
    publish(server, "someone/notes", {"README.md": b"No model."})
    for name in ("someone/pets", "someone/pets@main"):
        assert_same_tensors(tensors_of(Detector.load(name).model), tensors_of(saved.model))
    assert not list(tmp_path.rglob(earlier))
    server.headers["X-Error-Code"] = "EntryNotFound"
    with pytest.raises(InputError, match="someone/notes is not a saved model"):
        Detector.load("someone/notes")
    server.headers["X-Error-Code"] = "RepoNotFound"
    with pytest.raises(InputError, match=r"someone/typo is no file or folder.*Check the name"):
        Detector.load("someone/typo")

    with dead_url() as url:
        point_the_hub_at(url, monkeypatch)
        assert Detector.load("someone/pets").min_score == 0.7
        with pytest.raises(InputError, match="cannot be fetched"):
            Detector.load("someone/else")
    with dead_url(hangs=True) as url:
        point_the_hub_at(url, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        assert Detector.load("someone/pets").min_score == 0.7


@pytest.mark.parametrize("name", ["runs/typo", "here/typo", "models/best.pth", "a/b/c", "./a/b"])
def test_a_mistyped_path_is_not_sent_to_the_hub(server, tmp_path, name):
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match="There is no"):
        Detector.load(name)
    assert not server.requests


def test_the_card_shows_names_as_text_and_spares_a_readme_of_the_users(tmp_path):
    saved = tiny_detector()
    saved.class_names = ("<script>", "a|b", "[x](y)\n# z")
    saved.save("model")
    card = (tmp_path / "model" / "README.md").read_text("utf-8")
    assert all(text in card for text in (r"\<script\>", r"a\|b", r"\[x\]\(y\)\\n\# z"))
    assert json.loads(card.split("```json")[1].strip("`\n"))["resize"]["long_side"] == 90
    (tmp_path / "model" / "README.md").write_text("Mine")
    saved.save("model")
    assert (tmp_path / "model" / "README.md").read_text() == "Mine"


BACKBONE = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"the same"}


@pytest.mark.parametrize("spec", ["timm/resnet18.a1_in1k", "owner/net@v2", "owner/net"])
def test_a_backbone_comes_from_its_pinned_revision_despite_a_passing_error(server, spec):
    folder = publish(server, spec, BACKBONE, hub.REVISIONS.get(spec, "a" * 40))
    server.errors[f"{folder}/config.json"] = [503]
    weights = hub.hub_weights(spec)
    assert {file.name for file in weights.parent.iterdir()} == {"config.json", "model.safetensors"}
    assert weights.read_bytes() == b"weights"


def test_a_rate_limit_is_waited_out(server, pauses):
    folder = publish(server, "owner/net", BACKBONE)
    server.headers["RateLimit"] = '"resolvers";r=0;t=55'
    server.errors[f"{folder}/config.json"] = [429, 429]
    assert hub.hub_weights("owner/net").read_bytes() == b"weights"
    assert sum(pauses) >= 55


def test_a_backbone_needs_no_config_and_may_be_in_pytorchs_format(server):
    publish(server, "owner/net", {"pytorch_model.bin": b"weights"})
    server.headers["X-Error-Code"] = "EntryNotFound"
    assert hub.hub_weights("owner/net").name == "pytorch_model.bin"


def test_an_outage_after_the_first_file_is_not_blamed_on_the_name(server):
    publish(server, "owner/net", BACKBONE)
    server.errors[f"/api/models/owner/net/tree/{'a' * 40}"] = [503] * 99
    with pytest.raises(InputError, match="try again later"):
        hub.hub_weights("owner/net")
    server.errors.clear()
    assert hub.hub_weights("owner/net").read_bytes() == b"weights"


def as_backbone(name):
    return build_model(Config(model=ModelConfig(backbone=BackboneConfig(weights=name))), ["thing"])


@pytest.mark.parametrize("load", [Detector.load, as_backbone])
@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (429, None, "Try again later.*429 Too Many Requests"),
        (503, None, "Try again later.*503 Service Unavailable"),
        (401, "GatedRepo", "is gated.*hf auth login"),
        (401, "RepoNotFound", "Check the name.*Repository Not Found"),
        (404, "RevisionNotFound", "Check the revision"),
    ],
)
def test_the_hubs_own_reason_is_passed_on(server, load, status, code, message):
    server.headers |= {"X-Error-Code": code} if code else {}
    server.errors = {f"/owner/net/resolve/main/{x}": [status] * 99 for x in ("config.json", "model.json")}
    with pytest.raises(InputError, match=f"(?s){message}") as refusal:
        load("owner/net")
    assert ("Check the name" in str(refusal.value)) == (code == "RepoNotFound")


def test_every_hub_backbone_of_the_shipped_configs_is_pinned():
    backbones = [
        load_config(path).model.backbone for path in (Path(__file__).parents[2] / "configs").glob("*.py")
    ]
    names = {
        name for x in backbones for name in (x.weights, x.vit.detail_weights) if name and "://" not in name
    }
    assert names and names <= hub.REVISIONS.keys()

import filelock
import pytest

from tests.training.runs import Trainer, write_data


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    """A folder that the workers of pytest-xdist share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if base.name.startswith("popen-") else base


@pytest.fixture(scope="session")
def trainer(workshop):
    with filelock.FileLock(workshop / "data.lock"):
        if not (workshop / "scenes").exists():
            write_data(workshop / "scenes")
    return Trainer(workshop / "scenes")


@pytest.fixture(scope="session")
def reference(trainer, workshop):
    """The folder of an unbroken run on one device, with the checkpoint of every step. Do not change it."""
    with filelock.FileLock(workshop / "reference.lock"):
        if not (workshop / "reference" / "detections.png").exists():
            trainer.run(workshop / "reference", "--runtime.keep-checkpoints", "99")
    return workshop / "reference"

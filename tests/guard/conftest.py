import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_garbage_collection():
    """Every fallback collects garbage. Spare it the objects of all the libraries that are loaded."""
    gc.freeze()
    yield
    gc.unfreeze()

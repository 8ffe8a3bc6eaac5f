import functools
import json
import math

import pytest

from autoassign_jax import Config, InputError, LossConfig, ModelConfig, load_config
from autoassign_jax.config.records import flatten, from_record, to_record, with_fields


@pytest.mark.parametrize("name", ["autoassign_1x", "quickstart", "finetune"])
def test_a_config_comes_back_from_json(name):
    config = load_config(name)
    assert from_record(Config, json.loads(json.dumps(to_record(config)))) == config != Config()


def test_a_record_from_an_older_version_gets_defaults_and_one_from_a_newer_is_refused():
    assert from_record(Config, {"model": {"channels": 64}}) == Config(model=ModelConfig(channels=64))
    with pytest.raises(InputError, match=r"ModelConfig has no field 'wings'\. A newer"):
        from_record(Config, {"model": {"wings": 2}})


def test_dotted_names_change_their_fields_together_and_no_other():
    changes = {"seed": 3, "data.resize.short_side": 2000, "data.resize.long_side": 3000}
    before, after = (dict(flatten(to_record(c))) for c in (Config(), with_fields(Config(), changes)))
    assert after == before | changes


def test_a_function_is_stored_by_name_and_never_imported_from_one():
    record = to_record(LossConfig(box_loss=math.dist))
    assert record["box_loss"] == "math.dist"
    with pytest.raises(InputError, match=r"loss\.box_loss must be a function"):
        from_record(LossConfig, record)


def test_a_function_without_a_name_of_its_own_is_refused():
    def nested(boxes, box): ...

    for function in (lambda boxes, box: 0, functools.partial(math.dist), nested):
        with pytest.raises(InputError, match=r"loss\.box_loss is stored by name.*top level"):
            to_record(Config(loss=LossConfig(box_loss=function)))

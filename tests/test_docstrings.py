"""Each public docstring describes its arguments, and its examples run and print what they say."""

import dataclasses
import doctest
import functools
import inspect
from pathlib import Path

import docstring_parser
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import autoassign_jax as aa
from tests import examples

PUBLIC = {name: getattr(aa, name) for name in aa.__all__ if callable(getattr(aa, name))}
METHODS = {
    f"{owner.__name__}.{name}": getattr(owner, name)
    for owner in (aa.Detector, aa.Dataset, aa.Prediction)
    for name in vars(owner)
    if not name.startswith("_") and inspect.isroutine(getattr(owner, name))
}
DOCUMENTED = PUBLIC | METHODS
LIBRARIES = {"np": np, "jnp": jnp, "jax": jax, "nnx": nnx, "optax": optax}
STANDARD = {"functools": functools, "dataclasses": dataclasses, "Path": Path}


def parameters_of(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    function = value.__init__ if inspect.isclass(value) and issubclass(value, nnx.Module) else value
    return [name for name in inspect.signature(function).parameters if name != "self" and name[0] != "_"]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_describes_each_argument(name):
    docstring = docstring_parser.parse_from_object(DOCUMENTED[name], docstring_parser.DocstringStyle.GOOGLE)
    described = {word.strip("*") for entry in docstring.params for word in entry.arg_name.split(", ")}
    assert set(parameters_of(DOCUMENTED[name])) <= described


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::autoassign_jax.OutOfMemoryWarning")
def test_the_examples_run(untrained, tmp_path, monkeypatch):
    """As one test, so that the examples share their compilations."""
    monkeypatch.chdir(tmp_path)
    examples.refuse_network(monkeypatch)
    names = {name: getattr(aa, name) for name in aa.__all__} | LIBRARIES | STANDARD | {"__name__": "__main__"}
    names |= {"load_config": examples.load_quick_config, "train": examples.train_briefly}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name, value in DOCUMENTED.items():
        test = doctest.DocTestParser().get_doctest(inspect.getdoc(value), names, name, None, None)
        examples.write_placeholders("".join(example.source for example in test.examples), untrained)
        runner.run(test)
    assert runner.tries and not runner.failures

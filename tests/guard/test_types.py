"""What editors and type checkers see of `oom_guard`."""

import inspect
import re
from pathlib import Path
from typing import get_args, get_overloads, get_type_hints

import pytest

from autoassign_jax import oom_guard

PROGRAM = """\
from typing import assert_type
from autoassign_jax.guard import oom_guard

def scale(x: float, *, by: int = 2) -> float:
    return x * by

class Model:
    @oom_guard(split={"x": 0}, out_axes="mean")
    def apply(self, x: float) -> str:
        return ""

assert_type(oom_guard(scale)(1.0, by=3), float)
assert_type(oom_guard(split=(0, None))(scale)(1.0), float)
assert_type(Model().apply(1.0), str)
oom_guard(scale)("text")  # wrong
oom_guard(remember=True)(scale)(1.0, times=3)  # wrong
oom_guard(scale, bf16=False)  # wrong
oom_guard(cpu="no")  # wrong
"""


def test_the_signature_and_its_overloads_name_the_same_options():
    hints = get_type_hints(oom_guard)
    options = list(inspect.signature(oom_guard).parameters)[1:]
    with_function, without = get_overloads(oom_guard)
    for overload in (with_function, without):
        [keywords] = get_args(get_type_hints(overload)["options"])
        assert {name: hints[name] for name in options} == get_type_hints(keywords)


@pytest.mark.slow
def test_a_type_checker_knows_the_options_and_the_wrapped_function(tmp_path, monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(PROGRAM)
    # Without JAX's own types, which take a minute to read.
    output, _, _ = mypy.run(["program.py", "--no-site-packages", "--follow-imports=silent"])
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", output))) == wrong, output

"""`autoassign doctor`."""

import dataclasses
from collections.abc import Sequence

import tyro


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Print the versions and devices, check the numbers and oom_guard on the first device, and time a
    training step. The output is meant for a bug report. The exit status is 1 if a check fails."""

    no_timing: tyro.conf.FlagCreatePairsOff[bool] = False
    """Leave out the training step, which takes minutes."""


def main(argv: Sequence[str]) -> int:
    arguments = tyro.cli(Arguments, args=list(argv), prog="autoassign doctor")

    from autoassign_jax.doctor import report

    return 0 if report(times_step=not arguments.no_timing) else 1

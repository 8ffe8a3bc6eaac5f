"""Where the time of a full-size step goes on a CPU, for docs/performance.md.

python -m benchmarks.step_profile
"""

from autoassign_jax.cli.main import tune_process

tune_process()

import collections  # noqa: E402
import dataclasses  # noqa: E402
import re  # noqa: E402
import tempfile  # noqa: E402
import timeit  # noqa: E402
from pathlib import Path  # noqa: E402
from typing import NamedTuple  # noqa: E402

import jax  # noqa: E402
from flax import nnx  # noqa: E402

from autoassign_jax import AutoAssign, Config, ModelConfig  # noqa: E402
from autoassign_jax.structures import Batch  # noqa: E402
from autoassign_jax.training.compiled_step import preferred_plan  # noqa: E402
from benchmarks import pages, synthetic, workload  # noqa: E402

PARTS = ("norm", "loss", "backbone", "neck", "towers", "optimiser")
"""The package's named scopes. An operation counts for the first that it lies in."""
INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*)", re.MULTILINE)


def seconds_by_part(training: synthetic.SyntheticTraining) -> collections.Counter[str]:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            training()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    instructions, totals = dict(INSTRUCTION.findall(training.compiled().as_text())), collections.Counter()
    for event in (event for plane in trace.planes for line in plane.lines for event in line.events):
        text = instructions.get(event.name)
        if text and not re.search(r" (while|call|conditional)\(", text):  # these hold other events
            scopes = re.findall(r"\w+", text.partition("op_name=")[2])
            totals[next((part for part in PARTS if part in scopes), "other")] += event.duration_ns / 1e9
    return totals


class Profile(NamedTuple):
    seconds: float
    gigaflop: float
    plain_gigaflop: float
    parts: collections.Counter[str]


def profile(model: AutoAssign, config: Config, shape: synthetic.Shape) -> Profile:
    batch = Batch.abstract(workload.BATCH, shape, workload.TYPICAL_BOXES)
    memory = preferred_plan(dataclasses.replace(config, batch_size=workload.BATCH), batch)
    training = synthetic.SyntheticTraining(
        model, workload.BATCH, memory, shape=shape, optimizer=config.optimizer
    )
    seconds = min(timeit.repeat(training, number=1, repeat=4))
    done, plain = (
        workload.BATCH * synthetic.flops_per_image(model.config, x, shape) / 1e9 for x in ("matmul", "xla")
    )
    return Profile(seconds, done, plain, seconds_by_part(training))


def column(step: Profile, peak: float) -> dict[str, str]:
    speed = step.gigaflop / step.seconds
    return {
        "Time of a step": f"{step.seconds:.3g} s",
        "Work": f"{step.gigaflop:,.0f} GFLOP",
        "Work with plain convolutions": f"{step.plain_gigaflop:,.0f} GFLOP",
        "Speed": f"{speed:.0f} GFLOP/s",
        f"Share of the {peak:.0f} GFLOP/s of a large matrix product": f"{speed / peak:.0%}",
    } | {f"Time in: {part}": f"{step.parts[part] / step.parts.total():.1%}" for part in (*PARTS, "other")}


def main() -> None:
    step = profile(AutoAssign(ModelConfig(), rngs=nnx.Rngs(0)), Config(), workload.FULL_SIZE)
    rows = column(step, synthetic.peak_flops(3072, "float32") / 1e9).items()
    header = "", "`autoassign_1x`, 2 x 800 x 1344"
    pages.publish("performance.md", "profile", pages.markdown_table(header, rows))


if __name__ == "__main__":
    main()

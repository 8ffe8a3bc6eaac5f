"""Where the time of a full-size step goes on a CPU. It writes the profile of docs/performance.md.

python -m benchmarks.step_profile
"""

from autoassign_jax.cli.process import tune_process

tune_process()

import collections  # noqa: E402
import re  # noqa: E402
import tempfile  # noqa: E402
import timeit  # noqa: E402
from pathlib import Path  # noqa: E402

import jax  # noqa: E402
from flax import nnx  # noqa: E402

from autoassign_jax import AutoAssign, ModelConfig  # noqa: E402
from autoassign_jax.training.step import MemoryPlan  # noqa: E402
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


def main() -> None:
    model = AutoAssign(ModelConfig(), rngs=nnx.Rngs(0))
    training = synthetic.SyntheticTraining(model, workload.BATCH, MemoryPlan(micro_batch_size=1))
    seconds = min(timeit.repeat(training, number=1, repeat=4))
    parts, peak = seconds_by_part(training), synthetic.peak_flops(3072, "float32") / 1e9
    done, plain = (
        workload.BATCH * synthetic.flops_per_image(model.config, x) / 1e9 for x in ("matmul", "xla")
    )
    rows = [(part, f"{value / parts.total():.1%}") for part, value in parts.most_common()]
    text = (
        f"A step of {seconds:.1f} s does {done:,.0f} GFLOP, which is {done / seconds:.0f} GFLOP/s, or "
        f"{done / seconds / peak:.0%} of the {peak:.0f} that a large matrix product reaches.\n"
        f"Plain convolutions would do {plain:,.0f} GFLOP: {plain / seconds:.0f} GFLOP/s to keep up.\n\n"
    )
    pages.publish(
        "performance.md", "profile", text + pages.markdown_table(("Part", "Share of the time"), rows)
    )


if __name__ == "__main__":
    main()

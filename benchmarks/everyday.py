"""Time DINOv2 beside PyTorch's on a CPU, and write the table in docs/performance.md.

python -m benchmarks.everyday --torch-python path/to/python
"""

import argparse

from benchmarks import pages
from benchmarks.compare import OURS, speed
from benchmarks.workers import alternate

WORK = "DINOv2-S features of one image of 448 x 448"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", required=True, help="has benchmarks/reference/requirements.txt")
    parser.add_argument("--rounds", type=int, default=30, help="calls on each side")
    given = parser.parse_args()
    commands = (
        [given.torch_python, "-m", "benchmarks.reference.everyday_jobs", "features"],
        [*OURS, "features"],
    )
    row = speed(WORK, *alternate(commands, rounds=given.rounds))
    table = pages.markdown_table(("Work", "PyTorch's `transformers`", "Ours", "Result"), [row])
    pages.publish("performance.md", "everyday", f"On {pages.machine()}:\n\n{table}")

"""Time and memory to open a generated annotation file of COCO's size, and of a tenth of it.

    python benchmarks/large_annotations.py

Like COCO's, the file is mostly polygons. The images are empty files: they are found, but not read.
Each size is opened in a fresh process, and the figures include its imports. Linux and macOS only.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IMAGES, BOXES, CLASSES = 118_000, 860_000, 80
POLYGON_POINTS = 24
OPEN = """
import sys
from autoassign_jax import open_dataset
dataset = open_dataset(sys.argv[1])
assert [len(dataset), sum(len(sample.boxes) for sample in dataset)] == list(map(int, sys.argv[2:]))
assert not any(sample.read_image.fault for sample in dataset)
"""


def generate(root: Path, images: int, boxes: int) -> Path:
    """Write a data set in COCO's layout, and return its annotation file."""
    rng = random.Random(0)
    path = root / "annotations" / "instances_train2017.json"
    path.parent.mkdir(parents=True)
    (root / "train2017").mkdir()
    entries = [{"id": i, "file_name": f"{i:012}.jpg", "width": 640, "height": 480} for i in range(images)]
    for entry in entries:
        (root / "train2017" / str(entry["file_name"])).touch()
    categories = [{"id": i + 1, "name": f"class {i}"} for i in range(CLASSES)]
    polygon = json.dumps([[round(rng.uniform(0, 480), 2) for _ in range(2 * POLYGON_POINTS)]])
    with path.open("w") as file:
        file.write(f'{{"images": {json.dumps(entries)}, "categories": {json.dumps(categories)}, ')
        file.write('"annotations": [')
        for i in range(boxes):
            box = [round(rng.uniform(1, 240), 2) for _ in range(4)]
            file.write(
                f'{"," if i else ""}{{"segmentation": {polygon}, "area": {box[2] * box[3] / 2}, '
                f'"iscrowd": 0, "image_id": {rng.randrange(images)}, "bbox": {box}, '
                f'"category_id": {rng.randint(1, CLASSES)}, "id": {i + 1}}}'
            )
        file.write("]}")
    return path


def main() -> None:
    print(f"{'images':>8} {'boxes':>8} {'file MiB':>9} {'wall s':>7} {'CPU s':>6} {'peak MiB':>9}")
    for divisor in (10, 1):
        images, boxes = IMAGES // divisor, BOXES // divisor
        with tempfile.TemporaryDirectory() as folder:
            path = generate(Path(folder), images, boxes)
            start = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-c", OPEN, folder, str(images), str(boxes)])
            _, status, usage = os.wait4(process.pid, 0)
            wall = time.perf_counter() - start
            if status:
                raise SystemExit("The data set did not open as it was written.")
            peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            print(
                f"{images:8,} {boxes:8,} {path.stat().st_size / 2**20:9.0f} {wall:7.1f} "
                f"{usage.ru_utime + usage.ru_stime:6.1f} {peak:9.0f}"
            )


if __name__ == "__main__":
    main()

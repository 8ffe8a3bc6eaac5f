"""The work of opening a data set grows in step with its files. Calls are counted, since timings vary."""

import cProfile
import pstats

import pytest

from autoassign_jax import open_dataset
from tests.formats.exports import BOX, YOLO_ROW, voc, write, write_image
from tests.formats.writers import Photo, labelme

ROW = f"0 {YOLO_ROW}"
[PAGE] = labelme([Photo("frame.jpg", 100, 50, [("cat", BOX)])]).values()
# For image number n: its path, and the files that it adds.
LAYOUTS = {
    "YOLO": lambda n: (f"images/{n}.jpg", {f"labels/{n}.txt": ROW, "classes.txt": "cat"}),
    "YOLO, images in folders": lambda n: (
        f"images/{n}/{n}.jpg",
        {f"labels/{n}.txt": ROW, "classes.txt": "cat"},
    ),
    "YOLO, many exports": lambda n: (
        f"{n}/images/a.jpg",
        {f"{n}/labels/a.txt": ROW, f"{n}/classes.txt": "cat"},
    ),
    "VOC": lambda n: (f"JPEGImages/{n}.jpg", {f"Annotations/{n}.xml": voc(f"{n}.jpg")}),
    "VOC, a folder per clip": lambda n: (
        f"JPEGImages/{n}/a.jpg",
        {
            f"Annotations/{n}/a.xml": voc(),
            "ImageSets/Main/train.txt": "".join(f"{i}/a\n" for i in range(n + 1)),
        },
    ),
    "LabelMe, a folder per clip": lambda n: (f"images/{n}/frame.jpg", {f"labels/{n}/frame.json": PAGE}),
    "VisDrone": lambda n: (f"images/{n}.jpg", {f"annotations/{n}.txt": "10,5,40,40,1,4,0,0"}),
}


def calls_to_open(root, layout, count):
    pixels = write_image(root.with_suffix(".jpg")).read_bytes()
    files = {}
    for number in range(count):
        image, labels = layout(number)
        files |= {image: pixels} | labels
    for name, content in files.items():
        write(root / name, content)
    profile = cProfile.Profile()
    dataset = profile.runcall(open_dataset, root)
    assert [len(sample.boxes) for sample in dataset] == [1] * count
    assert len({sample.read_image.path for sample in dataset if not sample.read_image.fault}) == count
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ten_times_the_files_take_ten_times_the_calls(tmp_path, layout):
    calls_to_open(tmp_path / "first", LAYOUTS[layout], 2)  # pays for the imports
    few, many = (calls_to_open(tmp_path / str(count), LAYOUTS[layout], count) for count in (20, 200))
    assert many < 10.5 * few

"""Every format refuses what is past the stated limits, under a cap on memory and time."""

import json
import subprocess
import sys

import pytest

from autoassign_jax.data import problems
from tests.formats.exports import BOX, YOLO_ROW, coco, voc, write, write_tree
from tests.formats.writers import WRITERS, Photo

OPEN_EACH = """
import json, resource, sys, psutil
from autoassign_jax import open_dataset
from autoassign_jax import InputError
cap = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
outcomes = []
for path in sys.argv[1:]:
    try:
        outcomes.append(f"{sum(len(sample.boxes) for sample in open_dataset(path))} boxes")
    except InputError as error:
        outcomes.append(str(error))
print(json.dumps(outcomes))
"""


def as_coco(photos):
    [photo] = photos
    document = coco()
    document["images"][0] |= {"width": photo.width, "height": photo.height}
    document["annotations"] = [{"image_id": 0, "category_id": 1, "bbox": box} for _, box in photo.boxes]
    return {"x.json": json.dumps(document)}


def as_voc(photos):
    [photo] = photos
    head, _ = voc().replace(">100<", f">{photo.width}<").split("<object>")
    corners = "".join(
        f"<{tag}>{n}</{tag}>"
        for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), photo.boxes[0][1], strict=True)
    )
    objects = f"<object><name>car</name><bndbox>{corners}</bndbox></object>" * len(photo.boxes)
    return {"a.xml": f"{head}{objects}</annotation>"}


def as_yolo(photos):
    [photo] = photos
    row = YOLO_ROW if photo.boxes[0][1] == BOX else "0 0 1 1e12"
    return {"labels/a.txt": f"0 {row}\n" * len(photo.boxes), "classes.txt": "car"}


FORMATS = WRITERS | {"COCO": as_coco, "VOC": as_voc, "YOLO": as_yolo}
WITH_SIZES = ("LabelMe JSON", "CVAT XML", "Label Studio JSON", "CSV", "COCO", "VOC")
LARGEST_FILES = {"COCO": problems.MAX_JSON_BYTES} | dict.fromkeys(
    ("VOC", "YOLO", "VisDrone"), problems.MAX_LABEL_BYTES
)
ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))


def cases(tool):
    """The files of each case, and what opening them must say."""

    def written(boxes, width=100):
        return FORMATS[tool]([Photo("a.jpg", width, 50, boxes)])

    most, plain = problems.MAX_BOXES_PER_IMAGE, written([("car", BOX)])
    name, text = next(iter(plain.items()))
    yield written([("car", BOX)] * most), "10000 boxes"
    yield written([("car", BOX)] * (most + 1)), "limit of 10,000"
    yield written([("car", [0, 0, 1, 10**12])]), "not a plain number"
    if tool in WITH_SIZES:
        yield written([("car", BOX)], width=10**7), "limit of 175,000,000"
    if name.endswith((".json", ".jsonl")):
        yield {name: text.replace("{", '{"x": ' + "[" * 10**5 + "]" * 10**5 + ",", 1)}, "nested too deeply"
    if name.endswith(".xml"):
        yield {name: text.replace(">", ">" + "<a>" * 10**6, 1)}, "limit of 100 levels"
        yield (
            {name: f'<!DOCTYPE a [<!ENTITY e0 "car">{ENTITIES}]>' + text.replace("car", "&e10;")},
            "entities",
        )
    if tool == "LabelMe JSON":
        yield {name: '{"shapes": [' + "{}," * 10**7 + "{}]}"}, "too little memory"
    if tool == "CSV":
        rows = (f"{n % 100}.jpg,100,50,class {n},1,1,5,5\n" for n in range(problems.MAX_CLASSES))
        yield {name: text + "".join(rows)}, "limit of 100,000 classes"
        yield {name: text + "a.jpg,,,car,1\n" * 10**6}, "over 10,000 errors"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_the_limits_hold_for_every_format(tmp_path):
    expected = {}
    for tool, write_files in FORMATS.items():
        for position, (files, message) in enumerate(cases(tool)):
            expected[write_tree(tmp_path / f"{tool} {position}", files | {"images/a.jpg": None})] = message
        files = write_files([Photo("a.jpg", 100, 50, [("car", BOX)])])
        root = write_tree(tmp_path / f"{tool} large", files | {"images/a.jpg": None})
        name, text = next(iter(files.items()))
        with write(root / name, text).open("r+b") as file:
            file.truncate(LARGEST_FILES.get(tool, problems.MAX_TABLE_BYTES) + 1)  # a hole takes no disk space
        expected[root] = "MiB for such a file"
    done = subprocess.run([sys.executable, "-c", OPEN_EACH, *expected], check=True, stdout=subprocess.PIPE)
    outcomes = dict(zip(expected, json.loads(done.stdout), strict=True))
    assert not {root.name: outcomes[root] for root in expected if expected[root] not in outcomes[root]}

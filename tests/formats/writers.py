"""Writes any labelled images in each of the formats that list no class ids, as their tools do.

A writer takes photos, and returns the text of each annotation file by its path. Images belong in images/.
"""

import csv
import io
import json
from typing import NamedTuple
from xml.sax.saxutils import quoteattr

VISDRONE_CLASSES = {"pedestrian": 1, "bicycle": 3, "car": 4}


class Photo(NamedTuple):
    name: str
    width: int
    height: int
    boxes: list
    """Each is a class name and [x1, y1, x2, y2]."""

    @property
    def stem(self):
        return self.name.rpartition(".")[0]


def _sized(box):
    x1, y1, x2, y2 = box
    return [x1, y1, x2 - x1, y2 - y1]


def labelme(photos):
    def page(photo):
        shapes = [
            {"label": name, "points": [box[:2], box[2:]], "group_id": None, "shape_type": "rectangle"}
            for name, box in photo.boxes
        ]
        size = {"imageHeight": photo.height, "imageWidth": photo.width}
        return {"shapes": shapes, "imagePath": f"..\\images\\{photo.name}", "imageData": None, **size}

    return {f"labels/{photo.stem}.json": json.dumps(page(photo), ensure_ascii=False) for photo in photos}


def cvat(photos):
    parts = ["<annotations><version>1.1</version>"]
    for photo in photos:
        parts.append(f'<image name={quoteattr(photo.name)} width="{photo.width}" height="{photo.height}">')
        for name, (x1, y1, x2, y2) in photo.boxes:
            parts.append(f'<box label={quoteattr(name)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"></box>')
        parts.append("</image>")
    return {"annotations.xml": "".join([*parts, "</annotations>"])}


def label_studio_task(results, image="/data/upload/1/0a1b2c3d-a.jpg", **annotation):
    return {
        "data": {"image": image},
        "annotations": [{"was_cancelled": False, "result": results, **annotation}],
    }


def label_studio_result(width=100, height=50, /, **value):
    size = {"original_width": width, "original_height": height}
    return {"from_name": "label", "to_name": "image", **size, "value": value}


def label_studio(photos):
    def result(photo, name, box):
        shares = [
            100 * n / side for n, side in zip(_sized(box), [photo.width, photo.height] * 2, strict=True)
        ]
        value = dict(zip(("x", "y", "width", "height"), shares, strict=True))
        return label_studio_result(photo.width, photo.height, **value, rotation=0, rectanglelabels=[name])

    tasks = [
        label_studio_task([result(photo, *box) for box in photo.boxes], f"/data/upload/1/{photo.name}")
        for photo in photos
    ]
    return {"project-1.json": json.dumps(tasks, ensure_ascii=False)}


def createml(photos):
    def annotation(name, box):
        x, y, width, height = _sized(box)
        centre = {"x": x + width / 2, "y": y + height / 2}
        return {"label": name, "coordinates": {**centre, "width": width, "height": height}}

    entries = [{"image": p.name, "annotations": [annotation(*box) for box in p.boxes]} for p in photos]
    return {"_annotations.createml.json": json.dumps(entries, ensure_ascii=False)}


def csv_table(photos):
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"])
    for photo in photos:
        for name, box in photo.boxes or [("", [""] * 4)]:
            writer.writerow([photo.name, photo.width, photo.height, name, *box])
    return {"labels.csv": text.getvalue()}


def hugging_face(photos):
    def line(photo):
        objects = {"bbox": [_sized(b) for _, b in photo.boxes], "categories": [n for n, _ in photo.boxes]}
        return json.dumps({"file_name": f"images/{photo.name}", "objects": objects}, ensure_ascii=False)

    return {"metadata.jsonl": "".join(line(photo) + "\n" for photo in photos)}


def visdrone(photos):
    def line(name, box):
        return ",".join(f"{n:g}" for n in (*_sized(box), 1, VISDRONE_CLASSES[name], 0, 0)) + "\n"

    return {f"annotations/{p.stem}.txt": "".join(line(*box) for box in p.boxes) for p in photos}


WRITERS = {
    "LabelMe JSON": labelme,
    "CVAT XML": cvat,
    "Label Studio JSON": label_studio,
    "Create ML JSON": createml,
    "CSV": csv_table,
    "Hugging Face metadata": hugging_face,
    "VisDrone": visdrone,
}

"""Run notebooks in an empty folder, and store their outputs with the pictures made small.

python notebooks/refresh.py notebooks/*.ipynb
"""

import base64
import io
import os
import sys
import tempfile

import nbformat
from nbclient import NotebookClient
from PIL import Image


def with_palette(png: str) -> str:
    """A base64 PNG in 256 colours."""
    picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(small := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(small.getvalue()).decode()


def refresh(path: str) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True)
    with tempfile.TemporaryDirectory() as folder:
        client.execute(cwd=folder, env=os.environ | {"TTY_COMPATIBLE": "0"})  # lines, not a progress bar
    for cell in notebook.cells:
        for data in (output.data for output in cell.get("outputs", ()) if "data" in output):
            data.pop("image/jpeg", None)  # Pillow offers each picture twice
            if "image/png" in data:
                data["image/png"] = with_palette(data["image/png"])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        refresh(argument)

"""predictions.json: COCO's results, with the name of each file and class beside its id."""

import io
import json
from pathlib import Path

from autoassign_jax.errors import InputError
from autoassign_jax.models.saved import SavedModel
from autoassign_jax.structures import Prediction

_END = b"\n]\n"


class ResultsFile:
    """Grows image by image, and is valid JSON after each. An earlier file stays until there is a result."""

    def __init__(self, path: Path, detector: SavedModel) -> None:
        self.path, self._detector = path, detector
        self._file: io.FileIO | None = None

    def add(self, prediction: Prediction, *, image_id: int, file_name: str, **moment: float) -> None:
        """`moment` is the `frame` and its `time`, for a video."""
        place = {"image_id": image_id, "file_name": file_name, **moment}
        rows = (
            place
            | {
                "category_id": self._detector.category_ids[label],
                "category_name": self._detector.class_names[label],
                "bbox": [left, top, right - left, bottom - top],
                "score": score,
            }
            for (left, top, right, bottom), score, label in zip(
                *(x.tolist() for x in prediction), strict=True
            )
        )
        try:
            self._append("".join(f",\n{json.dumps(row)}" for row in rows).encode())
        except OSError as error:
            raise self._cannot_write(error) from error

    def close(self) -> None:
        try:
            if self._file:
                self._file.close()  # a network drive may tell only now that it is full
        except OSError as error:
            raise self._cannot_write(error) from error

    def _cannot_write(self, error: OSError) -> InputError:
        return InputError(f"Cannot write {self.path}: {error.strerror}.")

    def _append(self, rows: bytes) -> None:
        if self._file is None:
            self.path.unlink(missing_ok=True)  # or a link would be written through
            self._file = io.FileIO(self.path, "w")
            self._file.write(b"[" + _END)
        start = self._file.seek(-len(_END), io.SEEK_END)
        data = (rows.removeprefix(b",") if start == len(b"[") else rows) + _END
        try:
            while data:  # in one call, unless the disk is nearly full
                data = data[self._file.write(data) :]
        except OSError:
            self._file.seek(start)
            self._file.write(_END)
            self._file.truncate()
            raise

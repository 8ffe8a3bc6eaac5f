"""Each image and frame goes through the network, and then to the disk: as results, a picture and labels."""

import collections
import contextlib
import io
import itertools
import json
import logging
import operator
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from autoassign_jax.data.copies import NewScenes
from autoassign_jax.data.images import read_image
from autoassign_jax.data.pixels import Pixels
from autoassign_jax.data.problems import printable
from autoassign_jax.errors import InputError
from autoassign_jax.inference.detector import Detector
from autoassign_jax.inference.live import FrameInfo
from autoassign_jax.inference.predictor import Found, Predictor
from autoassign_jax.inference.selection import at_least
from autoassign_jax.inference.sources import PICTURE_SUFFIX, VIDEO_SUFFIX, is_video, open_video
from autoassign_jax.predict.folder import OutputFolder, writing
from autoassign_jax.predict.inputs import LABELS, RESULTS, Stems, image_ids, nothing_in
from autoassign_jax.predict.labels import FORMATS
from autoassign_jax.progress import progress_bar
from autoassign_jax.signals import StopRequest
from autoassign_jax.structures import Prediction
from autoassign_jax.viz.boxes import draw_on, named_marks, save_photo

if TYPE_CHECKING:
    from autoassign_jax.inference.video_writer import VideoWriter

logger = logging.getLogger(__name__)

_TIME_DIGITS = 6
_END = b"\n]\n"


class Job:
    """Carries out a folder's plan. It holds nothing that grows with the number of frames."""

    def __init__(self, detector: Detector, predictor: Predictor, folder: OutputFolder) -> None:
        self.done = collections.Counter[str]()
        """The numbers of "Images" and "Frames"."""
        self.failures = 0
        self._counts = collections.Counter[str]()
        """The number of detections of each class."""
        self._last_drawn: Path | None = None
        self._detector, self._predictor, self._folder, self._plan = detector, predictor, folder, folder.plan
        self._results = ResultsFile(folder.path / RESULTS, detector)
        kind = folder.plan.labels
        self._labels = FORMATS[kind](folder.new_labels, detector, predictor.wanted) if kind else None
        self._label_stems = Stems()
        self._lacks_output = False
        self._stop = StopRequest(interrupts=True)

    def run(self) -> None:
        """A failure to write the results or the pre-labels ends it. Any other is reported."""
        inputs = self._plan.inputs
        if inputs.empty:
            self._report(nothing_in(inputs.empty))
        ids = image_ids(inputs.images)
        frame_ids = itertools.count(max(ids, default=0) + 1)
        with self._stop:
            try:
                with contextlib.closing(self._results):
                    misnamed_videos = self._run_images(iter(ids))
                    for name in inputs.videos + misnamed_videos:
                        self._run_video(name, frame_ids)
            except KeyboardInterrupt:
                self._finish(is_complete=False)
                raise
            self._finish(is_complete=not self._lacks_output)

    def summary(self) -> str:
        """What was found, and where it was written."""
        plan, out = self._plan, self._folder.path
        done = " ".join(f"{kind}: {count:,}." for kind, count in self.done.items())
        lines = [f"{done} Detections that score {plan.min_score:.3g} or more: {self._counts.total():,}."]
        lines += [f"{count:8,}  {name}" for name, count in self._counts.most_common()]
        if self._last_drawn:
            place = self._last_drawn if len(plan.inputs.stems) == 1 else out
            lines.append(f"{'Pictures' if plan.inputs.images else 'Videos'}: {place}")
        if plan.labels:
            lines.append(f"Pre-labels: {out / LABELS}")
        lines.append(f"Results: {out / RESULTS}")
        return "\n".join(map(printable, lines))

    def _finish(self, *, is_complete: bool) -> None:
        with self._stop.put_off():
            if self._labels and self.done:
                with writing(f"the pre-labels into {self._folder.path}"):
                    self._labels.close()
                self._folder.publish_labels()
            if is_complete:
                self._folder.mark_finished()

    def _run_images(self, ids: Iterator[int]) -> list[str]:
        """Returns the files that turn out to be videos under the name of an image."""
        names, videos = self._plan.inputs.images, []
        outcomes = self._predictor.each(names, lambda name: read_image(Path(name)), workers=1)
        bar = progress_bar("Predicting", len(names), shown=bool(names))
        with bar as update, contextlib.closing(outcomes):
            for name, outcome in outcomes:
                image_id = next(ids)
                if isinstance(outcome, Found):
                    with self._stop.put_off():
                        self._write_image(outcome, name, image_id)
                elif is_video(name):
                    videos.append(name)
                else:
                    self._report(outcome)
                del outcome  # before the next image is read, which may be huge
                update(advance=1)
        return videos

    def _write_image(self, found: Found, name: str, image_id: int) -> None:
        path = Path(name)
        self._results.add(found.prediction, image_id=image_id, file_name=path.as_posix())
        shown = self._counted("Images", found)
        self._label(found, shown, path.stem, path)
        if self._plan.pictures:
            target = self._target(name, PICTURE_SUFFIX)
            with self._optional_output():
                save_photo(target, self._drawn(found, shown))
                self._last_drawn = target

    def _run_video(self, name: str, ids: Iterator[int]) -> None:
        writer, scenes = None, NewScenes()
        try:
            with contextlib.closing(self._found_in_video(name)) as frames:
                for found, info in frames:
                    with self._stop.put_off():
                        shown = self._write_frame(found, info, name, next(ids))
                        if self._labels and scenes.is_new(found.image):
                            self._label(
                                found, shown, f"{self._plan.inputs.stems[name]}-{info.number:06}", None
                            )
                        writer = writer or self._video_writer(name)
                        if writer and not writer.has_failed:
                            with self._optional_output():
                                writer.write(self._drawn(found, shown), info)
        finally:
            if writer and not writer.has_failed:
                with self._stop.put_off(), self._optional_output():
                    writer.close()
                    self._last_drawn = writer.path

    def _video_writer(self, name: str) -> "VideoWriter | None":
        from autoassign_jax.inference.video_writer import VideoWriter  # a frame was read, so PyAV is there

        return VideoWriter(self._target(name, VIDEO_SUFFIX)) if self._plan.pictures else None

    def _found_in_video(self, name: str) -> Generator[tuple[Found, FrameInfo], None, None]:
        try:
            video = open_video(name, every=self._plan.every)
            workers = int(not video.is_live)  # a live frame that was read ahead would be old by its turn
            outcomes = self._predictor.each(
                video, operator.itemgetter(0), workers=workers, one_by_one=video.is_live
            )
            bar = progress_bar(printable(Path(self._plan.inputs.name_of(name)).name), video.length)
            with bar as update, contextlib.closing(outcomes):
                for (_, info), found in outcomes:
                    assert isinstance(found, Found)
                    yield found, info
                    update(advance=1)
        except InputError as error:
            self._report(error)

    def _write_frame(self, found: Found, info: FrameInfo, name: str, image_id: int) -> Prediction:
        moment = {"frame": info.number, "time": round(float(info.time), _TIME_DIGITS)}
        self._results.add(
            found.prediction, image_id=image_id, file_name=self._plan.inputs.name_of(name), **moment
        )
        return self._counted("Frames", found)

    def _counted(self, kind: str, found: Found) -> Prediction:
        """Note an image or frame as done, and give its detections that reach the threshold."""
        shown = at_least(found.prediction, self._plan.min_score)
        self.done[kind] += 1
        self._counts.update(self._detector.class_names[label] for label in shown.labels)
        return shown

    def _label(self, found: Found, shown: Prediction, stem: str, source: Path | None) -> None:
        if self._labels:
            with writing(f"the pre-labels into {self._folder.path}"):
                self._labels.add(self._label_stems.take(stem), found.image, shown, source)

    def _drawn(self, found: Found, shown: Prediction) -> Pixels:
        """Drawn in place where it can be, since a copy of a huge photo would double the memory."""
        picture = np.require(found.image, requirements=["C", "W"])
        marks = named_marks(shown.boxes, shown.labels, self._detector.class_names, shown.scores)
        draw_on(picture, marks, tile=found.tile)
        return picture

    def _target(self, name: str, suffix: str) -> Path:
        return self._folder.path / (self._plan.inputs.stems[name] + suffix)

    @contextlib.contextmanager
    def _optional_output(self) -> Iterator[None]:
        """If a picture or video cannot be written the rest goes on, and the folder stays unfinished."""
        try:
            yield
        except InputError as error:
            self._lacks_output = True
            self._report(error)

    def _report(self, failure: object) -> None:
        self.failures += 1
        logger.error("%s", printable(str(failure)))


class ResultsFile:
    """predictions.json: COCO's results, with the name of each file and class beside its id.

    It grows image by image, and is valid JSON after each. An earlier file stays until there is a result.
    """

    def __init__(self, path: Path, detector: Detector) -> None:
        self._path, self._detector = path, detector
        self._file: io.FileIO | None = None

    def add(self, prediction: Prediction, **place: object) -> None:
        """Each row starts with `place`: the `image_id` and `file_name`, and a video's `frame` and `time`."""
        rows = []
        for box, score, label in zip(*(field.tolist() for field in prediction), strict=True):
            left, top, right, bottom = box
            detection = {
                "category_id": self._detector.category_ids[label],
                "category_name": self._detector.class_names[label],
                "bbox": [left, top, right - left, bottom - top],
                "score": score,
            }
            rows.append(f",\n{json.dumps(place | detection)}")
        with writing(self._path):
            self._append("".join(rows).encode())

    def close(self) -> None:
        if self._file:
            with writing(self._path):
                self._file.close()  # a network drive may tell only now that it is full

    def _append(self, rows: bytes) -> None:
        if self._file is None:
            self._path.unlink(missing_ok=True)  # or a link would be written through
            self._file = io.FileIO(self._path, "w")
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

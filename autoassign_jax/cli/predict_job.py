"""The work of `autoassign predict`: each image and frame goes through the network, and then to the disk."""

import collections
import contextlib
import functools
import itertools
import logging
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from autoassign_jax.cli.predict_folder import OutputFolder, Plan
from autoassign_jax.cli.predict_paths import LABELS, RESULTS, Stems, image_ids
from autoassign_jax.data.images import read_image
from autoassign_jax.data.problems import printable
from autoassign_jax.errors import InputError
from autoassign_jax.export.labels import LabelSet
from autoassign_jax.export.results import ResultsFile
from autoassign_jax.inference.detector import Detector
from autoassign_jax.inference.runner import Found, Pixels, Runner
from autoassign_jax.inference.selection import at_least
from autoassign_jax.inference.sources import PICTURE_SUFFIX, VIDEO_SUFFIX
from autoassign_jax.inference.video import FrameInfo, Video, is_video
from autoassign_jax.progress import progress_bar
from autoassign_jax.structures import Prediction
from autoassign_jax.viz.boxes import draw_on, named_marks, save_photo

logger = logging.getLogger(__name__)

_TIME_DIGITS = 6
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Job:
    """Holds nothing that grows with the number of frames, and only names for the images."""

    def __init__(
        self,
        detector: Detector,
        plan: Plan,
        folder: OutputFolder,
        *,
        classes: Sequence[int] | None,
        min_score: float,
    ) -> None:
        self._detector, self._folder, self._out, self._draws = detector, folder, folder.path, plan.pictures
        self._images, self._videos = plan.inputs.images, list(plan.inputs.videos)
        self._ids = image_ids(self._images)
        self._frame_ids = itertools.count(max(self._ids, default=0) + 1)
        self._stems, self._label_stems = plan.inputs.stems, Stems()
        self._runner = Runner(detector, jax.local_devices()[:1], labels=classes, min_score=min_score)
        self._min_score = min_score
        self._results = ResultsFile(self._out / RESULTS, detector)
        self._labels = LabelSet(folder.new_labels, plan.labels, detector, classes) if plan.labels else None
        self._done, self._counts = collections.Counter[str](), collections.Counter[str]()
        self._last_drawn: Path | None = None
        self._lacks_output = False
        self._stop = _Stop()
        self.failures = 0

    @property
    def has_results(self) -> bool:
        return bool(self._done)

    def run(self) -> None:
        """A failure to write the results or the pre-labels ends it. Any other is reported."""
        with self._stop.listening():
            try:
                with contextlib.closing(self._results):
                    self._run_images()
                    for path in self._videos:
                        self._run_video(path)
            except KeyboardInterrupt:
                self._finish(is_complete=False)
                raise
            self._finish(is_complete=not self._lacks_output)

    def _finish(self, *, is_complete: bool) -> None:
        with self._stop.put_off():
            if self._labels and self.has_results:
                self._labels.close()
                self._folder.publish_labels()
            if is_complete:
                self._folder.mark_finished()

    def report(self, failure: object) -> None:
        self.failures += 1
        logger.error("%s", printable(str(failure)))

    def print_summary(self) -> None:
        done = " ".join(f"{kind}: {count:,}." for kind, count in self._done.items())
        print(f"{done} Detections that score {self._min_score:.3g} or more: {self._counts.total():,}.")
        for name, count in self._counts.most_common():
            print(f"{count:8,}  {printable(name)}")
        if self._last_drawn:
            place = self._last_drawn if len(self._stems) == 1 else self._out
            print(f"{'Pictures' if self._images else 'Videos'}: {printable(str(place))}")
        if self._labels:
            print(f"Pre-labels: {printable(str(self._out / LABELS))}")
        print(f"Results: {printable(str(self._results.path))}")

    def _run_images(self) -> None:
        readers = (functools.partial(read_image, Path(path)) for path in self._images)
        with (
            progress_bar("Predicting", len(self._images), shown=bool(self._images)) as update,
            contextlib.closing(self._runner(readers, workers=1)) as outcomes,
        ):
            for path, image_id in zip(self._images, self._ids, strict=True):
                outcome = next(outcomes)
                with self._stop.put_off():
                    self._write_image(outcome, path, image_id)
                del outcome  # before the next image is read, which may be huge
                update(advance=1)

    def _write_image(self, outcome: Found | Exception, name: str, image_id: int) -> None:
        if isinstance(outcome, Exception):
            if is_video(name):  # under the name of an image
                self._videos.append(name)
            else:
                self.report(outcome)
            return
        path = Path(name)
        self._results.add(outcome.prediction, image_id=image_id, file_name=path.as_posix())
        shown = self._count("Images", outcome.prediction)
        if self._labels:
            self._labels.add(self._label_stems.take(path.stem), outcome.image, shown, path)
        if self._draws:
            target = self._out / (self._stems[name] + PICTURE_SUFFIX)
            try:
                save_photo(target, self._drawn(outcome, shown))
                self._last_drawn = target
            except InputError as error:
                self._report_unwritten(error)

    def _run_video(self, path: str) -> None:
        with contextlib.closing(self._found_in_video(path)) as frames, self._film(path) as draw:
            for found, info in frames:
                with self._stop.put_off():
                    self._results.add(
                        found.prediction,
                        image_id=next(self._frame_ids),
                        file_name=Path(path).as_posix(),
                        frame=info.number,
                        time=round(float(info.time), _TIME_DIGITS),
                    )
                    shown = self._count("Frames", found.prediction)
                    if self._labels:
                        stem = self._label_stems.take(f"{self._stems[path]}-{info.number:06}")
                        self._labels.add(stem, found.image, shown, None)
                    draw(found, shown, info)

    def _found_in_video(self, path: str) -> Generator[tuple[Found, FrameInfo], None, None]:
        infos: collections.deque[FrameInfo] = collections.deque()

        def readers(video: Video) -> Iterator[Callable[[], Pixels]]:
            for pixels, info in video.frames():
                infos.append(info)
                yield functools.partial(np.asarray, pixels)

        try:
            video = Video(path)
            with (
                progress_bar(printable(Path(path).name), video.length) as update,
                contextlib.closing(self._runner(readers(video), workers=1)) as outcomes,
            ):
                for outcome in outcomes:
                    assert isinstance(outcome, Found)
                    yield outcome, infos.popleft()
                    update(advance=1)
        except InputError as error:
            self.report(error)

    @contextlib.contextmanager
    def _film(self, path: str) -> Iterator[Callable[[Found, Prediction, FrameInfo], None]]:
        """Yield the function that draws a frame into the labelled video. If that fails, the rest goes on."""
        target = self._out / (self._stems[path] + VIDEO_SUFFIX)
        writer, is_wanted = None, self._draws

        def draw(found: Found, shown: Prediction, info: FrameInfo) -> None:
            nonlocal writer, is_wanted
            if not is_wanted:
                return
            from autoassign_jax.inference.video_writer import VideoWriter  # imports PyAV

            try:
                writer = writer or VideoWriter(target)
                writer.write(self._drawn(found, shown), info)
            except InputError as error:
                writer, is_wanted = None, False
                self._report_unwritten(error)

        try:
            yield draw
        finally:
            with self._stop.put_off():
                try:
                    if writer:
                        writer.close()
                        self._last_drawn = target
                except InputError as error:
                    self._report_unwritten(error)

    def _report_unwritten(self, error: InputError) -> None:
        self._lacks_output = True
        self.report(error)

    def _count(self, kind: str, prediction: Prediction) -> Prediction:
        """Note an image or frame as done, and give its detections that are to be shown."""
        shown = at_least(prediction, self._min_score)
        self._done[kind] += 1
        self._counts.update(self._detector.class_names[label] for label in shown.labels)
        return shown

    def _drawn(self, found: Found, shown: Prediction) -> Pixels:
        """Drawn in place where it can be, since a copy of a huge photo would double the memory."""
        picture = np.require(found.image, requirements=["C", "W"])
        marks = named_marks(shown.boxes, shown.labels, self._detector.class_names, shown.scores)
        draw_on(picture, marks, tile=found.tile)
        return picture


class _Stop:
    """Turns Ctrl-C, a kill and a closed terminal into a `KeyboardInterrupt`, but not in mid-write."""

    def __init__(self) -> None:
        self._is_put_off = self._is_asked = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as with nohup
        before = {number: signal.signal(number, self._ask) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def put_off(self) -> Iterator[None]:
        self._is_put_off = True
        try:
            yield
        finally:
            self._is_put_off = False
        if self._is_asked:
            raise KeyboardInterrupt

    def _ask(self, *_: object) -> None:
        self._is_asked = True
        if not self._is_put_off:
            raise KeyboardInterrupt

"""Noticing that a video is damaged or cut short, which FFmpeg shows in several ways and often only logs."""

import contextlib
import logging
import re
from collections.abc import Iterator
from fractions import Fraction

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from autoassign_jax.data.problems import printable
from autoassign_jax.errors import require
from autoassign_jax.inference.video import FrameInfo

logger = logging.getLogger(__name__)

_SLACK_FRAMES = 3
"""A header's length is rounded, and not every format says how long the last frame lasts."""
_GAP_FRAMES = 1.5
_ABOUT_METADATA = re.compile("APP fields|SEI")
"""Errors that FFmpeg logs for every frame of some cameras."""


class Damage:
    """Watches one pass over a video. Times are in seconds."""

    def __init__(self, container: InputContainer, stream: VideoStream, period: Fraction) -> None:
        self._stream_index, self._period = stream.index, period
        self._stated_frames, self._stated_length = stream.frames, _stated_length(container, stream)
        self._packets = self._frames = 0
        self._end_of_packets = self._end_of_frames = Fraction(0)
        self._has_gap = False
        self._first_failure: Fraction | None = None
        self._first_complaint: Fraction | None = None

    def note_failure(self) -> None:
        if self._first_failure is None:
            self._first_failure = self._end_of_frames

    def note_packet(self, packet: av.Packet) -> None:
        # A header's length may be that of the sound. A time code's one packet spans the whole file.
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None and packet.stream.type != "data":
            end = (stamp + (packet.duration or 0)) * packet.time_base
            self._end_of_packets = max(self._end_of_packets, end)
        if packet.stream.index == self._stream_index:
            self._packets += 1
            if packet.is_corrupt:
                self.note_failure()

    def note_frame(self, frame: av.VideoFrame, info: FrameInfo) -> None:
        if frame.is_corrupt:
            self.note_failure()
        self._has_gap |= info.time + info.duration - self._end_of_frames > _GAP_FRAMES * info.duration
        self._frames, self._end_of_frames = self._frames + 1, info.time + info.duration

    @contextlib.contextmanager
    def reading_the_log(self) -> Iterator[None]:
        """PyAV's log is off by default, for the whole process. It is on for no longer than it must be."""
        with contextlib.ExitStack() as exits:
            if av.logging.get_level() is None:
                exits.callback(av.logging.set_level, None)
                exits.callback(av.logging.set_skip_repeated, av.logging.get_skip_repeated())
                av.logging.set_level(av.logging.ERROR)
                av.logging.set_skip_repeated(False)
            with av.logging.Capture() as lines:
                yield
        errors = [text for level, _, text in lines if level <= av.logging.ERROR]
        if self._first_complaint is None and not all(map(_ABOUT_METADATA.search, errors)):
            self._first_complaint = self._end_of_frames

    def report(self, path: str) -> None:
        """Log one warning if there was damage. Raises `InputError` if there was no frame."""
        require(self._frames, f"Cannot read the video {path}: none of its frames decodes. Copy it again.")
        # FFmpeg also complains of oddities that cost no frame.
        lacks_frames = self._has_gap or self._frames < max(self._packets, self._stated_frames)
        times = [
            x for x in (self._first_failure, self._first_complaint if lacks_frames else None) if x is not None
        ]
        has_all_packets = 0 < self._stated_frames <= self._packets
        if self._end_of_packets < self._stated_length - _SLACK_FRAMES * self._period and not has_all_packets:
            read, stated = float(self._end_of_frames), float(self._stated_length)
            fault = f"cut short: it ends after {read:.1f} of {stated:.1f} seconds"
        elif times:
            fault = f"damaged, first at about {float(min(times)):.1f} seconds"
        else:
            return
        logger.warning("%s is %s. The %d frames that decode were used.", printable(path), fault, self._frames)


def _stated_length(container: InputContainer, stream: VideoStream) -> Fraction:
    """How long the header says that the file plays. It is 0 for formats whose length FFmpeg estimates."""
    kind, tick = container.format.name.partition(",")[0], stream.time_base or Fraction(0)
    if kind == "avi":  # FFmpeg shortens its duration to what is there
        return stream.frames * tick
    if kind == "mov":
        return (stream.duration or 0) * tick
    if kind in ("asf", "flv", "matroska"):
        return Fraction(container.duration or 0, av.time_base)
    return Fraction(0)

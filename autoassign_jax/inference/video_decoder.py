"""Decoding every frame that a video still has, each with its number and its time."""

import dataclasses
import heapq
import logging
import math
from collections.abc import Iterator
from fractions import Fraction

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from autoassign_jax.data.problems import printable
from autoassign_jax.errors import require
from autoassign_jax.inference.video import FrameInfo
from autoassign_jax.inference.video_container import opened, stated_seconds

logger = logging.getLogger(__name__)

_USUAL_RATE = Fraction(25)
_MOST_FAILED_READS = 1000
"""After so many in a row, the rest of the file counts as lost."""
_SLACK_FRAMES = 3
"""A header's length is rounded, and not every format says how long the last frame lasts."""


@dataclasses.dataclass
class _Progress:
    """What has been read so far. Times are in seconds."""

    frames: int = 0
    end_of_frames: Fraction = Fraction(0)
    end_of_packets: Fraction = Fraction(0)
    first_damage: Fraction | None = None

    def note_damage(self) -> None:
        if self.first_damage is None:
            self.first_damage = self.end_of_frames


def decoded_frames(path: str) -> Iterator[tuple[av.VideoFrame, FrameInfo]]:
    """The frames as they are stored. After the last, one warning tells of any damage."""
    progress = _Progress()
    with opened(path) as (container, stream):
        period = 1 / (stream.guessed_rate or _USUAL_RATE)
        length = stated_seconds(container, stream)
        # With more threads, H.264's decoder neither hides nor reports the damage within a frame.
        stream.codec_context.thread_count = 1
        clock, first_aspect = _Clock(period), stream.codec_context.sample_aspect_ratio
        for number, frame in _numbered_frames(container, stream, progress):
            if frame.is_corrupt:
                progress.note_damage()
            time, duration = clock.read(frame, stream.time_base or period)
            # The container overrules the codec, but only the codec tells of a change midway.
            aspect = stream.codec_context.sample_aspect_ratio
            if aspect == first_aspect:
                aspect = stream.sample_aspect_ratio
            progress.frames, progress.end_of_frames = progress.frames + 1, time + duration
            yield frame, FrameInfo(number, time, duration, aspect or Fraction(1))
    require(
        progress.frames, f"Cannot read the video {path}: none of its frames can be decoded. Copy it again."
    )
    if progress.end_of_packets < length - _SLACK_FRAMES * period:
        fault = f"cut short: it ends after {float(progress.end_of_frames):.1f} of {float(length):.1f} seconds"
    elif progress.first_damage is not None:
        fault = f"damaged, first at about {float(progress.first_damage):.1f} seconds"
    else:
        return
    logger.warning("%s is %s. The %d frames that decode were used.", printable(path), fault, progress.frames)


def _numbered_frames(
    container: InputContainer, stream: VideoStream, progress: _Progress
) -> Iterator[tuple[int, av.VideoFrame]]:
    """A frame that the decoder rejects leaves a gap in the numbers, so that the later ones keep theirs."""
    number = 0
    rejected: list[float] = []  # their timestamps, since packets come in another order than frames
    for packet in _packets(container, stream, progress):
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            progress.note_damage()
            heapq.heappush(rejected, -math.inf if packet is None or packet.pts is None else packet.pts)
            continue
        for frame in frames:
            while rejected and (frame.pts is None or rejected[0] < frame.pts):
                heapq.heappop(rejected)
                number += 1
            yield number, frame
            number += 1


def _packets(
    container: InputContainer, stream: VideoStream, progress: _Progress
) -> Iterator[av.Packet | None]:
    """The stream's packets, and then None, which empties the decoder. An empty packet would do so early."""
    failed_reads = 0
    while failed_reads < _MOST_FAILED_READS:
        try:
            for packet in container.demux():
                failed_reads = 0
                # A header's length may be that of the sound. A time code's one packet spans the whole file.
                if packet.pts is not None and packet.stream.type != "data":
                    end = (packet.pts + (packet.duration or 0)) * packet.time_base
                    progress.end_of_packets = max(progress.end_of_packets, end)
                if packet.stream.index == stream.index and packet.size:
                    if packet.is_corrupt:
                        progress.note_damage()
                    yield packet
            break
        except av.FFmpegError:
            progress.note_damage()
            failed_reads += 1
    yield None


class _Clock:
    """Times that start at 0 and never go back, as the timestamps of joined recordings do."""

    def __init__(self, period: Fraction) -> None:
        self._period = period
        self._time = self._duration = Fraction(0)
        self._stamp: Fraction | None = None

    def read(self, frame: av.VideoFrame, tick: Fraction) -> tuple[Fraction, Fraction]:
        """The next frame's time and duration."""
        stamp = None if frame.best_effort_timestamp is None else frame.best_effort_timestamp * tick
        if stamp is None or self._stamp is None or stamp < self._stamp:
            self._time += self._duration
        else:
            self._time += stamp - self._stamp
        self._stamp = stamp
        self._duration = frame.duration * tick if frame.duration > 0 else self._period
        return self._time, self._duration

"""Decoding every frame that a video still has, each with its number and its time."""

import heapq
import math
from collections.abc import Iterator
from fractions import Fraction

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from autoassign_jax.inference.video import FrameInfo
from autoassign_jax.inference.video_container import opened
from autoassign_jax.inference.video_damage import Damage

_USUAL_RATE = Fraction(25)
_MOST_FAILED_READS = 1000
"""After so many in a row, the rest of the file counts as lost."""


def decoded_frames(path: str) -> Iterator[tuple[av.VideoFrame, FrameInfo]]:
    """The frames as they are stored. After the last, one warning tells of any damage."""
    with opened(path) as (container, stream):
        codec, period = stream.codec_context, 1 / (stream.guessed_rate or _USUAL_RATE)
        codec.thread_count = 1  # with more, H.264's decoder neither conceals nor reports damage in a frame
        clock, damage = _Clock(period), Damage(container, stream, period)
        first_aspect = codec.sample_aspect_ratio
        for number, frame in _numbered_frames(container, stream, damage):
            # The container overrules the codec, but only the codec tells of a change midway.
            aspect = (stream if codec.sample_aspect_ratio == first_aspect else codec).sample_aspect_ratio
            info = FrameInfo(number, *clock.read(frame, stream.time_base or period), aspect or Fraction(1))
            damage.note_frame(frame, info)
            yield frame, info
    damage.report(path)


def _numbered_frames(
    container: InputContainer, stream: VideoStream, damage: Damage
) -> Iterator[tuple[int, av.VideoFrame]]:
    """A frame that the decoder rejects leaves a gap in the numbers, so that the later ones keep theirs."""
    number = 0
    rejected: list[float] = []  # their timestamps, since packets come in another order than frames
    for packet in _packets(container, stream, damage):
        try:
            with damage.reading_the_log():
                frames = stream.decode(packet)
        except av.FFmpegError:
            damage.note_failure()
            heapq.heappush(rejected, -math.inf if packet is None or packet.pts is None else packet.pts)
            continue
        for frame in frames:
            while rejected and (frame.pts is None or rejected[0] < frame.pts):
                heapq.heappop(rejected)
                number += 1
            yield number, frame
            number += 1


def _packets(container: InputContainer, stream: VideoStream, damage: Damage) -> Iterator[av.Packet | None]:
    """The stream's packets, and then None, which empties the decoder. An empty packet would do so early."""
    packets, failed_reads = container.demux(), 0
    while failed_reads < _MOST_FAILED_READS:
        try:
            with damage.reading_the_log():
                packet = next(packets, None)
        except av.FFmpegError:
            damage.note_failure()
            packets, failed_reads = container.demux(), failed_reads + 1
            continue
        if packet is None:
            break
        if packet.size:
            failed_reads = 0
            damage.note_packet(packet)
            if packet.stream.index == stream.index:
                yield packet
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

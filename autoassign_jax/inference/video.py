"""Videos, read frame by frame as a player shows them.

Only `sources` imports this module, since it needs PyAV.
"""

import collections
import contextlib
import heapq
import itertools
import logging
import math
import re
from collections.abc import Generator, Iterator
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from av.video.stream import VideoStream

from autoassign_jax.data.pixels import Pixels
from autoassign_jax.data.problems import printable
from autoassign_jax.errors import InputError, require
from autoassign_jax.inference.containers import is_endless, open_container, reason_of
from autoassign_jax.inference.live import USUAL_RATE, FrameInfo, is_address, newest, public_name

logger = logging.getLogger(__name__)

_MOST_FAILED_READS = 1000
"""After so many in a row, the rest of the file counts as lost."""
_LOST_CONNECTION = (av.ExitError, av.error.TimeoutError, av.error.ConnectionResetError)
_SLACK_FRAMES = 3
"""A header's length is rounded, and not every format says how long the last frame lasts."""
_GAP_FRAMES = 1.5
_ABOUT_METADATA = re.compile("APP fields|SEI")
"""Errors that FFmpeg logs for every frame of some cameras."""
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
"""PQ and HLG, which phones record. Taken for ordinary video, they look grey and flat."""

_Decoded = tuple[av.VideoFrame, FrameInfo]


class Video:
    """A video file or a stream's address, to be read once. A live stream skips to its newest frame.

    Attributes:
        length: The number of frames that it gives, if the header tells.
        is_live: Whether it is a stream without a known end.
    """

    def __init__(self, source: str, *, every: int = 1) -> None:
        self._name, self._every = public_name(source), every
        self._container, self._stream = open_container(source)
        self.length = math.ceil(self._stream.frames / every) or None
        self.is_live = is_address(source) and is_endless(self._container, self._stream)

    def __iter__(self) -> Generator[tuple[Pixels, FrameInfo], None, None]:
        """The frames, deinterlaced, in RGB and upright. Damage is logged and passed over."""
        reformatter = VideoReformatter()
        with contextlib.closing(newest(self._wanted()) if self.is_live else self._wanted()) as frames:
            try:
                for frame, info in frames:
                    yield _upright(_rgb(frame, reformatter), frame, info)
            except av.FFmpegError as error:
                raise InputError(
                    f"Cannot read the video {self._name}: its frames do not convert to RGB "
                    f"({error.strerror}). Save it again as MP4 with H.264."
                ) from error

    def _wanted(self) -> Generator[_Decoded, None, None]:
        with self._container:
            for (is_interlaced, *_), run in itertools.groupby(self._decoded(), key=_kind):
                for frame, info in _deinterlaced(run) if is_interlaced else run:
                    if info.number % self._every == 0:
                        yield frame, info

    def _decoded(self) -> Iterator[_Decoded]:
        """The frames as they are stored. After the last, one warning tells of any damage."""
        container, stream = self._container, self._stream
        codec, period = stream.codec_context, 1 / (stream.guessed_rate or USUAL_RATE)
        codec.thread_count = 1  # with more, H.264's decoder neither conceals nor reports damage in a frame
        clock, damage = _Clock(period), _Damage(container, stream, period)
        first_aspect = codec.sample_aspect_ratio
        try:
            for number, frame in _numbered_frames(container, stream, damage):
                # The container overrules the codec, but only the codec tells of a change midway.
                aspect = (stream if codec.sample_aspect_ratio == first_aspect else codec).sample_aspect_ratio
                info = FrameInfo(
                    number, *clock.read(frame, stream.time_base or period), aspect or Fraction(1)
                )
                damage.note_frame(frame, info)
                yield frame, info
        except _LOST_CONNECTION as error:
            cause = reason_of(error)
        else:
            return damage.report(self._name, is_live=self.is_live)
        raise InputError(f"The connection to {self._name} is lost: {cause}.")


def _numbered_frames(
    container: InputContainer, stream: VideoStream, damage: "_Damage"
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


def _packets(container: InputContainer, stream: VideoStream, damage: "_Damage") -> Iterator[av.Packet | None]:
    """The stream's packets, and then None, which empties the decoder. An empty packet would do so early."""
    packets, failed_reads = container.demux(), 0
    while failed_reads < _MOST_FAILED_READS:
        try:
            with damage.reading_the_log():
                packet = next(packets, None)
        except _LOST_CONNECTION:
            raise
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


class _Damage:
    """Notices damage or a missing end, which FFmpeg shows in several ways and often only logs."""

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

    def report(self, path: str, *, is_live: bool) -> None:
        """Log one warning if there was damage. Raises `InputError` if there was no frame."""
        require(self._frames, f"Cannot read the video {path}: none of its frames decodes. Copy it again.")
        if is_live:  # it is joined between two key frames, and ends anywhere
            return
        # FFmpeg also complains of oddities that cost no frame.
        lacks_frames = self._has_gap or self._frames < max(self._packets, self._stated_frames)
        complaint = self._first_complaint if lacks_frames else None
        times = [time for time in (self._first_failure, complaint) if time is not None]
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


def _kind(decoded: _Decoded) -> tuple[bool, int, int, str]:
    """What may change midway, but not within one filter."""
    frame, _ = decoded
    return frame.interlaced_frame, frame.width, frame.height, frame.format.name


def _deinterlaced(frames: Iterator[_Decoded]) -> Iterator[_Decoded]:
    """One frame for each, which shows the moment of its first field. Else what moves has combed edges."""
    first, first_info = next(frames)
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{first.width}x{first.height}",
        pix_fmt=first.format.name,
        colorspace=str(first.colorspace),
        range=str(first.color_range),
        time_base="1",  # it must have one, but the times pass by the filter
    )
    graph.link_nodes(source, graph.add("bwdif", mode="send_frame"), graph.add("buffersink")).configure()
    waiting: collections.deque[FrameInfo] = collections.deque()

    def filtered(frame: av.VideoFrame | None) -> Iterator[_Decoded]:
        graph.vpush(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.vpull(), waiting.popleft()

    for frame, info in itertools.chain([(first, first_info)], frames):
        waiting.append(info)
        yield from filtered(frame)
    yield from filtered(None)


def _rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> Pixels:
    """The conversion follows the colour range and the matrix that the frame states."""
    is_hdr = frame.color_trc in _HDR
    converted = reformatter.reformat(
        frame,
        format="rgb24",
        dst_color_trc=ColorTrc.BT709 if is_hdr else None,
        dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
    )
    # The decoder may draw the next frame from this one, so the caller must not draw on it.
    return np.array(converted.to_ndarray(), np.uint8, copy=converted is frame or None)


def _upright(pixels: Pixels, frame: av.VideoFrame, info: FrameInfo) -> tuple[Pixels, FrameInfo]:
    """Apply the display matrix, to the nearest quarter turn. It takes (x, y) to (a x + c y, b x + d y)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None:
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
            info = info._replace(pixel_aspect=1 / info.pixel_aspect)
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels), info

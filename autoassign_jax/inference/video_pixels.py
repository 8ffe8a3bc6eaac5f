"""From decoded frames to what a player shows: deinterlaced, in RGB, and upright."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from autoassign_jax.errors import InputError
from autoassign_jax.inference.video import FrameInfo, Pixels

_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
"""PQ and HLG, which phones record. Taken for ordinary video, they look grey and flat."""

_Decoded = tuple[av.VideoFrame, FrameInfo]


def as_shown(frames: Iterable[_Decoded], path: str) -> Iterator[tuple[Pixels, FrameInfo]]:
    """The pixels keep their shape, which the `FrameInfo` gives. `path` is for messages."""
    reformatter = VideoReformatter()
    try:
        for (is_interlaced, *_), run in itertools.groupby(frames, key=_kind):
            for frame, info in _deinterlaced(run) if is_interlaced else run:
                yield _upright(_rgb(frame, reformatter), frame, info)
    except av.FFmpegError as error:
        raise InputError(
            f"Cannot read the video {path}: its frames do not convert to RGB ({error.strerror}). "
            "Save it again as MP4 with H.264."
        ) from error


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

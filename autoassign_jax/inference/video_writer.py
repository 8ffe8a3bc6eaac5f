"""Writing a video that browsers play: MP4 with H.264, 4:2:0 chroma and BT.709 colours."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from av.video.stream import VideoStream

from autoassign_jax.data.pixels import Pixels
from autoassign_jax.errors import InputError
from autoassign_jax.files import atomic_path
from autoassign_jax.inference.live import FrameInfo

_TICK = Fraction(1, 90_000)
_LONGEST_FRAME = 2**31 - 2
"""In ticks. MP4 cannot show one frame for longer, which is over six hours."""
_ENCODING = {"preset": "veryfast", "bf": "0"}
"""Without B-frames, which are stored out of order, the file's length is exact at any variable rate."""
_MUXING = {"movflags": "+faststart"}
"""The index goes first, so that a browser plays the file while it loads."""
_RATE_DENOMINATOR = 1001


class VideoWriter:
    """A video with the size and pixel shape of its first frame. The file appears, whole, on `close`."""

    def __init__(self, path: Path) -> None:
        self.path, self.has_failed = path, False
        self._exits, self._reformatter = contextlib.ExitStack(), VideoReformatter()
        self._stream: VideoStream | None = None
        self._tick = self._skipped_ticks = 0

    def write(self, pixels: Pixels, info: FrameInfo) -> None:
        with self._discarded_on_error():
            if self._stream is None:
                self._stream = self._start(pixels, info)
            else:
                wanted = round(info.time / _TICK) - self._skipped_ticks
                self._skipped_ticks += max(0, wanted - self._tick - _LONGEST_FRAME)
                self._tick += min(max(1, wanted - self._tick), _LONGEST_FRAME)
            frame = self._reformatter.reformat(
                av.VideoFrame.from_ndarray(self._fitted(pixels, info.pixel_aspect)),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            frame.time_base, frame.pts = _TICK, self._tick
            frame.duration = min(max(1, round(info.duration / _TICK)), _LONGEST_FRAME)
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._discarded_on_error():
            if self._stream is not None:
                self._container.mux(self._stream.encode(None))
                self._stream = None
                self._exits.close()

    def _start(self, pixels: Pixels, info: FrameInfo) -> VideoStream:
        temporary = self._exits.enter_context(atomic_path(self.path))
        # Absolute, since FFmpeg takes what comes before a colon for a protocol.
        container = av.open(temporary.absolute(), "w", "mp4", container_options=_MUXING)
        self._container = self._exits.enter_context(container)
        self._size, self._aspect = pixels.shape[:2], info.pixel_aspect
        rate = (1 / info.duration).limit_denominator(_RATE_DENOMINATOR)
        stream = container.add_stream("libx264", rate, _ENCODING, time_base=_TICK)
        codec = stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in self._size)
        codec.pix_fmt, codec.sample_aspect_ratio = "yuv420p", self._aspect
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        return stream

    def _fitted(self, pixels: Pixels, aspect: Fraction) -> Pixels:
        """A frame of another size or shape goes between black bars. 4:2:0 needs even sides."""
        height, width = self._size
        if (pixels.shape[:2], aspect) != (self._size, self._aspect):
            ratio = pixels.shape[1] * aspect / (len(pixels) * self._aspect)
            rows = max(1, round(min(height, width / ratio)))
            columns = max(1, round(min(width, height * ratio)))
            top, left = (height - rows) // 2, (width - columns) // 2
            resized = cv2.resize(pixels, (columns, rows), interpolation=cv2.INTER_AREA)
            pixels = np.zeros((height, width, 3), np.uint8)
            pixels[top : top + rows, left : left + columns] = resized
        return cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)

    @contextlib.contextmanager
    def _discarded_on_error(self) -> Iterator[None]:
        try:
            with contextlib.ExitStack() as on_error:
                on_error.push(self._exits)
                yield
                on_error.pop_all()
        except (OSError, av.FFmpegError) as error:
            self.has_failed = True
            raise InputError(
                f"Cannot write the video {self.path}: {error.strerror}. Choose another --out, or pass "
                "--no-pictures."
            ) from error

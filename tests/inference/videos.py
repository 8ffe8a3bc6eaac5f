"""Video files of many kinds, made and read back with PyAV alone."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

LOSSLESS = {"codec": "libx264rgb", "pix_fmt": "rgb24", "options": {"qp": "0"}}
MILLISECOND = Fraction(1, 1000)


def encode(path, frames, *, codec="libx264", format=None, times=None, muxing=None, turn=None, **settings):
    """Write RGB arrays or PyAV's frames, 10 a second or at `times` in milliseconds."""
    frames = [av.VideoFrame.from_ndarray(x) if isinstance(x, np.ndarray) else x for x in frames]
    with av.open(Path(path).absolute(), "w", format, container_options=muxing) as container:
        size = {"width": frames[0].width, "height": frames[0].height}
        stream = container.add_stream(codec, 10, **size, **settings)
        stream.codec_context.time_base = MILLISECOND if times else Fraction(1, 10)
        if turn:
            stream.set_display_rotation(*turn)
        for frame, time in zip(frames, times or range(0, 100 * len(frames), 100), strict=True):
            frame.time_base, frame.pts = MILLISECOND, time
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Path(path)


def decode(path):
    """The time and the RGB pixels of each frame."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        return [frame.time for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]


def spoil(path, number, *, start=0):
    """Put zeros in place of a frame's bytes, from a share of them on."""
    with av.open(path) as container:
        data = bytes(list(container.demux(video=0))[number])
    kept = int(start * len(data))
    path.write_bytes(path.read_bytes().replace(data, data[:kept] + bytes(len(data) - kept)))


def add_silence(container, stream, seconds):
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), "f4"), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux(stream.encode(frame))
    container.mux(stream.encode(None))

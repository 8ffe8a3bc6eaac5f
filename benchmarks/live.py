"""Serve an H.264 stream on this machine, and measure how old each frame is once its detections are ready.

python -m benchmarks.live --data path/to/chess detector.onnx runs/finetune_auto
"""

import argparse
import contextlib
import http.server
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import av
import numpy as np

import autoassign_jax as aa
from autoassign_jax.inference.sources import open_video

RATE, SIZE = 25, (768, 512)
SECONDS, LAST_SECONDS = 65, 5


@contextlib.contextmanager
def served(answer: Callable[[http.server.BaseHTTPRequestHandler], None]) -> Iterator[str]:
    """The host and port of a server that calls `answer(handler)` for each request."""
    methods = {"do_GET": answer, "log_message": lambda *_: None}
    handler = type("Handler", (http.server.BaseHTTPRequestHandler,), methods)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def camera(photos: Sequence[np.ndarray], started: list[float]) -> Iterator[str]:
    """The address of a stream that shows each photo for a second. `started` gets its first frame's time."""
    frames = [av.VideoFrame.from_ndarray(photo).reformat(*SIZE, "yuv420p") for photo in photos]

    def answer(handler: http.server.BaseHTTPRequestHandler) -> None:
        handler.send_response(200)
        handler.end_headers()
        with contextlib.suppress(OSError, av.FFmpegError), av.open(handler.wfile, "w", "mpegts") as muxer:
            stream = muxer.add_stream("libx264", RATE, {"preset": "ultrafast", "tune": "zerolatency"})
            stream.width, stream.height = SIZE
            started.append(time.monotonic())
            for number in itertools.count():
                time.sleep(max(started[-1] + number / RATE - time.monotonic(), 0))
                frame = frames[number // RATE % len(frames)]
                frame.pts = number
                muxer.mux(stream.encode(frame))

    with served(answer) as host:
        yield f"http://{host}/live.ts"


def last_ages(detector: aa.Detector, photos: Sequence[np.ndarray]) -> list[float]:
    """The seconds from capture to detections, for the frames of the last `LAST_SECONDS`."""
    started: list[float] = []
    ages = []
    with camera(photos, started) as address, contextlib.closing(iter(open_video(address))) as frames:
        for pixels, info in frames:
            detector.predict(pixels)
            now = time.monotonic() - started[-1]
            if now > SECONDS:
                break
            if now > SECONDS - LAST_SECONDS:
                ages.append(now - info.number / RATE)
    return ages


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("models", nargs="+")
    given = parser.parse_args()
    shown = [sample.image for sample in aa.open_dataset(given.data, split="val")]
    for model in given.models:
        ages = last_ages(aa.Detector.load(model), shown)
        print(
            f"{model}: {len(ages) / LAST_SECONDS:.0f} frames a second, {statistics.median(ages):.2f} s "
            f"behind, and at most {max(ages):.2f} s"
        )

"""Opening a file as a video, and nothing else that FFmpeg would open: no still, text, playlist or address."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from autoassign_jax.errors import InputError
from autoassign_jax.inference.video import NoVideoError

_TEXT = {"tty", "bin", "adf", "idf", "xbin"}
"""FFmpeg plays text files as a terminal would show them."""
_PLAYLISTS = {"concat", "dash", "hls", "imf", "rtp", "rtsp", "sap", "sdp", "webm_dash_manifest"}
_STILLS = {"image2", "image2pipe", "alias_pix", "brender_pix", "fits", "frm", "ico", "iff", "msp", "txd"}
_STILL_OR_MOVING = {"jpeg_pipe", "gif", "apng"}
"""Raw Motion JPEG is one JPEG file after another. The other `_pipe` formats are stills."""
_PHOTO_BRANDS = {"avif", "crx ", "heic", "heix", "mif1"}
"""Photos in the container of MP4: AVIF, Canon's raw format and HEIF."""
_COVERS = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image

_FORMATS = {name for name in av.formats_available if not name.endswith("_pipe")} | _STILL_OR_MOVING
_SEARCHED_SECONDS = 600
"""Some formats have no list of their streams, and the first frame may come long after the first sound."""
_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": ",".join(sorted(_FORMATS - _TEXT - _PLAYLISTS - _STILLS)),
    "fflags": "-genpts",  # the timestamps that PyAV has made up are out of order in an AVI with B-frames
    "analyzeduration": str(_SEARCHED_SECONDS * av.time_base),
}


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The file, and its main video stream."""
    try:
        # Absolute, since FFmpeg takes what comes before a colon for a protocol.
        container = av.open(Path(path).absolute(), container_options=_OPTIONS, metadata_errors="replace")
    except PermissionError as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}.") from error
    except av.FFmpegError as error:
        raise InputError(
            f"Cannot read the video {path}: it is empty or damaged, or no video at all, such as a still "
            "image, a text or a playlist. Give a whole video file."
        ) from error
    with container:
        streams = [stream for stream in container.streams.video if not stream.disposition & _COVERS]
        if not streams or container.metadata.get("major_brand") in _PHOTO_BRANDS:
            raise _no_video(path)
        decodable = [stream for stream in streams if stream.codec_context]
        if not decodable:
            raise InputError(
                f"Cannot read the video {path}: its codec is not supported. Save it again as MP4 with H.264."
            )
        yield container, max(decodable, key=_rank)


def stated_frames(path: str) -> int | None:
    """The number of frames, if the header gives it. Raises `InputError` if the file is no video."""
    with opened(path) as (container, stream):
        if container.format.name in _STILL_OR_MOVING:
            pictures = []
            with contextlib.suppress(av.FFmpegError):
                pictures = [packet for packet in itertools.islice(container.demux(stream), 2) if packet.size]
            if len(pictures) < 2:
                raise _no_video(path)
        return stream.frames or None


def _rank(stream: VideoStream) -> tuple[bool, int]:
    return Disposition.default in stream.disposition, stream.width * stream.height


def _no_video(path: str) -> NoVideoError:
    return NoVideoError(f"Cannot read the video {path}: it holds only sound or a still image.")

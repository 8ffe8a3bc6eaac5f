"""Opening a video file or a stream's address with FFmpeg, and finding its moving pictures. It needs PyAV."""

import contextlib
import itertools
import ssl
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from autoassign_jax.errors import InputError
from autoassign_jax.inference.live import SCHEMES, is_address, public_name
from autoassign_jax.inference.sources import NoVideoError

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
_FILE_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": ",".join(sorted(_FORMATS - _TEXT - _PLAYLISTS - _STILLS)),
    "fflags": "-genpts",  # the timestamps that PyAV has made up are out of order in an AVI with B-frames
    "analyzeduration": str(_SEARCHED_SECONDS * av.time_base),
}
_ADDRESS_OPTIONS = {
    # Without "file", so that a server's playlist cannot name the files of this computer.
    "protocol_whitelist": ",".join([*SCHEMES, "tls", "crypto", "httpproxy"]),
    "format_whitelist": ",".join(sorted(_FORMATS - _TEXT - _STILLS - {"concat", "imf"})),
    "fflags": "-genpts",
    "rtsp_flags": "prefer_tcp",  # UDP loses packets while the network keeps every core busy
    "tls_verify": "1",
}
SILENT_SECONDS = 20
"""A stream that sends nothing for so long is given up."""


def open_container(source: str) -> tuple[InputContainer, VideoStream]:
    """The open file or address, and its main video stream. Raises `InputError` for a still or a text."""
    if is_address(source):
        return _with_main_stream(_open_address(source), public_name(source))
    container, stream = _with_main_stream(_open_file(source), source)
    if container.format.name not in _STILL_OR_MOVING:
        return container, stream
    with container:
        if not _has_two_pictures(container, stream):
            raise _no_video(source)
    return _with_main_stream(_open_file(source), source)


def is_endless(container: InputContainer, stream: VideoStream) -> bool:
    """Whether nothing tells of an end, as a file's size, its number of frames or its duration does."""
    kind = container.format.name.partition(",")[0]
    has_size = kind not in _PLAYLISTS and (container.size or 0) > 0
    has_duration = kind != "mov" and container.duration  # that of a live MP4 is its first fragment's
    return not (stream.frames or has_size or has_duration)


def _open_file(path: str) -> InputContainer:
    try:
        # Absolute, since FFmpeg takes what comes before a colon for a protocol.
        return av.open(Path(path).absolute(), container_options=_FILE_OPTIONS, metadata_errors="replace")
    except PermissionError as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}.") from error
    except av.FFmpegError as error:
        raise InputError(
            f"Cannot read the video {path}: it is empty or damaged, or no video at all, such as a still "
            "image, a text or a playlist. Give a whole video file."
        ) from error


def _open_address(address: str) -> InputContainer:
    authorities = ssl.get_default_verify_paths().cafile
    options = _ADDRESS_OPTIONS | ({"ca_file": authorities} if authorities else {})
    scheme, _, rest = address.partition(":")
    try:
        return av.open(
            f"{scheme.lower()}:{rest}",
            container_options=options,
            metadata_errors="replace",
            timeout=SILENT_SECONDS,
        )
    except av.FFmpegError as error:
        cause = reason_of(error)
    # Outside the handler, since FFmpeg's error holds the whole address.
    raise InputError(
        f"Cannot open the stream {public_name(address)}: {cause}. Check its address, its password and any "
        "certificate. In a password, write / as %2F, ? as %3F and # as %23."
    )


def reason_of(error: av.FFmpegError) -> str:
    """Why a stream failed, without its address."""
    return (
        f"nothing came for {SILENT_SECONDS} seconds"
        if isinstance(error, av.ExitError)
        else str(error.strerror)
    )


def _with_main_stream(container: InputContainer, name: str) -> tuple[InputContainer, VideoStream]:
    streams = [stream for stream in container.streams.video if not stream.disposition & _COVERS]
    decodable = [stream for stream in streams if stream.codec_context]
    is_photo = container.metadata.get("major_brand") in _PHOTO_BRANDS
    if decodable and not is_photo:
        return container, max(decodable, key=_rank)
    container.close()
    if is_photo or not streams:
        raise _no_video(name)
    raise InputError(
        f"Cannot read the video {name}: its codec is not supported. Save it again as MP4 with H.264."
    )


def _rank(stream: VideoStream) -> tuple[bool, int]:
    return Disposition.default in stream.disposition, stream.width * stream.height


def _no_video(path: str) -> NoVideoError:
    return NoVideoError(f"Cannot read the video {path}: it holds only sound or a still image.")


def _has_two_pictures(container: InputContainer, stream: VideoStream) -> bool:
    with contextlib.suppress(av.FFmpegError):
        return sum(packet.size > 0 for packet in itertools.islice(container.demux(stream), 2)) == 2
    return False

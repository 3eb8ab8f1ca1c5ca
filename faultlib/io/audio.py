"""WAV and FLAC files."""

import io
import os
import re
import struct
from pathlib import Path
from typing import BinaryIO

from faultlib.io.content import Column, FileContent, validate_read_size

# Each sample is held twice as float32: in the decoded array and in the recording.
_BYTES_PER_SAMPLE = 8
# libsndfile's frame counts for a WAV and for a FLAC header that declares no samples.
_UNDECLARED_FRAME_COUNTS = (0, 2**63 - 1)
# A streaming recorder cannot update its header, so it declares 0 or at least this data length.
_MIN_STREAMING_LENGTH = 2**31 - 2**16
# The byte order of each WAV variant, by its first four bytes.
_BYTE_ORDERS = {b"RIFF": "<", b"RIFX": ">", b"RF64": "<", b"BW64": "<"}
_WAVE64_TAG = b"riff"
# What may follow the samples and their padding: a chunk, an ID3 tag, or too few bytes for a
# recording. It is matched against at most `_MAX_TRAILER_BYTES`.
_TRAILER = re.compile(rb"\0*+(?:[ -~]{4}|ID3|TAG|.{0,63}\Z)", re.DOTALL)
_MAX_TRAILER_BYTES = 2**20


def read_audio(path: Path) -> FileContent:
    """Return an unnamed column for each channel, with full scale at 1."""
    import soundfile

    # soundfile cannot encode a name that is not UTF-8, and accepts no bytes path on Windows.
    with soundfile.SoundFile(path if os.name == "nt" else os.fsencode(path)) as file:
        # libsndfile reads a truncated WAV without an error, whatever its header declares.
        with path.open("rb") as stream:
            declared_size = _read_declared_size(stream)
        if declared_size > path.stat().st_size:
            raise EOFError(f"truncated: the header declares {declared_size:,} bytes")
        if file.frames in _UNDECLARED_FRAME_COUNTS:
            raise ValueError("the header was not finalized, and declares no samples")
        validate_read_size(_BYTES_PER_SAMPLE * file.frames * file.channels)
        samples = file.read(dtype="float32", always_2d=True)
        if len(samples) < file.frames:
            raise EOFError(f"truncated after {len(samples)} of {file.frames} samples")
        return FileContent([Column("", channel, step=1 / file.samplerate) for channel in samples.T])


def _read_declared_size(stream: BinaryIO) -> int:
    """Return the byte offset at which the samples end according to a WAV header, or 0."""
    header = stream.read(36)
    if header[:4] == _WAVE64_TAG:
        return struct.unpack("<Q", header[16:24])[0]
    if header[:4] not in _BYTE_ORDERS:
        return 0
    start, length = _find_data_chunk(stream, _BYTE_ORDERS[header[:4]])
    if header[12:16] == b"ds64":  # the chunk that holds lengths beyond 4 GB
        length = struct.unpack("<Q", header[28:36])[0]
    elif not 0 < length < _MIN_STREAMING_LENGTH:
        return 0
    stream.seek(start + length)
    if not _TRAILER.match(stream.read(_MAX_TRAILER_BYTES)):
        raise ValueError(f"the header was not finalized, and declares only {length:,} data bytes")
    return start + length


def _find_data_chunk(stream: BinaryIO, byte_order: str) -> tuple[int, int]:
    """Return the byte offset and the declared byte length of the samples."""
    stream.seek(12)
    name, length = b"", 0
    while name != b"data":  # libsndfile has rejected a file without this chunk
        stream.seek(length + length % 2, io.SEEK_CUR)  # chunks are padded to an even length
        name, length = struct.unpack(f"{byte_order}4sL", stream.read(8))
    return stream.tell(), length

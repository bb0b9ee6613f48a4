"""Checks a checkpoint's zip archive. Torch's reader skips the checksums, and would load damaged weights."""

from __future__ import annotations

import errno
import os
import stat
import sys
import zipfile
import zlib
from typing import BinaryIO

from instep._torch.archives import ArchiveReader
from instep._utils.errors import ArgumentError, first_line

_CHUNK_BYTES = 1 << 20


def is_archive(file: BinaryIO) -> bool:
    """Say whether the file is a zip archive, even a truncated one."""
    return b"PK\x03\x04".startswith(file.read(4)) or zipfile.is_zipfile(file)


def check(path: str, file: BinaryIO) -> bool:
    """Raise if the archive is damaged. Return whether its tensors can be mapped."""
    try:
        return _check(file)
    except MemoryError:
        raise
    except Exception as error:  # what a damaged archive raises is not documented
        for cause in (error, error.__context__):
            if isinstance(cause, OSError) and cause.errno != errno.EINVAL:  # that is a seek to a damaged offset
                raise cause from None
        raise ArgumentError(
            f"{path} is truncated or damaged ({first_line(error)[:120]}).\n"
            "Use another copy. To start afresh, move the file away."
        ) from error


def _check(file: BinaryIO) -> bool:
    """Verify the checksums of what torch's reader returns. Another reader may find other bytes in a damaged file."""
    listed = zipfile.ZipFile(file)
    entries = [entry for entry in listed.infolist() if entry.file_size or not entry.is_dir()]
    for entry in entries:
        listed.open(entry).close()  # which compares the entry's own header with the directory
        # For a folder torch returns uninitialised memory, which may by chance hold the right bytes just now.
        if entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY:
            raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
    has_checksums = any(entry.CRC for entry in entries)  # torch.save can be told to leave them out
    reader = ArchiveReader(file)
    # Tensors that are compressed, or in the other byte order, are not in the file as they will be in memory.
    is_native = reader.has("byteorder") and reader.read("byteorder") == sys.byteorder.encode()
    can_map = is_native and all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)
    for entry in entries if has_checksums else ():
        name = entry.filename.partition("/")[2]
        is_mapped = can_map and name.startswith("data/")
        found = (
            _crc_of_range(file, reader.offset(name), entry.file_size) if is_mapped else zlib.crc32(reader.read(name))
        )
        if found != entry.CRC:
            raise zipfile.BadZipFile(f"{entry.filename} does not match its checksum")
    return can_map


def _crc_of_range(file: BinaryIO, start: int, length: int) -> int:
    """Read and not map the bytes, since a failing disk then raises an error where a mapping would kill the process."""
    crc, end = 0, start + length
    while start < end:
        if not (chunk := os.pread(file.fileno(), min(_CHUNK_BYTES, end - start), start)):
            raise zipfile.BadZipFile("an entry goes on beyond the file's end")
        crc, start = zlib.crc32(chunk, crc), start + len(chunk)
    return crc

"""Checks a checkpoint's zip archive. Torch's reader skips the checksums, and would load damaged weights."""

from __future__ import annotations

import errno
import stat
import zipfile
import zlib
from typing import BinaryIO

from instep._torch.archives import entry_reader
from instep._utils.errors import ArgumentError, first_line


def is_archive(file: BinaryIO) -> bool:
    """Say whether the file is a zip archive, even a truncated one."""
    return b"PK\x03\x04".startswith(file.read(4)) or zipfile.is_zipfile(file)


def refuse_if_damaged(path: str, file: BinaryIO) -> None:
    try:
        _check(file)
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


def _check(file: BinaryIO) -> None:
    """Verify the checksums of what torch's reader returns. Another reader may find other bytes in a damaged file."""
    listed = zipfile.ZipFile(file)
    entries = [entry for entry in listed.infolist() if entry.file_size or not entry.is_dir()]
    for entry in entries:
        listed.open(entry).close()  # which compares the entry's own header with the directory
        # For a folder torch returns uninitialised memory, which may by chance hold the right bytes just now.
        if entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY:
            raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
    has_checksums = any(entry.CRC for entry in entries)  # torch.save can be told to leave them out
    file.seek(0)
    read = entry_reader(file)
    for entry in entries if has_checksums else ():
        if zlib.crc32(read(entry.filename.partition("/")[2])) != entry.CRC:
            raise zipfile.BadZipFile(f"{entry.filename} does not match its checksum")

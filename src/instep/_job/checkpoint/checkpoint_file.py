"""Keeps a checkpoint on disk. It is written whole or not at all, and checked before anything is taken from it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import pickle
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from instep._base.errors import ArgumentError, InstepError, first_line

RESERVED = "__instep__"
VERSION = 2
_USE_TORCH = "Open it with torch.load, and call load_state_dict on every rank."


class FileError(InstepError, OSError):
    pass


class MissingFileError(InstepError, FileNotFoundError):
    pass


def write(path: str, content: dict[str, Any], before_renaming: Callable[[], None] = lambda: None) -> None:
    target = Path(path).resolve()  # so that a link stays one
    if target.exists() and not target.is_file():
        raise ArgumentError(f"{path} is no regular file.\nPass the name of a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_what_a_kill_left(target)
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(partial.open("xb"))
            with contextlib.suppress(OSError):  # not every mount has locks
                fcntl.flock(file, fcntl.LOCK_EX)
            with contextlib.suppress(OSError):  # nor permissions, and there may be no former file
                shutil.copymode(target, partial)
            _dump(content, file)
            file.flush()
            os.fsync(file.fileno())
            before_renaming()
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        try:
            partial.replace(target)
        except OSError as error:
            raise FileError(
                f"the new file could not be renamed to {target.name} ({error.strerror}), and lies whole in {partial} "
                "until the next save.\nIf this mount cannot rename, save to a local disk, and copy the file there."
            ) from error


def _remove_what_a_kill_left(target: Path) -> None:
    """Remove partial files that nobody writes, also of names that differ only in their numbers.

    A writer locks its own before the first byte.
    """
    name = r"-?\d+".join(map(re.escape, re.split(r"-?\d+", target.name)))
    leftovers = target.parent.glob(".*.partial")
    for partial in (each for each in leftovers if re.fullmatch(rf"\.{name}\.[0-9a-f]{{8}}\.partial", each.name)):
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


def _dump(content: dict[str, Any], file: Any) -> None:
    try:
        with _with_checksums():
            torch.save(content, file)
    except RuntimeError as error:  # torch's writer hides a full disk behind an error of its own
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


@contextlib.contextmanager
def _with_checksums() -> Iterator[None]:
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def read(path: str) -> dict[str, Any] | None:
    """Give the file's content, or None if there is no such file."""
    try:
        with open(path, "rb") as file:
            _refuse_if_damaged(path, file)
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except FileNotFoundError:
        return None
    except pickle.UnpicklingError as error:
        objects = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)))
        raise ArgumentError(
            f"{path} is whole, but holds objects that instep does not unpickle ({objects or first_line(error)}).\n"
            "If instep.save wrote it, first call torch.serialization.add_safe_globals as that run did. If it is a "
            "pickled model that you trust, open it with torch.load(path, weights_only=False)."
        ) from error
    if not isinstance(content, dict) or not isinstance(content.get(RESERVED), dict):
        raise ArgumentError(f"{path} was not written by instep.save.\n{_USE_TORCH}")
    if (version := content[RESERVED].get("version")) not in range(1, VERSION + 1):
        raise ArgumentError(
            f"{path} has format version {version}, and this instep reads up to {VERSION}.\nUse a newer instep."
        )
    return content


def _refuse_if_damaged(path: str, file: BinaryIO) -> None:
    """Check the archive's checksums. Torch's reader skips them, and would take damaged weights."""
    if not b"PK\x03\x04".startswith(file.read(4)) and not zipfile.is_zipfile(file):
        raise ArgumentError(f"{path} is no checkpoint of instep.save, which writes a zip archive.\nCheck the path.")
    try:
        archive = zipfile.ZipFile(file)
        has_checksums = any(entry.CRC for entry in archive.infolist())  # torch.save can be told to leave them out
        if has_checksums and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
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

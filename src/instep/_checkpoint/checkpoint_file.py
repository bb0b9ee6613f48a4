"""Writes a checkpoint's file atomically, and checks it for damage before it is read."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from instep._checkpoint import archive, mapping, remote
from instep._torch.archives import ArchiveReader
from instep._utils.errors import ArgumentError, ArgumentTypeError, InstepError, first_line

METADATA_KEY = "__instep__"  # the key of the metadata
GRADIENTS_KEY = "__instep_gradients__"
VERSION = 3  # only of files with gradients, which an earlier instep would drop. The others have 2.
FORMER_FILE_IS_WHOLE = "Any former file is whole."  # ends the message of every failed save


class FileError(InstepError, OSError):
    """A checkpoint could not be read or written."""


class MissingFileError(InstepError, FileNotFoundError):
    """There is no checkpoint at the path."""


def check_arguments(path: object, things: dict[str, Any]) -> str:
    """Check the path and the names that `save` or `load` got, and return the path as a string."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is a {type(path).__name__}.\nPass the file's name first, then model=model.")
    if reserved := sorted(things.keys() & {METADATA_KEY, GRADIENTS_KEY, "missing_ok"}):
        raise ArgumentError(f"the name {reserved[0]} is reserved.\nChoose another.")
    return remote.normalised(os.path.expanduser(os.fsdecode(path)))


def refuse_other_format(path: str) -> None:
    if path.lower().endswith(".safetensors"):
        raise ArgumentError(
            "its name promises safetensors, but a checkpoint of instep is a torch zip file.\nEnd the name in .pt. To "
            "export the weights, call safetensors.torch.save_model(model, path) on rank 0. To import them, call "
            "safetensors.torch.load_model(model, path) on every rank."
        )


def _refuse_unless_regular(path: str, local: Path) -> None:
    if local.exists() and not local.is_file():  # opening a FIFO would block for ever
        raise ArgumentError(f"{path} is no regular file.\nPass the name of a file.")


def write(path: str, content: dict[str, Any], before_renaming: Callable[[], None] = lambda: None) -> None:
    """Write a hidden partial file and rename it, so that any former file stays whole until the new one is."""
    if remote.is_url(path):
        remote.upload(path, lambda file: _dump(content, file), before_renaming)
        return
    target = Path(path).resolve()  # so that a link stays one
    _refuse_unless_regular(path, target)
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_partial_files(target)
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


def _remove_stale_partial_files(target: Path) -> None:
    """Remove what killed writers have left, for this name and for names that differ only in their numbers.

    A live writer locks its partial file before the first byte, so one that is empty or locked stays.
    """
    name = r"-?\d+".join(map(re.escape, re.split(r"-?\d+", target.name)))
    leftovers = target.parent.glob(".*.partial")
    for partial in (each for each in leftovers if re.fullmatch(rf"\.{name}\.[0-9a-f]{{8}}\.partial", each.name)):
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


def _dump(content: dict[str, Any], file: Any) -> None:
    handled = sys.exc_info()[1]  # by the script, if it saves in an `except` clause
    try:
        with _with_checksums():
            torch.save(content, file)
    except RuntimeError as error:  # torch's writer hides a full disk or a failed upload behind its own error
        raise (error if error.__context__ is handled else error.__context__ or error) from None


@contextlib.contextmanager
def _with_checksums() -> Iterator[None]:
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def exists(path: str) -> bool:
    if not remote.is_url(path):
        return os.path.exists(path)
    system, name = remote.locate(path)
    return bool(system.exists(name))


def read(path: str) -> dict[str, Any] | None:
    """Return the file's content, or None if there is no such file. Its tensors may be views of the mapped file."""
    with remote.downloaded(path) if remote.is_url(path) else contextlib.nullcontext(path) as local:
        _refuse_unless_regular(path, Path(local))
        try:
            with open(local, "rb") as file:
                content = _load_archive(path, file)
        except FileNotFoundError:
            refuse_other_format(path)  # now, and not at the first save
            return None
    if not isinstance(content, dict) or not isinstance(content.get(METADATA_KEY), dict):
        raise ArgumentError(
            f"{path} was not written by instep.save.\nOpen it with torch.load, and call load_state_dict on every rank."
        )
    if type(version := content[METADATA_KEY].get("version")) is not int or not 1 <= version <= VERSION:
        raise ArgumentError(
            f"{path} has format version {version}, and this instep reads up to {VERSION}.\nUse a newer instep."
        )
    return content


def _load_archive(path: str, file: BinaryIO) -> Any:
    if not archive.is_archive(file):
        refuse_other_format(path)
        raise ArgumentError(f"{path} is no checkpoint of instep.save, which writes a zip archive.\nCheck the path.")
    can_map = archive.check(path, file)
    try:
        if can_map and (mapped := mapping.map_file(file)) is not None:
            return ArchiveReader(file).load(mapped)
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        file.seek(0)
        objects = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))
        raise ArgumentError(
            f"{path} is whole, but holds objects that instep does not unpickle ({objects or first_line(error)}).\n"
            "If instep.save wrote it, first call torch.serialization.add_safe_globals as that run did. If it is a "
            "pickled model that you trust, open it with torch.load(path, weights_only=False)."
        ) from error

"""The checkpoint on disk: written whole or not at all, and checked before anything is taken from it."""

from __future__ import annotations

import contextlib
import glob
import io
import os
import pickle
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from instep._base.errors import ArgumentError, first_line

RESERVED = "__instep__"
VERSION = 1


def write(path: str, content: dict[str, Any]) -> None:
    target = Path(path).resolve()  # so that a link stays one
    if target.exists() and not target.is_file():
        raise ArgumentError(f"{path} is no regular file.\nPass the name of a file.")
    for left_by_a_kill in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 8}.partial"):
        left_by_a_kill.unlink(missing_ok=True)
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            _dump(content, file)
            file.flush()
            os.fsync(file.fileno())
        if torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            refuse_objects(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _dump(content: dict[str, Any], file: Any) -> None:
    try:
        with _with_checksums():
            torch.save(content, file)
    except RuntimeError as error:  # torch's writer hides a full disk behind an error of its own
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
    except (pickle.PicklingError, TypeError, AttributeError):
        refuse_objects(content)
        raise


@contextlib.contextmanager
def _with_checksums() -> Iterator[None]:
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def refuse_objects(content: dict[str, Any]) -> None:
    for name, value in content.items():
        try:
            torch.save(value, saved := io.BytesIO())
            saved.seek(0)
            objects = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(saved)))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            objects = first_line(error)
        if objects:
            raise ArgumentError(
                f"{name} holds what torch.load(weights_only=True) does not open ({objects}).\n"
                "Save numbers, strings, tensors, and lists or dicts of them, such as vars(args) or str(path)."
            )


def read(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            # Torch's reader skips the checksums, and would take damaged weights.
            if damaged := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # what a damaged file raises is not documented
            raise ArgumentError(
                f"{path} is truncated, damaged or no checkpoint of instep.save ({first_line(error)[:120]}).\n"
                "Use another copy. To start afresh, remove the file."
            ) from error
    if not isinstance(content, dict) or not isinstance(content.get(RESERVED), dict):
        raise ArgumentError(
            f"{path} was not written by instep.save.\nOpen it with torch.load, and call load_state_dict on every rank."
        )
    if (version := content[RESERVED].get("version")) != VERSION:
        raise ArgumentError(
            f"{path} has format version {version}, and this instep reads {VERSION}.\nUse a newer instep."
        )
    return content

"""Puts back what the script changed, once all its processes have ended. It deletes no file."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from instep._base.errors import counted
from instep._check.files.store import Record, Store, fresh_name

_BESIDE_A_DATABASE = ("-wal", "-shm", "-journal")


def undo(store: Store) -> list[str]:
    """Gives the sentences that tell the user of it."""
    records, changed, failures = store.records(), 0, []
    for record in records:
        try:
            changed += _put_back(record, store)
        except OSError as error:
            kept = f". What was there is now {record.original}" if record.original else ""
            failures.append(f"could not undo the script's change to {record.path}: {error.strerror or error}{kept}")
    for record in reversed(records):
        if record == Record(record.path) and _is_folder(record.path):
            with contextlib.suppress(OSError):  # what is still in it is not known to be the script's
                os.rmdir(record.path)
    sentences = failures
    if changed:
        sentences.insert(0, f"undid the script's changes to {counted(changed, 'file')}.")
    if places := [place for place in store.keys("places") if _holds_a_file(place)]:
        sentences.append(f"what was written during the check is kept in {' and '.join(places)}")
    if databases := store.keys("databases"):
        sentences.append(f"databases are not covered, so the script's changes to these stay: {', '.join(databases)}")
    return sentences


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and os.path.realpath(path) == path


def _put_back(record: Record, store: Store) -> bool:
    """Say whether a file had changed."""
    path, original, folder_mode = record
    parent = os.path.dirname(path)
    if os.path.realpath(parent) != parent:  # whatever the link leads to is not the script's change
        if original is not None:
            raise OSError("one of its folders is now a link")
        return False
    if original is None and _is_folder(path):
        return False
    if original is not None and os.path.lexists(path) and os.path.samestat(os.lstat(path), os.lstat(original)):
        os.unlink(original)  # only the second name of a file that is in its place
        return False
    was_taken = _move_away(path, store)
    if folder_mode is not None:
        os.makedirs(path)
        os.chmod(path, folder_mode)
    if original is not None:
        for ending in _BESIDE_A_DATABASE:  # SQLite would apply the new file's journal to the old one
            if was_taken and not store.has("records", path + ending):
                _move_away(path + ending, store)
        os.makedirs(parent, exist_ok=True)
        shutil.move(original, path)
    return was_taken or original is not None


def _move_away(path: str, store: Store) -> bool:
    if not os.path.lexists(path):
        return False
    shutil.move(path, fresh_name(store.place_for(path) / "written", path))
    return True


def _holds_a_file(place: str) -> bool:
    """This removes its empty folders, and `place` itself if that leaves it empty."""
    for folder, _, _ in os.walk(place, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return Path(place).exists()

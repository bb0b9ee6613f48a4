"""Where the script's processes keep files and their records, and where the command finds them."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Record(NamedTuple):
    """What was at a path before the script first changed it."""

    path: str  # with no link among its folders
    original: str | None = None  # where the file or link is kept, if there was one
    folder_mode: int | None = None  # if there was a folder


class Store:
    def __init__(self, folder: str, start: str) -> None:
        """`folder` is the check's own, which it deletes in the end. `start` is where the command was given."""
        self.folder, self._start = Path(folder).resolve(), Path(start)
        self.name = f"{self.folder.name}-files"

    def place_for(self, path: str) -> Path:
        """A folder that outlives the check. It is on the file system of `path`, so that a rename reaches it."""
        device = os.stat(os.path.dirname(path)).st_dev
        for place in (self.folder.parent, self._start, *reversed(Path(path).parents)):
            if os.access(place, os.W_OK) and place.stat().st_dev == device and not place.is_relative_to(path):
                break
        else:
            place = self.folder.parent
        self.add("places", str(place / self.name))
        (place / self.name).mkdir(mode=0o700, exist_ok=True)
        return place / self.name

    def has(self, kind: str, key: str) -> bool:
        return self._entry(kind, key).exists()

    def add(self, kind: str, key: str, value: object = None) -> None:
        """Add an entry, whose value is its key unless one is given."""
        entry = self._entry(kind, key)
        entry.parent.mkdir(exist_ok=True)
        entry.with_suffix(".part").write_text(json.dumps(key if value is None else value))
        entry.with_suffix(".part").replace(entry)  # the script may be killed at any moment

    def records(self) -> list[Record]:
        """A folder comes before what is in it."""
        return sorted(Record(*json.loads(text)) for text in self._texts("records"))

    def keys(self, kind: str) -> list[str]:
        return sorted(map(json.loads, self._texts(kind)))

    def _texts(self, kind: str) -> Iterator[str]:
        return (entry.read_text() for entry in (self.folder / kind).glob("*.json"))

    def _entry(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{hashlib.sha256(os.fsencode(key)).hexdigest()}.json"


def fresh_name(place: Path, path: str) -> Path:
    """A name under `place` that shows `path`, and is not taken."""
    number = 1
    while os.path.lexists(name := place / str(number) / path.lstrip("/")) or _has_a_file_above(name, place):
        number += 1
    name.parent.mkdir(parents=True, exist_ok=True)
    return name


def _has_a_file_above(name: Path, place: Path) -> bool:
    folders = (folder for folder in name.parents if folder.is_relative_to(place))
    return any(folder.is_symlink() or (folder.exists() and not folder.is_dir()) for folder in folders)

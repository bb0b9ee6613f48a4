"""Keeps what was at each path before the script first changed it, and puts that back afterwards.

The script works on the real files, so it reads what it has written. All its processes share one
folder, with a record for each path and a copy of each file.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import stat
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

WILL_WRITE = "instep.will_write"  # an audit event, with a path
_FOLDER = "originals"
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events that change one path, with the places of that path and of its `dir_fd` in the arguments.
_EVENTS = {"os.remove": (0, 1), "os.rmdir": (0, 1), "os.mkdir": (0, 2), "os.symlink": (1, 2), "os.link": (1, 3)}
_HEARD = frozenset({WILL_WRITE, "open", "os.truncate", "sqlite3.connect", "os.rename", "shutil.rmtree", *_EVENTS})


class _State(NamedTuple):
    kind: str  # "absent", "folder", "link", "file" or "special"
    mark: str = ""  # a link's target, or what changes when a file is written


def _state(path: str) -> _State:
    if not os.path.lexists(path):
        return _State("absent")
    facts = os.lstat(path)
    if stat.S_ISLNK(facts.st_mode):
        return _State("link", os.readlink(path))
    if stat.S_ISREG(facts.st_mode):
        return _State("file", f"{facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}")
    return _State("folder" if stat.S_ISDIR(facts.st_mode) else "special")


def _is_a_cache(path: str) -> bool:
    """Downloads and compiled code are dear to make again, and other programs share them."""
    variables = ("HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
    shared = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    roots = [*map(os.environ.get, variables), *(f"{shared}/{name}" for name in ("huggingface", "torch", "matplotlib"))]
    if any(part == "__pycache__" or part.startswith(("torchinductor_", ".triton")) for part in Path(path).parts):
        return True
    caches = [os.path.realpath(root) for root in roots if root]
    return any(Path(path).is_relative_to(cache) and not Path.cwd().is_relative_to(cache) for cache in caches)


class _Keeper(threading.local):
    """In one of the script's processes."""

    is_busy = False

    def __init__(self, folder: str) -> None:
        self._own = os.path.realpath(folder)

    def listen(self) -> None:
        def hear(event: str, arguments: tuple[Any, ...]) -> None:  # this runs for each `id()`, so it must be quick
            if event in _HEARD and not self.is_busy:
                self._hear(event, arguments)

        sys.addaudithook(hear)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            path, dir_fd = (arguments[place] for place in _EVENTS[event])
            if dir_fd == -1:  # `shutil.rmtree` uses one, and has an event of its own
                self._keep(path)
        elif event == "shutil.rmtree":
            self._keep_tree(arguments[0])
        elif event == "os.rename":
            self._keep_tree(arguments[0], moves_to=arguments[1])
        elif isinstance(arguments[0], str | bytes | os.PathLike) and (event != "open" or arguments[2] & _WRITES):
            self._keep(os.path.realpath(arguments[0]))

    def _keep_tree(self, root: Any, moves_to: Any = None) -> None:
        top = Path(os.fsdecode(root))
        for path in [top, *(() if top.is_symlink() else top.rglob("*"))]:
            self._keep(path)
            if moves_to is not None:
                self._keep(Path(os.fsdecode(moves_to), path.relative_to(top)))

    def _keep(self, given: Any) -> None:
        """If the copy fails, so does the script's own call, and nothing is lost."""
        parent, name = os.path.split(os.path.abspath(os.fsdecode(given)))
        path = os.path.join(os.path.realpath(parent), name)
        if path.startswith((self._own, "/proc/", "/sys/")) or _is_a_cache(path) or not os.path.isdir(self._own):
            return
        record = Path(self._own, _FOLDER, hashlib.sha256(os.fsencode(path)).hexdigest() + ".json")
        self.is_busy = True
        try:
            record.parent.mkdir(exist_ok=True)
            with record.open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # another rank must not write before the copy is whole
                if not record.stat().st_size:
                    if (state := _state(path)).kind == "file":
                        shutil.copy2(path, record.with_suffix(""))
                    file.write(json.dumps([path, *state]))
        finally:
            self.is_busy = False


def keep(folder: str) -> None:
    _Keeper(folder).listen()


def put_back(folder: str) -> tuple[list[str], list[str]]:
    """The files that the script had changed, and the failures."""
    records = []
    for record in Path(folder, _FOLDER).glob("*.json"):
        if text := record.read_text():
            path, *state = json.loads(text)
            records.append((path, _State(*state), record.with_suffix("")))
    changed = sorted(record for record in records if _state(record[0]) != record[1] and record[1].kind != "special")
    files = [path for path, before, _ in changed if "file" in (before.kind, _state(path).kind)]
    failures = []
    for undo, order in ((_clear, reversed(changed)), (_bring_back, changed)):
        for path, before, copy in order:
            try:
                undo(path, before, copy)
            except OSError as error:
                failures.append(f"{path}: {error.strerror}" + (f". Its original is {copy}" if copy.exists() else ""))
    return files, failures


def _clear(path: str, before: _State, _: Path) -> None:
    now = _state(path).kind
    if now == "folder" and before.kind != "folder":
        with contextlib.suppress(OSError):  # what is still in it came unseen, and may be somebody's only copy
            os.rmdir(path)
    elif now == "link" or (now == "file" and before.kind != "file"):
        os.remove(path)


def _bring_back(path: str, before: _State, copy: Path) -> None:
    if before.kind == "folder":
        os.makedirs(path, exist_ok=True)
    elif before.kind == "link":
        os.symlink(before.mark, path)
    elif before.kind == "file":
        shutil.copyfile(copy, path)
        shutil.copystat(copy, path)

"""Hears, in one of the script's processes, of each change that Python is about to make to a file."""

from __future__ import annotations

import builtins
import contextlib
import fcntl
import io
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from instep._check.files.keeper import Keeper
from instep._check.files.store import Store

WILL_OVERWRITE = "instep.will_overwrite"  # an audit event, with a path
_WRITES = os.O_WRONLY | os.O_RDWR
_STREAMS = ("/proc/", "/sys/", "/dev/fd/", "/dev/std")  # these may lead to the file that takes the script's output
_python_open, _system_open = io.open, os.open


def _name(given: Any, folder: int | None = None) -> str:
    """The path of the name itself, which may be a link. `folder` is a call's `dir_fd`."""
    path = os.path.join("" if folder in (None, -1) else f"/proc/self/fd/{folder}", os.fsdecode(given))
    parent, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def _file(given: Any, folder: int | None = None) -> str | None:
    """The path that a write would reach, if `given` is a path."""
    if not isinstance(given, str | bytes | os.PathLike) or os.fsdecode(given).startswith(_STREAMS):
        return None
    return os.path.realpath(_name(given, folder))


class _Thread(threading.local):
    is_keeping = False  # the keeper's own calls are not the script's
    is_opening = False  # the open that is heard now is one that `open_descriptor` sees to


class Listener:
    def __init__(self, store: Store) -> None:
        self._store, self._keeper, self._thread = store, Keeper(store), _Thread()
        self._handlers: dict[str, Any] = {
            "open": self._opens,
            WILL_OVERWRITE: lambda path: self._opens(path, None, os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
            "os.truncate": lambda path, _: self._opens(path, None, os.O_WRONLY),
            "os.mkdir": lambda path, _, folder: self._keeper.before_making(_name(path, folder)),
            "os.symlink": lambda _, path, folder: self._keeper.before_making(_name(path, folder)),
            "os.link": self._links,
            "os.remove": lambda path, folder: self._keeper.before_removing(_name(path, folder)),
            "os.rmdir": lambda path, folder: self._keeper.before_removing(_name(path, folder)),
            "os.rename": lambda old, new, at, to: self._keeper.before_moving(_name(old, at), _name(new, to)),
            "shutil.rmtree": self._removes_tree,
            "tempfile.mkstemp": lambda path: self._keeper.note_temporary(_name(path)),
            "tempfile.mkdtemp": lambda path: self._keeper.note_temporary(_name(path)),
            "sqlite3.connect": self._connects,
        }

    def install(self) -> None:
        handlers, thread = self._handlers, self._thread

        def hear(event: str, arguments: tuple[Any, ...]) -> None:  # this runs for each `id()`, so it must be quick
            if event not in handlers or thread.is_keeping:
                return
            if event == "open" and (thread.is_opening or not arguments[2] & (_WRITES | os.O_CREAT)):
                return
            if self._store.folder.is_dir():  # a process may outlive the check
                with self._keeping(), self._locked():
                    handlers[event](*arguments)

        tempfile.gettempdir()  # its first call makes and removes a file, which is not the script's
        sys.addaudithook(hear)
        # An audit hook cannot send an open to a stand-in, so these do.
        builtins.open = io.open = self.open
        os.open = self.open_descriptor
        os.supports_dir_fd.add(os.open)

    def open(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        if self._thread.is_keeping or isinstance(file, int) or kwargs.get("opener") or len(args) > 6:
            return _python_open(file, *args, **kwargs)
        with self._opening():
            kwargs["opener"] = lambda path, flags: self.open_descriptor(path, flags, 0o666)
            return _python_open(file, *args, **kwargs)

    def open_descriptor(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        def open_at(place: Any) -> int:
            with self._opening():
                return _system_open(place, flags, mode, dir_fd=dir_fd)

        if self._thread.is_keeping or not self._store.folder.is_dir() or (file := _file(path, dir_fd)) is None:
            return open_at(path)
        if not flags & (_WRITES | os.O_CREAT):
            return open_at(self._keeper.stand_in(file) or path)
        stand_in = None
        with self._keeping(), self._locked():
            if not os.path.lexists(file):
                self._opens(file, None, flags)
                descriptor = open_at(path)
                self._keeper.note_own(file)
                return descriptor
            if flags & os.O_TRUNC:
                self._opens(file, None, flags)
            elif not flags & os.O_EXCL:
                stand_in = self._keeper.stand_in(file, make=bool(flags & _WRITES))
        return open_at(stand_in or path)  # outside the lock, since a pipe may keep it waiting

    def _opens(self, given: Any, _: str | None, flags: int) -> None:
        if (path := _file(given)) is None:
            return
        if flags & os.O_CREAT:
            self._keeper.before_making(path)
        if flags & _WRITES and not flags & os.O_EXCL:
            self._keeper.before_writing(path, truncates=bool(flags & os.O_TRUNC))

    def _links(self, source: Any, target: Any, at: int, to: int) -> None:
        if os.path.lexists(_name(source, at)):
            self._keeper.before_making(_name(target, to))

    def _removes_tree(self, path: Any, folder: int | None = None) -> None:
        if not os.path.islink(root := _name(path, folder)):
            self._keeper.before_moving(root, None)

    def _connects(self, database: Any) -> None:
        if database not in ("", ":memory:") and (path := _file(database)) and self._keeper.covers(path):
            self._store.add("databases", os.fsdecode(database))

    @contextlib.contextmanager
    def _keeping(self) -> Iterator[None]:
        self._thread.is_keeping = True
        try:
            yield
        finally:
            self._thread.is_keeping = False

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        before, self._thread.is_opening = self._thread.is_opening, True
        try:
            yield
        finally:
            self._thread.is_opening = before

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """No other rank or thread may change a path before it is kept."""
        with _python_open(self._store.folder / "files.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile has the file open too

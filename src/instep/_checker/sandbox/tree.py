"""Builds a second root, in which every folder is an overlay on the real one, or else is read-only."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from instep._checker.sandbox import kernel

_THE_KERNELS = (Path("/proc"), Path("/sys"), Path("/dev"))
_MOST_ENTRIES, _MOST_COPIED_BYTES, _ENTRIES_TRIED = 500, 16 << 20, 8


class OverlayTree:
    """The second root. `wanted` has the folders in which the script is likely to write."""

    def __init__(self, scratch: Path, wanted: Iterable[Path], has_users: bool) -> None:
        self.root, self._scratch, self._has_users = scratch / "root", scratch, has_users
        self._wanted, self._mounts = set(wanted), kernel.mounts()
        self.uppers: dict[str, str] = {}  # the folders that take the writes, each with the one that it stands for
        self._count = 0

    def _inside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def build(self, shared: Path) -> None:
        """Mount everything. Writes to `shared` reach the real folder."""
        self.root.mkdir()
        self._cover(Path("/"))
        if not self.uppers:
            raise OSError("the kernel mounts no overlay")
        kernel.bind(shared, self._inside(shared), is_writable=True)
        for socket in kernel.sockets():  # through an overlay, none could be reached
            with contextlib.suppress(OSError):
                if socket.is_socket():
                    kernel.bind(socket, self._inside(socket.resolve()), is_writable=False)

    def read_only(self) -> list[str]:
        """List the wanted folders that the user can write to, and the script cannot."""
        writable = (path for path in self._wanted if os.access(path, os.W_OK))
        return [str(path) for path in _topmost({p for p in writable if not os.access(self._inside(p), os.W_OK)})]

    def _cover(self, path: Path) -> None:
        """Make `path` and the mounts beneath it visible in the new root, by an overlay wherever that works."""
        beneath = {mount for mount in self._mounts if path in mount.parents}
        following = _topmost(beneath)
        if path in _THE_KERNELS:
            kernel.bind(path, self._inside(path), is_writable=True)
            following = [Path("/dev/shm").resolve()] if path.name == "dev" else []
        elif self._mounts.get(path) == "autofs" or not os.path.isdir(path):
            kernel.bind(path, self._inside(path), is_writable=False)
        elif not self._overlay(path, path):
            following = self._rebuild(path) if beneath else []
            if not following:
                kernel.bind(path, self._inside(path), is_writable=False)
                following = _topmost(beneath | {each for each in self._wanted if path in each.parents})
        for each in following:
            if os.path.exists(each) and os.path.exists(self._inside(each)):  # a mount may be hidden, or forbidden
                self._cover(each)

    def _new_folder(self) -> Path:
        self._count += 1
        (folder := self._scratch / str(self._count)).mkdir()
        return folder

    def _overlay(self, lower: Path, path: Path) -> bool:
        """Try to show `lower` at `path` through an overlay, and say whether that worked."""
        layers = self._new_folder()
        upper, work = layers / "upper", layers / "work"
        try:
            if self._mounts.get(path) == "tmpfs":  # NCCL pins its shared memory, which it cannot do to a file on disk
                kernel.in_memory(layers, shutil.disk_usage(path).total)
            upper.mkdir()
            work.mkdir()
            shutil.copymode(path, upper)
            # The kernel would make these by itself, but not if their owner or group is another than the user's own.
            for folder in (each for each in self._wanted if path in each.parents and lower == path):
                (upper / folder.relative_to(path)).mkdir(parents=True, exist_ok=True)
            kernel.overlay(lower, upper, work, self._inside(path), self._has_users)
        except OSError:
            return False
        if not _reads_alike(lower, self._inside(path)):  # GPFS takes an overlay, and then fails to serve it
            kernel.unmount(self._inside(path))
            return False
        self.uppers[str(upper)] = str(path)
        return True

    def _rebuild(self, path: Path) -> list[Path]:
        """Overlay a stand-in for a folder that has mounts beneath it, since only root may overlay the folder itself.

        Return the entries that the stand-in has only placeholders for.
        """
        stand_in, lacking = self._new_folder(), []
        with contextlib.suppress(OSError):
            if len(entries := list(path.iterdir())) > _MOST_ENTRIES:
                return []
            for entry in entries:
                if entry.is_symlink() or _is_worth_copying(entry):
                    shutil.copy2(entry, stand_in, follow_symlinks=False)
                else:
                    (stand_in / entry.name).mkdir() if os.path.isdir(entry) else (stand_in / entry.name).touch()
                    lacking.append(entry)
            return lacking if self._overlay(stand_in, path) else []
        return []


def _reads_alike(real: Path, copy: Path) -> bool:
    """Say whether the folder, and its first few entries, can be read in the copy if they can be in the real one."""
    names = ["."]
    with contextlib.suppress(OSError), os.scandir(real) as entries:
        first = itertools.islice(entries, _ENTRIES_TRIED)
        names += [entry.name for entry in first if entry.is_file(follow_symlinks=False) or _is_on(real, entry)]
    return all(_can_read(copy / name) or not _can_read(real / name) for name in names)


def _is_on(folder: Path, entry: os.DirEntry[str]) -> bool:
    """Say whether `entry` is a folder of the same file system. An overlay does not show what is mounted beneath it."""
    return entry.is_dir(follow_symlinks=False) and entry.stat().st_dev == folder.stat().st_dev


def _can_read(path: Path) -> bool:
    try:
        if path.is_dir():
            with os.scandir(path) as entries:
                next(entries, None)
        else:
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _is_worth_copying(entry: Path) -> bool:
    return os.path.isfile(entry) and os.access(entry, os.R_OK) and entry.stat().st_size <= _MOST_COPIED_BYTES


def _topmost(paths: set[Path]) -> list[Path]:
    return sorted(path for path in paths if paths.isdisjoint(path.parents))

"""The system calls for namespaces and mounts, which Python's `os` lacks."""

from __future__ import annotations

import ctypes
import os
import re
import struct
from pathlib import Path

USERS, MOUNTS = 0x10000000, 0x20000  # kinds of namespace
_BIND, _RECURSIVE, _SLAVE, _DETACH = 0x1000, 0x4000, 0x80000, 2
_MOUNT_SETATTR, _HERE, _WHOLE_TREE, _READ_ONLY = 442, -100, 0x8000, 1


def _call(name: str, *arguments: object) -> None:
    """Call a function of the C library, and raise `OSError` if it fails."""
    encoded = [os.fsencode(each) if isinstance(each, str | Path) else each for each in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*encoded):
        raise OSError(number := ctypes.get_errno(), f"{name}: {os.strerror(number)}")


def unshare_mounts() -> bool:
    """Enter a new mount namespace, and say whether that needed a user namespace too. The user keeps their ids."""
    user, group, has_users = os.geteuid(), os.getegid(), False
    try:
        _call("unshare", MOUNTS)
    except PermissionError:
        _call("unshare", USERS | MOUNTS)
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
        has_users = True
    # No mount gets out, but the host's come in: autofs makes them there, when a path is first used here.
    _call("mount", None, "/", None, ctypes.c_ulong(_RECURSIVE | _SLAVE), None)
    return has_users


def join(namespace: int, kind: int) -> None:
    _call("setns", namespace, kind)


def bind(source: str | Path, target: str | Path, is_writable: bool) -> None:
    """Show a file or a folder at another place, with all that is mounted beneath it."""
    _call("mount", source, target, None, ctypes.c_ulong(_BIND | _RECURSIVE), None)
    if not is_writable:
        change = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
        _call("syscall", _MOUNT_SETATTR, _HERE, target, _WHOLE_TREE, change, ctypes.c_size_t(len(change)))


def in_memory(target: Path, size: int) -> None:
    """Mount a tmpfs of `size` bytes."""
    _call("mount", "tmpfs", target, "tmpfs", ctypes.c_ulong(0), f"size={size},mode=700")


def unmount(target: Path) -> None:
    _call("umount2", target, _DETACH)


def overlay(lower: str | Path, upper: Path, work: Path, target: str | Path, has_users: bool) -> None:
    """Mount an overlay. Folders are passed as descriptors, since a comma or a colon would end a path in the options."""
    folders = [os.open(each, os.O_PATH | os.O_DIRECTORY) for each in (lower, upper, work)]
    try:
        options = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{},".format(*folders)
        options += "userxattr" if has_users else "redirect_dir=on"  # which lets a folder be renamed, and needs root
        _call("mount", "overlay", target, "overlay", ctypes.c_ulong(0), options)
    finally:
        for folder in folders:
            os.close(folder)


def mounts(table: bytes | None = None) -> dict[Path, str]:
    """Return the type of the file system at each mount point, from this process's `mountinfo` or the given one."""
    found = {}
    for line in (Path("/proc/self/mountinfo").read_bytes() if table is None else table).splitlines():
        place = re.sub(rb"\\(\d{3})", lambda escape: bytes([int(escape[1], 8)]), line.split(b" ")[4])
        found[Path(os.fsdecode(place))] = line.split(b" - ")[1].split()[0].decode()
    return found


def sockets() -> set[Path]:
    """Return the paths of the host's Unix sockets."""
    lines = Path("/proc/net/unix").read_bytes().splitlines()[1:]
    return {Path(os.fsdecode(name)) for line in lines for name in line.split(maxsplit=7)[7:] if name.startswith(b"/")}

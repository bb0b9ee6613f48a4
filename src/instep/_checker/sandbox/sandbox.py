"""Makes the namespaces, lets processes enter them, and lists what was written there."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from instep._checker.sandbox import kernel
from instep._checker.sandbox.tree import OverlayTree


class NoSandboxError(Exception):
    """The host does not allow the namespaces or mounts that a sandbox needs."""


class Sandbox:
    """A mount namespace with an overlay on every folder.

    It lasts only while this object holds it open or a process is in it, so a kill leaves nothing to undo.
    """

    def __init__(self, scratch: Path, shared: Path, wanted: set[Path]) -> None:
        self._root, self._start = scratch / "root", os.getcwd()
        ours, theirs = socket.socketpair()
        if (builder := os.fork()) == 0:  # only a process with one thread can unshare
            try:
                ours.close()
                theirs.sendall(json.dumps(_build(scratch, shared, wanted)).encode() + b"\n")
                theirs.recv(1)
            finally:
                os._exit(0)
        theirs.close()
        try:
            with ours, ours.makefile() as lines:
                if isinstance(built := json.loads(lines.readline() or '"its builder died"'), str):
                    raise NoSandboxError(built)
                has_users, uppers, self.read_only = built
                # Some lie in memory that only the namespace has mounted.
                self._uppers = {os.open(f"/proc/{builder}/root{upper}", os.O_PATH): uppers[upper] for upper in uppers}
                self._mount_table = open(f"/proc/{builder}/mountinfo", "rb", buffering=0)  # noqa: SIM115
                self._first_mounts = self._mounts()
                kinds = {"user": kernel.USERS} if has_users else {}
                names = (kinds | {"mnt": kernel.MOUNTS}).items()
                self._namespaces = {kind: os.open(f"/proc/{builder}/ns/{name}", os.O_RDONLY) for name, kind in names}
        finally:
            os.waitpid(builder, 0)

    def enter(self) -> None:
        """Move this process into the sandbox. Call this in a child that has just been forked."""
        for kind, namespace in self._namespaces.items():
            kernel.join(namespace, kind)
        os.chroot(self._root)
        os.chdir(self._start)

    def writes(self) -> list[str]:
        """List the files that were made, opened for writing, or removed."""
        return sorted(
            os.path.join(real, os.path.relpath(os.path.join(folder, name), f"/proc/self/fd/{upper}"))
            for upper, real in self._uppers.items()
            for folder, _, names in os.walk(f"/proc/self/fd/{upper}")
            for name in names
        )

    def uncovered(self) -> list[str]:
        """List the folders that the host has mounted here since the start, as autofs does. They have no overlay."""
        late = (path for path, _ in self._mounts().items() - self._first_mounts.items())
        return sorted(str("/" / path.relative_to(self._root)) for path in late if self._root in path.parents)

    def _mounts(self) -> dict[Path, str]:
        self._mount_table.seek(0)
        return kernel.mounts(self._mount_table.read())

    def close(self) -> None:
        self._mount_table.close()
        for descriptor in (*self._namespaces.values(), *self._uppers):
            os.close(descriptor)


def _build(scratch: Path, shared: Path, wanted: set[Path]) -> Any:
    """Build the sandbox in this process. Return what `Sandbox` needs to know, or the text of the error."""
    try:
        tree = OverlayTree(scratch, wanted, has_users := kernel.unshare_mounts())
        tree.build(shared)
    except OSError as error:
        return error.strerror or str(error)
    return has_users, tree.uppers, tree.read_only()


@contextlib.contextmanager
def opened(shared: str, hints: Iterable[str]) -> Iterator[Sandbox]:
    """Open a sandbox. Writes to the folder `shared` are real. Each hint may name a place that the script writes to."""
    if sys.platform != "linux":
        raise NoSandboxError("it is not Linux")
    paths = (Path(os.path.realpath(hint)) for hint in (".", tempfile.gettempdir(), *hints) if "\0" not in hint)
    # With a slash at the end, autofs mounts the folder now, in time for an overlay.
    wanted = {next(each for each in (path, *path.parents) if os.path.isdir(f"{each}/")) for path in paths}
    failures = []
    for place in filter(os.path.isdir, (tempfile.gettempdir(), "/var/tmp", "/dev/shm")):  # not all can take an overlay
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(_remove, scratch := tempfile.mkdtemp(prefix="instep-check-", dir=place))
                sandbox = Sandbox(Path(scratch).resolve(), Path(shared).resolve(), wanted)
            except (NoSandboxError, OSError) as failure:
                failures.append(str(failure))
                continue
            yield stack.enter_context(contextlib.closing(sandbox))
            return
    raise NoSandboxError(failures[0])


def _remove(scratch: str) -> None:
    for folder, names, _ in os.walk(scratch):
        for inner in (os.path.join(folder, name) for name in names):
            if not os.path.islink(inner):
                os.chmod(inner, 0o700)  # the kernel's own have no permissions at all
    shutil.rmtree(scratch)

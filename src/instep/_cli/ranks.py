"""Starts the checked script's processes as torchrun would, and ends them with all their descendants."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import psutil

from instep._checker import journal
from instep._utils import boot


class CheckOptions(NamedTuple):
    """The options of `instep check`."""

    script: str
    arguments: list[str]
    ranks: int
    steps: int
    timeout: float
    cpu: bool
    no_launch: bool
    keep_files: bool
    whole_epochs: bool = False
    hosts: int = 1
    # For the further runs that the command makes by itself.
    is_quiet: bool = False
    cuts_evenly: bool = False


class Process(Protocol):
    """What the command needs of a started process. `subprocess.Popen` has it."""

    pid: int

    def poll(self) -> int | None: ...


def probe_settings(request: CheckOptions, folder: str) -> str:
    """Return the probe's settings as JSON. They are in the environment of all the script's processes."""
    settings = journal.ProbeSettings(
        folder=folder,
        start=os.getcwd(),
        steps=request.steps,
        ranks=request.ranks,
        cpu=request.cpu or request.hosts > 1,
        hosts=request.hosts,
        shortens=not request.whole_epochs,
        cuts_evenly=request.cuts_evenly,
        is_sandboxed=not request.keep_files,
        supervisor=os.getpid(),
    )
    return json.dumps(settings)


def start(request: CheckOptions, settings_json: str, enter: Callable[[], None] | None) -> list[Process]:
    """Start one process for each rank, or a single one if the script starts the ranks itself.

    Each child calls `enter` first, to get into the sandbox.
    """
    master = free_master_address()
    hooks = boot.environment_variables("instep._cli.start:for_a_check", "instep._cli.prepare:install_probe")
    common = {"OMP_NUM_THREADS": "1", **master, **os.environ, **hooks}
    common |= {journal.SETTINGS: settings_json, "PYTHONUNBUFFERED": "1"}
    common |= {"CUDA_VISIBLE_DEVICES": ""} if request.cpu or request.hosts > 1 else {}
    own = [{}] if request.no_launch else [master | _as_torchrun(rank, request) for rank in range(request.ranks)]
    command = [sys.executable, request.script, *request.arguments]
    # In a session of their own, so that Ctrl-C reaches only the command, which ends them.
    output = subprocess.DEVNULL if request.is_quiet else None
    return [
        subprocess.Popen(
            command, env=common | variables, start_new_session=True, preexec_fn=enter, stdout=output, stderr=output
        )
        for variables in own
    ]


def free_master_address() -> dict[str, str]:
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port())}


def reserve_port() -> int:
    """Return a free port on loopback, which no other program is given while the script starts.

    The side that closes a connection first keeps its port in TIME_WAIT for a minute. The kernel does not hand out such
    a port, but a server that asks for it by number can listen there.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return int(server.getsockname()[1])


def _as_torchrun(rank: int, request: CheckOptions) -> dict[str, str]:
    """Return the environment variables that torchrun would give this rank."""
    host, local_rank = divmod(rank, on_a_host := request.ranks // request.hosts)
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), request.ranks),
        **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": on_a_host,
        "GROUP_RANK": host,
        "GROUP_WORLD_SIZE": request.hosts,
    }
    texts = {"ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none", journal.LAUNCHED: "1"}
    return {name: str(number) for name, number in numbers.items()} | texts


def kill_together(processes: list[psutil.Process]) -> None:
    """Suspend all the processes and then kill them, so that none reports another's death as an error of its own."""
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                end(process)


def end_all(started: list[Process], settings_json: str) -> None:
    """Kill the started processes and their descendants. Orphans are found by the settings in their environment."""
    ours = []
    for process in started:
        with contextlib.suppress(psutil.Error):
            if process.poll() is None:
                ours += [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    ours += [
        p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(journal.SETTINGS) == settings_json
    ]
    kill_together(ours)
    deadline = time.monotonic() + 5
    for killed in ours:
        with contextlib.suppress(psutil.Error):
            while killed.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
    while any(process.poll() is None for process in started) and time.monotonic() < deadline:
        time.sleep(0.01)

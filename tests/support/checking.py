"""The checker's real command, probe and ranks. Only the launch differs: a fork saves seconds of imports."""

import faulthandler
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from instep._checker.journal import SETTINGS
from instep._cli import check as command
from instep._cli import ranks
from instep._cli.prepare import install_probe
from instep._cli.start import for_a_check

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes another user's id, and mounts")


def check(case, timeout=60, steps=50, size=2, keep_files=False, whole_epochs=False):
    """Check `case` as the script of `size` ranks. Return the exit status and the JSON."""

    def rank_main(rank, store, size):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
        torch.manual_seed(0)
        case()
        if dist.is_initialized():
            dist.destroy_process_group()

    def script(settings, enter, size):
        faulthandler.disable()  # pytest's would print a fatal error for each faulty script that Gloo aborts
        enter() if enter else None
        os.environ[SETTINGS] = settings
        for_a_check()
        install_probe()
        store = tempfile.mktemp(dir=json.loads(settings)["folder"])
        torch.multiprocessing.start_processes(rank_main, (store, size), size, start_method="fork")

    def start(request, settings, enter):
        process = multiprocessing.get_context("fork").Process(target=script, args=(settings, enter, request.ranks))
        process.start()
        return [SimpleNamespace(pid=process.pid, poll=lambda: process.exitcode)]

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(ranks, "start", start):
        request = ranks.CheckOptions("", [], size, steps, timeout, True, True, keep_files, whole_epochs)
        others = set(multiprocessing.active_children())
        status = command.check(request, path := Path(folder, "findings.json"))
        assert set(multiprocessing.active_children()) <= others
        return status, json.loads(path.read_text())


def inside(box, action):
    """Run `action` in a forked process that has entered the sandbox, and assert that it succeeds."""
    if not (child := os.fork()):
        try:
            box.enter()
            action()
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    assert not os.waitpid(child, 0)[1]

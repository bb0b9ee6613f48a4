"""Ranks and stores that are lost during the first `replicate`."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import instep
from instep._transport import connect
from instep._transport.c10d import gloo
from support import scripts
from support.failures import kill_self
from support.ranks import Raised, assert_raised, launch, net


@pytest.mark.parametrize(("stage", "victim"), [("waiting", 1), ("shm", 0), ("tree", 2), ("data", 1)])
@pytest.mark.quick(1)
def test_a_killed_rank_is_named_long_before_the_timeout(stage, victim, monkeypatch, tmp_path):
    monkeypatch.setenv("INSTEP_TRANSPORT", "shm" if stage == "shm" else "group")

    def scenario(job):
        real_segment, real_connect = connect.Segment, gloo.GlooGroups._connect

        def segment_and_death(session, *arguments):
            real_segment(session, *arguments)
            (tmp_path / "session").write_text(session)
            kill_self()

        if job.rank != victim:
            time.sleep(1.5 * (stage == "waiting"))
        elif stage == "waiting":
            threading.Timer(0.7, kill_self).start()
        elif stage == "shm":
            connect.Segment = segment_and_death
        else:
            gloo.GlooGroups._connect = lambda self, name, *a, **k: (
                kill_self if (name == "data") == (stage == "data") else real_connect
            )(self, name, *a, **k)
        job.train(instep.replicate(net(), timeout=600))

    results = launch(scenario, 3, absent=[victim], limit=40)
    assert_raised(results[:victim] + results[victim + 1 :], instep.PeerError, f"rank {victim} ")
    assert stage != "shm" or not Path(f"/dev/shm/instep-{(tmp_path / 'session').read_text()}").exists()


@contextlib.contextmanager
def store_host():
    def serve():
        store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
        time.sleep(120)
        del store

    port, process = scripts.reserve_port(), multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    try:
        yield port, process.pid
    finally:
        process.kill()
        process.join()


def interrupt_soon():
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()


@pytest.mark.parametrize("interrupts", [False, True])
def test_a_frozen_store_ends_in_an_error_or_with_ctrl_c(interrupts):
    def scenario(job):
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=job.rank, world_size=2)
        dist.barrier()
        os.kill(host, signal.SIGSTOP)
        interrupt_soon() if interrupts else None
        instep.replicate(net(), timeout=600 if interrupts else 1)

    with store_host() as (port, host):
        results = launch(scenario, limit=30)
    assert_raised(results, *([KeyboardInterrupt] if interrupts else [instep.StallError, "store gives no answer"]))


@pytest.mark.parametrize("group", ["control", "data"])
def test_ctrl_c_ends_gloos_connect(group_transport, group):
    def scenario(job):
        real = gloo.GlooGroups._connect

        def watched(self, name, *arguments, **options):
            if name.startswith(group):
                time.sleep(100) if job.rank else interrupt_soon()
            real(self, name, *arguments, **options)

        gloo.GlooGroups._connect = watched
        job.train(instep.replicate(net(), timeout=600))

    first, _ = launch(scenario, absent=[1], limit=25)
    assert isinstance(first, Raised) and first.kind is KeyboardInterrupt

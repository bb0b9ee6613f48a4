"""Ranks that fail, skip, die or stall, at a chosen step."""

import itertools
import logging
import os
import pickle
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from instep._transport.c10d.gloo import GlooGroups
from instep._transport.peers import waiting
from instep._utils.user_code import frames_outward, main_thread_frame
from support import scripts
from support.failures import freeze_self, kill_self
from support.ranks import (
    DIED,
    assert_matches_one_process,
    assert_raised,
    data,
    error,
    launch,
    like_one_process,
    net,
    run,
    sgd,
)


def out_of_memory(_):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize(("size", "culprits", "depth"), [(2, [0], 0), (3, [2], 1), (4, [1, 3], 3), (2, [0, 1], 2)])
def test_training_goes_on_after_a_failed_backward(transport, size, culprits, depth):
    def scenario(job):
        layers = job.replicate(nn.ModuleList(nn.Linear(3, 3) for _ in range(3)), bucket_cap_mb=1e-5)
        optimizer = sgd(layers)

        def loss_of(rank, step):
            x = data(rank, step).requires_grad_()
            for index, layer in enumerate([*layers, nn.Tanh()]):
                if step in (0, 4, 5) and rank in culprits and index == depth:
                    x.register_hook(out_of_memory)  # at depth 3, before any parameter
                x = layer(x)
            return error(x)

        for step in range(9):
            if step not in (0, 4, 5):
                job.train(layers, loss_of, 1, optimizer, step)
            elif job.rank in culprits:
                with pytest.raises(torch.OutOfMemoryError):
                    loss_of(job.rank, step).backward()
            elif not job.is_reference:
                with pytest.raises(instep.PeerError, match="OutOfMemoryError: no room") as caught:
                    loss_of(job.rank, step).backward()
                assert caught.value.recoverable and pickle.loads(pickle.dumps(caught.value)).ranks == tuple(culprits)
        return layers

    assert_matches_one_process(scenario, size)


@like_one_process
def test_skip_keeps_optimizer_clipping_and_scheduler_aligned(job):
    model = job.replicate(net(), bucket_cap_mb=1e-5)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for step in range(10):
        optimizer.zero_grad()
        if working := [rank for rank in job.ranks if (rank + step) % 4 and step != 6]:
            (sum(error(model(data(rank, step))) for rank in working) / len(job.ranks)).backward()
        elif not job.is_reference:
            instep.skip()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    return model


@pytest.mark.parametrize(("size", "victim", "inside"), [(2, 0, False), (3, 1, True), (4, 3, False)])
@pytest.mark.quick(3)
def test_a_dead_rank_is_named_long_before_the_timeout(transport, size, victim, inside):
    def scenario(job):
        model = job.train(job.replicate(net(), bucket_cap_mb=1e-5))
        if job.rank == victim:
            if os.fork() == 0:  # like a data worker, it keeps the victim's sockets open
                time.sleep(8)
                os._exit(0)
            if not inside:
                kill_self()
            model[0].bias.register_hook(kill_self)
        with pytest.raises(instep.PeerError) as caught:
            job.train(model)
        assert (caught.value.ranks, caught.value.recoverable) == ((victim,), False)
        job.train(model)

    results = launch(scenario, size, timeout=5, absent=[victim])
    assert results.pop(victim) is DIED
    assert_raised(results, instep.PeerError, f"rank {victim} left", "died without a word")


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_while_it_sends_or_receives_its_own_state_is_named(victim, tmp_path):
    def scenario(job):
        send, calls = GlooGroups.send, itertools.count()

        def dying_once_connected(*arguments):
            if job.rank == victim and next(calls):
                kill_self()
            send(*arguments)

        GlooGroups.send = dying_once_connected
        instep.save(tmp_path / "run.pt", model=job.replicate(net()), own=torch.full((1 << 20,), job.rank))

    results = launch(scenario, 2, timeout=20, absent=[victim])
    assert results.pop(victim) is DIED
    assert_raised(results, instep.PeerError, f"rank {victim} left")


@pytest.mark.devices("cpu")
def test_a_rank_whose_data_ends_early_says_so(transport_of_a_script, tmp_path):
    source = """
        import os, instep
        from support.ranks import Job, net
        rank = int(os.environ["RANK"])
        try:
            Job(rank, 2).train(instep.replicate(net()), steps=5 - rank)
        except instep.PeerError as error:
            print(error)
    """
    output = scripts.finish([*scripts.torchrun(), scripts.write(tmp_path, source)])
    assert "rank 1   reached the end of its script" in output and "instep.skip()" in output


def saving_a_checkpoint(seconds):
    time.sleep(seconds)


def in_another_collective(seconds):
    dist.recv(torch.zeros(1, device="cpu"), 0)


@pytest.mark.parametrize(
    ("stall", "phrase"),
    [
        (saving_a_checkpoint, "saving_a_checkpoint"),
        (in_another_collective, "in_another"),
        (freeze_self, "gives no answer"),
    ],
)
@pytest.mark.quick(3)
def test_a_stuck_rank_is_named_with_its_stack(transport, stall, phrase):
    def scenario(job):
        model = job.train(job.replicate(net()))
        job.replicate(net(), timeout=1)
        if job.rank == 2:
            stall(60)
        job.train(model)

    results = launch(scenario, 3, absent=[2])
    assert_raised(results[:2], instep.StallError, "rank 2 did not arrive", phrase, "after 1 s")


@pytest.mark.quick(1)
def test_a_slow_rank_is_logged_once_and_waited_for(transport):
    def scenario(job):
        records, handler = [], logging.Handler()
        handler.emit = records.append
        logging.getLogger("instep").addHandler(handler)
        model = job.train(job.replicate(net()))
        waiting.LOG_AFTER_S = 0.8
        if job.rank == 0:
            saving_a_checkpoint(2.5)
        instep.verify(job.train(model))
        return [record.getMessage() for record in records]

    slow, (message,) = run(scenario)
    assert not slow and "rank 0 did not arrive" in message and "saving_a_checkpoint" in message


def test_a_rank_that_never_calls_replicate():
    results = launch(lambda job: time.sleep(60) if job.rank == 1 else instep.replicate(net(), timeout=1), 3, absent=[1])
    assert_raised(results[::2], instep.StallError, "rank 1 did not arrive", "must call instep.replicate")


def interrupt_a_wait():
    scripts.eventually(
        lambda: {"_keep_waiting", "_wait_for"} & {f.f_code.co_name for f in frames_outward(main_thread_frame())}
    )
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("at_start", [True, False])
def test_ctrl_c_ends_a_wait(transport, at_start, tmp_path):
    def scenario(job):
        model = net() if at_start else job.train(job.replicate(net()))
        if job.rank == 0:
            threading.Thread(target=interrupt_a_wait).start()
            with pytest.raises(KeyboardInterrupt):
                job.train(job.replicate(model) if at_start else model)
            (tmp_path / "interrupted").touch()
        elif not at_start:
            scripts.eventually((tmp_path / "interrupted").exists)
            with pytest.raises(instep.PeerError, match="rank 0 was interrupted by KeyboardInterrupt"):
                job.train(model)

    run(scenario, one_group=False, timeout=600, limit=30)


@pytest.mark.devices("cpu")
def test_a_script_exits_after_a_stall_with_buckets_in_flight(group_transport, tmp_path):
    source = """
        import os, time, instep
        from support.ranks import Job, net
        job = Job(int(os.environ["RANK"]), 2)
        model = job.train(instep.replicate(net(), bucket_cap_mb=1e-5))
        instep.replicate(net(), timeout=1)
        time.sleep(600 * job.rank)
        job.train(model)
    """
    output = scripts.finish([*scripts.torchrun(), scripts.write(tmp_path, source)], status=1)
    assert "instep.StallError" in output and "SIGABRT" not in output


@pytest.mark.slow_on_sim
def test_the_store_is_left_alone_while_all_is_well(transport):
    def scenario(job):
        model = job.train(job.replicate(net()))
        path = dist.group.WORLD.get_group_store()
        while hasattr(path, "underlying_store"):
            path = path.underlying_store
        dist.barrier()
        before = os.stat(path.path)
        job.train(model, steps=200)
        assert os.stat(path.path).st_size == before.st_size

    run(scenario)

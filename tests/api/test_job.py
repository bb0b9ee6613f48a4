"""`init`, and what its job offers."""

import contextlib
import io
import os
import random
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import instep
from support.job import Augmented
from support.ranks import alone, assert_raised, launch, run


def draws():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def test_the_job_knows_its_rank_and_world_size(transport):
    def scenario(ranks):
        job = instep.init()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            job.print("a", 1, sep="-")
        job.barrier()
        assert job.device == torch.empty(1).device
        return job.rank, job.size, printed.getvalue(), job.any(job.rank == 2), job.any(torch.tensor(False))

    assert run(scenario, 3) == [(rank, 3, "" if rank else "a-1\n", True, False) for rank in range(3)]


@pytest.mark.devices("cpu")
def test_it_works_with_no_group():
    def scenario(_):
        job = instep.init(seed=5)
        job.barrier()
        return job.rank, job.size, job.any(0), job.any(1), job.stop_requested(), torch.distributed.is_initialized()

    assert alone(scenario) == (0, 1, False, True, False, False)


@pytest.mark.parametrize("seed", [None, 5])
def test_all_ranks_are_seeded_alike(seed):
    def scenario(job):
        torch.manual_seed(job.rank), np.random.seed(job.rank), random.seed(job.rank)
        instep.init(seed)
        first = draws()
        instep.init()  # as a helper would, to learn the rank
        return first, draws()

    (first, second), other = run(scenario)
    assert (first, second) == other and first != second


@pytest.mark.devices("cpu")
def test_a_stream_of_each_ranks_own_reaches_workers_and_repeats():
    def scenario(_):
        instep.init(seed=0).seed_each_rank()
        return [*draws(), next(iter(DataLoader(Augmented(1), num_workers=1)))[0].sum().item()]

    results = run(scenario)
    assert len({*results[0], *results[1]}) == 8 and results == run(scenario)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_stops_all_at_one_step(number):
    def scenario(_):
        job = instep.init()
        assert signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
        for step in range(9):
            if (job.rank, step) == (1, 4):
                os.kill(os.getpid(), number)
            if job.stop_requested():
                return step, job.stop_requested()

    assert run(scenario, 3) == [(4, True)] * 3


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("stops_at", [0, 1, "the end of the epoch"])
def test_the_code_below_the_loop_runs_once_for_each_epoch_wherever_the_job_stops(stops_at, tmp_path):
    def train(options, stops_at):
        job, batches, events = instep.init(seed=0), instep.Batches(torch.arange(4), 2, **options), []
        instep.load(tmp_path / f"{len(options)}.pt", missing_ok=True, batches=batches)
        job.stop_requested()
        while batches.epoch < 2:
            for batch in batches:
                events.append(batch.map(lambda x: x).tolist())
                if job.rank == 1 and stops_at in (batch.step, "the end of the epoch"):
                    signal.raise_signal(signal.SIGTERM)
                if job.stop_requested() and stops_at == batch.step:
                    break
            if not job.stop_requested() or stops_at == "the end of the epoch":
                events.append("scheduler")
            if job.stop_requested():
                instep.save(tmp_path / f"{len(options)}.pt", batches=batches)
                break
        return events

    def scenario(_):
        return [train(options, stops_at) + train(options, None) for options in ({}, {"sampler": range(4)})]

    assert run(scenario) == [[[[0, 1], [2, 3], "scheduler"] * 2] * 2] * 2


@pytest.mark.devices("cpu")
def test_a_second_ctrl_c_interrupts_and_a_former_handler_is_kept():
    def scenario(_):
        received = []
        signal.signal(signal.SIGTERM, lambda *_: received.append("term"))
        job = instep.init()
        job.stop_requested()
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
        return received, job.stop_requested()

    assert alone(scenario) == (["term"], True)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("scenario", "kind", "phrases"),
    [
        (lambda job: instep.init(job.rank), instep.MismatchError, ["different seeds", "seed_each_rank"]),
        (lambda job: instep.init(-1), ValueError, ["seed is -1"]),
        (lambda job: instep.init(0.5), TypeError, ["seed is a float"]),
        (
            lambda job: instep.init().barrier() if job.rank else instep.init().any(True),
            instep.MismatchError,
            ["job.barrier", "job.any", "on every rank"],
        ),
    ],
)
def test_mistakes(scenario, kind, phrases):
    assert_raised(launch(scenario), kind, *phrases)

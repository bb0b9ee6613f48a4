"""Runs a function on real, forked ranks, and compares the results with those of one process."""

import contextlib
import dataclasses
import gc
import io
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

import instep
from support import platforms

DIED = "died"


@dataclasses.dataclass
class Job:
    """A scenario's rank and world size. The one-process reference has no rank, and takes all ranks' data."""

    rank: int | None
    size: int

    @property
    def is_reference(self):
        return self.rank is None

    @property
    def ranks(self):
        return range(self.size) if self.is_reference else [self.rank]

    def scramble(self, model):
        """Give each rank other weights, so that only a working first broadcast makes them equal."""
        for parameter in model.parameters():
            if self.rank and not nn.parameter.is_lazy(parameter) and parameter.layout == torch.strided:
                parameter.data.add_(self.rank)
        return model

    def replicate(self, model, **options):
        return model if self.is_reference else instep.replicate(self.scramble(model), **options)

    def no_sync(self, *models):
        return contextlib.nullcontext() if self.is_reference else instep.no_sync(*models)

    def mean(self, value_of):
        return sum(value_of(rank) for rank in self.ranks) / len(self.ranks)

    def train(self, model, loss_of=None, steps=4, optimizer=None, first=0):
        loss_of = loss_of or (lambda rank, step: error(model(data(rank, step))))
        optimizer = optimizer or sgd(model)
        for step in range(first, first + steps):
            optimizer.zero_grad()
            self.mean(lambda rank: loss_of(rank, step)).backward()
            optimizer.step()
        return model


@dataclasses.dataclass
class Raised:
    """An exception that ended a rank's scenario."""

    kind: type
    text: str
    trace: str


def _drawn(draw, rank, step, *arguments):
    values = draw(*arguments, generator=torch.Generator().manual_seed(7919 * rank + step), device="cpu")
    return values.to(torch.get_default_device(), non_blocking=True)


def data(rank, step, *shape):
    return _drawn(torch.randn, rank, step, shape or (5, 3))


def words(rank, step, vocabulary=9):
    return _drawn(torch.randint, rank, step, vocabulary, (4 + rank,))


def error(output):
    return (output - 0.5).abs().pow(2).mean()


def net(width=3):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 3))


def sgd(*models):
    return torch.optim.SGD(nn.ModuleList(models).parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def grads(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def _can_be_pickled(kind):
    return getattr(sys.modules[kind.__module__], kind.__qualname__, None) is kind


def _on_cpu(result):
    result = dict(result.named_parameters()) if isinstance(result, nn.Module) else result
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result)


def _rank_main(scenario, job, folder, timeout, pipe):
    platform = platforms.current
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        warnings.simplefilter("error", instep.InstepWarning)
        device = platform.enter(job.rank, job.size)
        if not job.is_reference:
            store = f"file://{folder}/store"
            dist.init_process_group(platform.backend, store, timedelta(seconds=timeout), job.size, job.rank)
        torch.set_default_dtype(torch.float64)
        if device.type != "cpu":
            torch.set_default_device(device)  # so that one scenario serves all devices
        torch.manual_seed(0)
        result = _on_cpu(scenario(job))
    except BaseException as failure:
        kind = next(kind for kind in type(failure).__mro__ if _can_be_pickled(kind))
        result = Raised(kind, str(failure), traceback.format_exc())
    saved = io.BytesIO()
    torch.save([result, platform.launches()], saved)
    pipe.send_bytes(saved.getvalue())
    time.sleep(120)  # a rank that is done must not look dead to the others


def _launch(scenario, size, timeout=20, reference=False, absent=(), limit=90):
    """Return each rank's result, and the collectives that it launched on its accelerator."""
    gc.freeze()  # or each rank that walks the heap would copy all that earlier tests have imported
    context = multiprocessing.get_context("fork")
    jobs = [Job(rank, size) for rank in (*range(size), *([None] if reference else []))]
    processes, waiting, results, launches = [], {}, [DIED] * len(jobs), [None] * len(jobs)
    with tempfile.TemporaryDirectory() as folder:
        try:
            for index, job in enumerate(jobs):
                reader, writer = context.Pipe(duplex=False)
                processes.append(context.Process(target=_rank_main, args=(scenario, job, folder, timeout, writer)))
                processes[-1].start()
                writer.close()
                waiting[reader] = index
            deadline = time.monotonic() + platforms.current.time_for(limit)
            while expected := [reader for reader, index in waiting.items() if index not in absent]:
                ready = multiprocessing.connection.wait(expected, max(0, deadline - time.monotonic()))
                assert ready, f"ranks {[waiting[reader] for reader in expected]} hung; others gave {results}"
                index = waiting.pop(ready[0])
                with contextlib.suppress(EOFError):
                    results[index], launches[index] = torch.load(io.BytesIO(ready[0].recv_bytes()), weights_only=False)
        finally:
            for process in processes:
                os.kill(process.pid, signal.SIGKILL) if process.is_alive() else None
                process.join()
    return results, launches[:size]


def launch(scenario, size=2, **options):
    """Return each rank's result: its return value, a `Raised`, or DIED. Ranks in `absent` are not waited for."""
    return _launch(scenario, size, **options)[0]


def run(scenario, size=2, one_group=True, **options):
    """As `launch`, where every rank must succeed, and all ranks of one group must launch the same collectives."""
    results, launches = _launch(scenario, size, **options)
    traces = [f"rank {rank}: {result.trace}" for rank, result in enumerate(results) if isinstance(result, Raised)]
    assert not traces, "\n".join(traces)
    assert not any(result is DIED for result in results)
    for sequence in launches[1:] if one_group else ():
        assert sequence == launches[0]
    return results


def alone(scenario):
    """Run in one fresh process that has no process group."""
    (result,) = run(scenario, 0, reference=True)
    return result


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def assert_matches_one_process(scenario, size=2, tolerance=1e-10, one_group=True):
    *results, expected = run(scenario, size, one_group, reference=True)
    assert expected, "a scenario must return what is to be compared"
    for result in results[1:]:
        assert_same_bits(result, results[0])
    torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance)


def assert_raised(results, kind, *phrases):
    for result in results:
        assert isinstance(result, Raised), result
        assert issubclass(result.kind, kind), result.trace
        assert all(phrase in result.text for phrase in phrases), result.text


def like_one_process(scenario=None, *, tolerance=1e-10):
    """Turn a scenario into a test on both transports, with 2 ranks on one and 3 on the other."""

    def decorate(scenario):
        sizes = (2, 3) if len(scenario.__name__) % 2 else (3, 2)

        @pytest.mark.parametrize(
            ("transport", "size"), [("shm", sizes[0]), ("group", sizes[1])], indirect=["transport"]
        )
        def test(transport, size):
            assert_matches_one_process(scenario, size, tolerance)

        return test

    return decorate(scenario) if scenario else decorate

"""When the survivors cannot continue, all ranks restart from the checkpoint, and the log says why."""

import contextlib
import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist

import instep
from instep._engine.runtime import runtime
from support import surviving
from support.job import descend
from support.surviving import (
    Training,
    assert_restarts,
    die,
)

pytestmark = pytest.mark.devices("cpu")


class Unrepeatable(Training):
    """It saves after each step, and loses rank 1 in something that cannot be done again."""

    def after_step(self):
        self.save()

    def maybe_die(self):
        self.die_at(3, 1, "there")

    def backward_outside_the_parts(self, batch):
        self.optimizer.zero_grad()
        loss = batch.map(self.loss).sum()
        self.maybe_die()
        loss.backward()
        self.optimizer.step()

    def local_gradients(self, batch):
        self.optimizer.zero_grad()
        with instep.no_sync():
            batch.backward(self.loss)
        self.maybe_die()
        self.optimizer.step()

    def graph_of_other_ranks(self, batch):
        self.optimizer.zero_grad()
        losses = batch.map(lambda x, y: self.loss(x, y))
        self.maybe_die()
        self.job.barrier()
        losses.square().sum().backward()
        self.optimizer.step()

    def stuck_rank(self, batch):
        if self.is_at(3, rank=1) and surviving.once("stuck"):
            time.sleep(600)
        if dist.is_initialized() and self.step == 3 and self.job.size == 2 and surviving.once("impatient"):
            runtime.groups[0].link.waiter.set_timeout(0.5)
        descend(self.model, self.optimizer, batch)

    def own_collective(self, batch):
        descend(self.model, self.optimizer, batch)
        self.maybe_die()
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1, device="cpu"))


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("backward_outside_the_parts", "a collective call that cannot be made again"),
        ("local_gradients", "gradients that were not averaged yet"),
        ("graph_of_other_ranks", "between batch.map and the backward pass"),
        ("stuck_rank", "a rank is stuck"),
        ("own_collective", "collective call"),
    ],
)
@pytest.mark.quick(3)
def test_what_cannot_be_done_again_restarts_all_from_the_checkpoint(body, why, tmp_path):
    def train():
        run = Unrepeatable(steps=6, ranks=2, drop_last=True)
        run.descend = getattr(run, body)
        return run.run()

    outcome = assert_restarts(train, tmp_path, ranks=2)
    assert len(outcome.results) == 2 and "goes on from the checkpoint run.pt" in outcome.log, outcome.log
    assert why in next(line for line in outcome.log.splitlines() if "all ranks restart" in line), outcome.log


@pytest.mark.parametrize("accumulates", [1, 3])
def test_a_joining_rank_that_lacks_a_counter_is_found_after_its_first_steps(accumulates, tmp_path):
    def train():
        run = Training(steps=14, ranks=2)
        run.accumulates, descend = accumulates, run.descend

        def start_counting():  # only the first joining rank starts from zero, so that the restart ends well
            run.counter = itertools.count(0 if run.step and surviving.once("forgotten") else run.step)

        def warm_up(batch):
            run.optimizer.param_groups[0]["lr"] = next(run.counter) / 1000
            with contextlib.nullcontext() if run.step % accumulates == 0 else instep.no_sync():
                descend(batch)

        run.descend, run.after_load, run.after_step = warm_up, start_counting, lambda: run.die_at(4, 1, "there")
        return run.run()

    outcome = assert_restarts(train, tmp_path, ranks=2)
    assert "something that instep.load did not get" in outcome.log, outcome.log


def test_the_checkpoint_is_read_when_nobody_has_survived_and_a_lost_last_line_is_run_again(tmp_path):
    def train():
        if os.environ.get("LOCAL_RANK") == "1":
            die("start")
        run = Unrepeatable(steps=6, ranks=2)
        run.optimizer.register_step_post_hook(lambda *_: run.step == 2 and die(f"all-{os.environ.get('LOCAL_RANK')}"))
        result = run.run()
        if run.job.rank == 0:
            die("last line")
        return result

    outcome = assert_restarts(train, tmp_path, ranks=2)
    assert len(outcome.results) == 3 and outcome.faults == {"start", "all-0", "all-1", "last line"}

"""Ranks die at random moments of random scripts, and the job still ends as one process does."""

import contextlib
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import instep
from instep._engine.runtime import runtime
from support import platforms, scripts
from support.job import Augmented
from support.surviving import (
    Training,
    assert_ends_like_one_process,
    assert_survives,
    is_rank,
    once,
    rows,
    survive,
)

pytestmark = pytest.mark.devices("cpu", "sim")
KILLS = 6


class Progress:
    def __init__(self):
        self.steps, self.losses = 0, []

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class RandomScript(Training):
    """The seed chooses its data, and whether it accumulates, ramps, freezes, scales, evaluates and saves."""

    def __init__(self, seed, ranks):
        draw = random.Random(seed)
        weighted = torch.utils.data.WeightedRandomSampler(range(1, 44), 30)
        lists = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(range(43)), 4, False)
        options = draw.choice([{}, {"dataset": rows}, {"dataset": Augmented(), "sampler": weighted}, None])
        self.ramps = options is not None and draw.random() < 0.3
        options = {"dataset": Augmented(), "batch_sampler": lists, "batch_size": None} if options is None else options
        options |= {"parts": draw.choice([2, 3, 5]), "num_workers": draw.choice([0, 0, 0, 1])}
        options["worker_init_fn"] = lambda _: torch.set_default_device("cpu")  # a fork cannot use the accelerator
        super().__init__(ranks=ranks, count=draw.choice([None, lambda part: part[1].sum() + 1]), **options)
        self.accumulates, self.syncs = draw.choice([1, 1, 3]), draw.random() < 0.5
        self.evaluates, self.saves_every = draw.random() < 0.4, draw.choice([0, 1, 4])
        self.freezes = draw.random() < 0.4
        self.scaler = torch.amp.GradScaler("cpu", enabled=draw.random() < 0.3 and platforms.current.name == "cpu")
        self.progress = Progress()
        self.state |= {"progress": self.progress, "scaler": self.scaler}

    def descend(self, batch):
        is_last = (self.progress.steps + 1) % self.accumulates == 0
        if not (self.syncs or is_last):
            Path("local").touch()
        if self.freezes:
            self.model[0].requires_grad_(self.progress.steps // 6 % 2 == 0)
        with contextlib.nullcontext() if self.syncs or is_last else instep.no_sync():
            loss = batch.backward(self.loss, scaler=self.scaler)
        if is_last:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            self.average.update_parameters(self.model)
        self.progress.steps += 1
        self.progress.losses.append(loss.item())
        if self.ramps and self.progress.steps == 5:
            self.batches.batch_size = 9
        if is_last and self.saves_every and self.progress.steps % self.saves_every == 0:
            self.save()

    @torch.no_grad()
    def evaluate(self):
        held_out = instep.Batches(Augmented(11), 6, parts=3, seed=1)
        return sum(batch.map(lambda x, y: len(x) * self.loss(x, y)).sum() for batch in held_out)

    def run(self):
        self.load()
        while self.batches.epoch < 5:
            for batch in self.batches:
                self.descend(batch)
                self.job.stop_requested()
                time.sleep(0.03)  # so that replacements are in time
            self.schedule.step()
            if self.evaluates:
                self.progress.losses.append(self.evaluate().item())
        sys.setprofile(None)
        return self.result()


def reason_to_restart():
    """Return why the job cannot be expected to continue without this rank, or "" if it can."""
    manager = runtime.fault_tolerance
    if manager.membership.is_initial_rank and manager.rendezvous_info is not None:
        return "start"
    with open("killed", "a") as killed:  # of ranks that die at once, the roster still has all
        print(manager.lease.name, file=killed)
    return "" if set(manager.lease.read_roster().members) - set(Path("killed").read_text().split()) else "last rank"


def die_after_random_calls(seed):
    """Die after a random number of calls of instep's functions, so that brief work is hit as often as any other."""
    draw = random.Random(f"{seed} {os.environ['LOCAL_RANK']} {os.environ['TORCHELASTIC_RESTART_COUNT']}")
    left, rank, package = draw.randrange(draw.choice([15_000, 40_000])), os.getpid(), str(Path(instep.__file__).parent)

    def count(frame, event, _):
        nonlocal left
        if event == "call" and frame.f_code.co_filename.startswith(package) and os.getpid() == rank:
            left -= 1
            if left == 0:
                for number in range(KILLS):
                    if once(number):
                        Path(f"reason-{number}").write_text(reason_to_restart())
                        os.kill(rank, signal.SIGKILL)

    sys.setprofile(count)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_a_script_of_any_shape(seed, transport_of_a_script, tmp_path):
    ranks = 2 + seed % 3

    def train():
        if is_rank():
            die_after_random_calls(seed)
        return RandomScript(seed, ranks).run()

    outcome = survive(train, tmp_path, ranks=ranks, max_restarts=KILLS)
    restarts = outcome.log.count("no rank has survived")
    assert_ends_like_one_process(outcome, train, tmp_path, restarts=restarts > 0)
    # Each restart needs a cause that the manual lists, and the script has to give that cause.
    reasons = [path.read_text() for path in tmp_path.glob("reason-*")]
    local_gradients = len(re.findall(r"restart from .* not averaged yet", outcome.log)) * (tmp_path / "local").exists()
    assert restarts <= sum(map(bool, reasons)) + local_gradients, outcome.log
    assert outcome.faults and "ended with status 1," not in outcome.log, outcome.log  # no survivor has failed


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_hundred_random_kills(transport, tmp_path):
    draw, victims = random.Random(0), []

    class Endless(Training):
        def after_step(self):
            with open("steps", "a") as steps:
                self.job.print(self.step, file=steps)
            if self.steps > self.step + 20 and self.job.any(Path("enough").exists()):
                self.steps = self.step + 20

        def wait_for_joining_ranks(self):
            pass

    def train():
        run = Endless(steps=int((tmp_path / "steps").read_text().split()[-1]) if not is_rank() else 10**6)
        run.schedule.gamma = 0.9995
        return run.run()

    def kill_one(roster_store, supervisors):
        time.sleep(draw.uniform(0, 0.6))
        members = roster_store.read().members
        if len(victims) == 100:
            if len(members) == 3:
                (tmp_path / "enough").touch()
        elif len(members) >= 2 and (tmp_path / "steps").exists():
            victim = members[0] if len(victims) % 3 == 0 else draw.choice(members)
            for rank in psutil.Process(supervisors[int(victim.split("/")[1])].pid).children():
                rank.kill()
            scripts.eventually(lambda: victim not in roster_store.read().states)
            victims.append(victim)

    assert_survives(train, tmp_path, [], max_restarts=100, limit=800, meanwhile=kill_one)
    assert len(victims) == 100

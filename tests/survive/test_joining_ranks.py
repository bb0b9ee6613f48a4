"""What a script sees and gets on a joining rank and after all ranks restart, and when a rank is restarted."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from support import scripts, surviving
from support.job import Augmented
from support.surviving import (
    Training,
    assert_ends_like_one_process,
    assert_restarts,
    assert_survives,
    die,
    is_rank,
    survive,
)

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.usefixtures("each_transport_in_the_slow_run")]


def record_rank_and_size(job):
    seen = [job.rank, dist.get_rank(), int(os.environ["RANK"])], [job.size, dist.get_world_size()]
    assert len({*seen[0]}) == len({*seen[1], int(os.environ["WORLD_SIZE"])}) == 1, seen
    with open("seen", "a") as file:
        print(json.dumps([job.rank, job.size]), file=file)


def ranks_and_sizes(folder):
    return [tuple(json.loads(line)) for line in (folder / "seen").read_text().splitlines()]


@pytest.mark.parametrize("starts_its_own_group", [False, True])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_joining_rank_is_never_rank_0_and_sees_the_initial_world_size(victim, starts_its_own_group, tmp_path):
    def train():
        if is_rank():
            if starts_its_own_group:
                rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
                dist.init_process_group("gloo", init_method="env://", rank=rank, world_size=size)
            record_rank_and_size(job := instep.init(seed=0))
            if job.rank == 0:
                shutil.rmtree("out", ignore_errors=True)
                os.mkdir("out")
            job.barrier()
            dist.barrier()
        run = Training(steps=6, batch_size=5 * (job.size if is_rank() else 3))
        run.after_load = lambda: is_rank() and record_rank_and_size(job)

        def after_step():
            if is_rank():
                Path("out", str(run.step)).touch()
            run.die_at(2, victim, "there")

        run.after_step = after_step
        return run.run()

    assert_survives(train, tmp_path, ["there"], ends_with=3)
    assert ranks_and_sizes(tmp_path)[6:] == [(max(victim, 1), 3)] * 2
    assert len(os.listdir(tmp_path / "out")) == 6


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_all_restart_as_an_ordinary_job_of_the_initial_world_size_and_healthy_ranks_use_up_no_restart(
    max_restarts, tmp_path
):
    def train():
        run = Training(steps=7)
        if is_rank():
            record_rank_and_size(run.job)

        def after_step():
            run.save()
            if is_rank() and run.step in (2, 4) and os.environ["LOCAL_RANK"] == str(run.step // 2):
                die(run.step)
            instep.average_metrics({"loss": 1.0})

        run.after_step = after_step
        return run.run()

    outcome = assert_restarts(train, tmp_path, max_restarts=max_restarts)
    sizes = [3, 3, 3] if max_restarts else [3, 2, 1]
    assert sorted(ranks_and_sizes(tmp_path)) == sorted((rank, 3) for size in sizes for rank in range(size))
    assert len(outcome.results) == sizes[-1]
    assert outcome.log.count("there is no checkpoint at run.pt") == 1
    assert all(f"goes on from the checkpoint run.pt, after {steps} steps" in outcome.log for steps in (2, 4))


@pytest.mark.parametrize("where", ["setup", "part", "last line"])
def test_a_script_that_always_fails_at_one_place_ends(where, tmp_path):
    def train():
        run = Training(steps=6, ranks=0)
        1 / (where != "setup")

        def descend(batch):
            batch.backward(lambda x, y: run.loss(x, y) * (1 / ((where, run.step, batch.part) != ("part", 3, 4))))
            run.optimizer.step()

        run.descend = descend
        run.run()
        1 / run.job.rank

    outcome = survive(train, tmp_path, ranks=2)
    assert not outcome.is_finished and "5 restarts have not taken it past step" in outcome.log, outcome.log


def test_without_a_limit_a_rank_that_gets_further_is_always_started_again(tmp_path):
    def train():
        run = Training(steps=24, ranks=2)
        run.after_step = lambda: run.step % 3 == 2 and os.environ.get("LOCAL_RANK") == "1" and die(run.step)
        return run.run()

    assert_survives(train, tmp_path, map(str, range(2, 24, 3)), ranks=2)


class Meter:
    def __init__(self):
        self.losses = []

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


def test_a_joining_rank_gets_a_meter_that_it_has_reset_and_a_teacher_that_rank_0_has_read(tmp_path):
    def train():
        run, meter, means = Training(ranks=2), Meter(), Meter()
        teacher = nn.Linear(3, 3).requires_grad_(False)
        if run.job.rank == 0:
            teacher.weight.fill_(0.25)
        instep.replicate(teacher)
        run.load(meter=meter, means=means)
        while run.batches.epoch < 3:
            meter.losses.clear()
            for batch in run.batches:
                run.optimizer.zero_grad()
                meter.losses.append(batch.backward(lambda x, y: run.loss(teacher(x), y)).item())
                run.optimizer.step()
                run.schedule.step()
                run.die_at(4, 1, "there")
                run.job.barrier()
                run.wait_for_joining_ranks()
            means.losses.append(sum(meter.losses) / len(meter.losses))
        return means.losses, run.model.state_dict()

    assert_survives(train, tmp_path, ["there"], ranks=2, ends_with=2)


def test_a_joining_rank_gets_the_positions_of_batches_that_load_did_not_get(tmp_path):
    def train():
        run, scores = Training(ranks=2), Meter()
        whole, partly = (instep.Batches(Augmented(size), 4, parts=2, shuffle=True) for size in (7, 30))
        stream = instep.Batches(surviving.rows, 8, parts=2)
        run.load(scores=scores)
        while run.batches.epoch < 3:
            anew = instep.Batches(Augmented(5), 4, parts=2, seed=1)
            for batch in run.batches:
                run.descend(batch)
                run.schedule.step()
                run.die_at(5, 1, "there")
                run.job.barrier()
                run.wait_for_joining_ranks()
            with torch.no_grad():
                for batch in itertools.chain(whole, anew, itertools.islice(partly, 2), itertools.islice(stream, 2)):
                    scores.losses.append(batch.map(lambda x, _: run.model(x)).sum().item())
        return scores.losses, run.model.state_dict()

    outcome = assert_survives(train, tmp_path, ["there"], ranks=2)
    assert len(outcome.results) == 2 and "added 1 joining rank" in outcome.log, outcome.log


@pytest.mark.parametrize("clips_each_batch", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_joining_rank_joins_a_bitwise_job_between_the_batches_of_a_clipped_step(clips_each_batch, tmp_path):
    def train():
        run = Training(steps=9, ranks=2, bitwise=True)
        run.accumulates = 4

        def after_step():
            if clips_each_batch:
                torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.7)
            run.die_at(2, 1, "there")

        run.after_step = after_step
        return run.run()

    assert_survives(train, tmp_path, ["there"], ranks=2, ends_with=2)


def test_the_log_names_the_lines_between_which_rank_0_was_lost_and_tracebacks_name_one_rank(tmp_path):
    def train():
        run = Training(steps=4, ranks=2)

        def export():
            run.job.barrier()
            run.die_at(2, 0, "export")
            run.job.barrier()
            if run.step == 4 and is_rank():
                sys.excepthook(ValueError, ValueError("shown"), None)

        run.after_step = export
        Path("line").write_text(str(export.__code__.co_firstlineno))
        return run.run()

    log, line = assert_survives(train, tmp_path, ["export"], ranks=2).log, int((tmp_path / "line").read_text())
    file = Path(__file__).name
    assert f"lost after {file}:{line + 1} and before the end of {file}:{line + 3}" in log, log
    assert sorted(each for each in log.splitlines() if "shown" in each) == [
        f"[rank{rank}]: ValueError: shown" for rank in range(2)
    ]


def test_a_joining_rank_whose_code_was_edited_stays_out(tmp_path, monkeypatch):
    (tmp_path / "settings.py").write_text("WEIGHT = 1\n")
    monkeypatch.syspath_prepend(tmp_path)

    def train():
        import settings

        run = Training(steps=5, ranks=2)
        loss = run.loss
        run.loss = lambda x, y: loss(x, y) * settings.WEIGHT

        def edit_and_die():
            if run.is_at(2, rank=1) and surviving.once("edit"):
                (tmp_path / "settings.py").write_text("WEIGHT = 100\n")  # a new size, or Python keeps its .pyc
                die("there")

        def wait_for_the_refusal():
            if is_rank() and run.job.size == 1:
                scripts.eventually(lambda: "another version of settings" in Path("log").read_text())

        run.after_step, run.wait_for_joining_ranks = edit_and_die, wait_for_the_refusal
        return run.run()

    outcome = survive(train, tmp_path, ranks=2)
    (tmp_path / "settings.py").write_text("WEIGHT = 1\n")
    assert_ends_like_one_process(outcome, train, tmp_path)
    assert len(outcome.results) == 1

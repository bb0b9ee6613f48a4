"""A job that loses ranks ends with the weights of one process, and with no checkpoint file."""

import pytest
import torch
import torch.distributed as dist

from instep._survive.loops import Loops
from instep._sync.rounds.round import Round
from support.surviving import Training, assert_ends_like_one_process, die, die_in, survive

pytestmark = pytest.mark.devices("cpu", "sim")


def check(train, folder, faults, **options):
    outcome = survive(train, folder, **options)
    assert_ends_like_one_process(outcome, train, folder)
    assert outcome.faults == set(faults), outcome.log
    return outcome


def test_kills_in_a_part_a_commit_and_a_meeting(transport, tmp_path):
    def train():
        run = Training(steps=13)
        die_in(Round, "_average_all", "average", lambda *_: run.is_at(1, rank=0))
        die_in(Round, "_commit", "commit", lambda *_: run.is_at(4, rank=2))
        die_in(Loops, "_close", "closing", lambda *_: run.is_at(7, rank=1))
        run.optimizer.register_step_post_hook(lambda *_: run.is_at(10, rank=0) and die("step"))
        result = run.run()
        total = torch.ones(1, device="cpu")
        if dist.is_initialized():
            dist.all_reduce(total)
            assert (run.job.rank, run.job.size, total.item()) == (dist.get_rank(), dist.get_world_size(), run.job.size)
        return result

    outcome = check(train, tmp_path, ["average", "commit", "closing", "step"])
    assert len(outcome.results) == 3 and not (tmp_path / "run.pt").exists()
    assert outcome.log.count("instep: lost rank") == 4 and "lost rank 0 of 3, and went on with 2 after" in outcome.log

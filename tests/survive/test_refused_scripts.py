"""A script that a loss or a join would make wrong is refused at its start, and no rank is restarted."""

import os
import random

import pytest
import torch.distributed as dist

import instep
from support.surviving import (
    Training,
    survive,
)

pytestmark = pytest.mark.devices("cpu")


def keeping_a_value_for_the_next_pass(run):
    def descend(batch, kept={}):  # noqa: B006
        batch.map(lambda x, _: kept.update({batch.part: 2 * x}))
        batch.backward(lambda _, y: run.loss(kept[batch.part], y))

    run.descend = descend


def call_in_each_part(run, body):
    """Make the job call `body` inside each part."""

    def descend(batch):
        batch.backward(lambda x, _: (body(), run.model(x).sum())[1])
        run.optimizer.step()

    run.descend = descend


REFUSED = {
    "is a plain value": lambda run: run.state.update(step=0),
    "reads a plain value": lambda run: run.load().get("step", 0),
    "a process group of its own": lambda run: dist.new_group([0, 1]),
    "came to its end while this rank": lambda run: setattr(run, "steps", 2 + run.job.rank),
    "optimizer is sharded": lambda run: instep.shard(run.optimizer),
    "comes before instep.load": lambda run: run.state.pop("batches"),
    "did not get its AdamW": lambda run: run.state.pop("optimizer"),
    "did not get the Sequential": lambda run: run.state.pop("model"),
    "its own state of the global RNGs": lambda run: run.job.seed_each_rank(),
    "gather_objects at test_refused_scripts.py": lambda run: instep.gather_objects([run.job.rank]),
    "job.any at test_refused_scripts.py": lambda run: run.job.any(run.job.rank == 0),
    "a collective call at test_refused_scripts.py": lambda run: dist.broadcast_object_list([f"folder-{os.getpid()}"]),
    "its own state of noise": lambda run: run.state.update(noise=random.Random(run.job.rank)),
    "ran inside one of a batch's parts": lambda run: call_in_each_part(run, run.optimizer.step),
    "runs inside one of a batch's parts": lambda run: call_in_each_part(
        run, lambda: instep.average_metrics({"loss": 1})
    ),
    "another part wrote": keeping_a_value_for_the_next_pass,
    "wrote to .grad": lambda run: call_in_each_part(run, run.optimizer.zero_grad),
}


@pytest.mark.parametrize("text", REFUSED)
def test_what_a_loss_would_make_wrong_is_refused_at_the_start(text, tmp_path):
    def train():
        run = Training(steps=3, ranks=2, parts=4)
        REFUSED[text](run)
        return run.run()

    outcome = survive(train, tmp_path, ranks=2)
    assert "starts again" not in outcome.log, outcome.log
    assert not outcome.is_finished and text in outcome.log, outcome.log
    assert "cannot run under --survive" in outcome.log or "inside" in text or "wrote" in text

"""`parts="auto"`, `recompute` and FSDP2, in a job that loses ranks."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import instep
from support.surviving import Training, assert_survives, is_rank, survive

pytestmark = pytest.mark.devices("cpu", "sim")


class Hungry(Training):
    """From step 2 on a part may have 3 samples, and from step 5 on 2. Ranks die before and during the retries."""

    def __init__(self):
        super().__init__(steps=8, parts="auto" if is_rank() else 3, drop_last=True)

    def descend(self, batch):
        if not is_rank():
            self.batches.parts = 3 if self.step < 2 else 6 if self.step < 5 else 12
        super().descend(batch)

    def loss(self, x, y):
        if len(x) > (5 if self.step < 2 else 3 if self.step < 5 else 2):
            raise torch.OutOfMemoryError
        self.die_at(2, 1, "in the retry")
        return super().loss(x, y)


def test_automatic_parts_outlive_a_rank_and_reach_its_replacement(tmp_path):
    assert_survives(lambda: Hungry().run(), tmp_path, ["in the retry"], ends_with=3)


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_fsdp2_is_refused(tmp_path):
    def train():
        instep.init(seed=0)
        model = fully_shard(torch.nn.Linear(1, 1), mesh=init_device_mesh("cpu", (2,)))
        batches = instep.Batches(torch.ones(4, 1), 2, parts=2)
        instep.load("run.pt", missing_ok=True, model=model, batches=batches)
        for batch in batches:
            batch.backward(lambda x: model(x).mean())

    outcome = survive(train, tmp_path, ranks=2, max_restarts=0)
    assert not outcome.results and "under FSDP2, a batch cannot run with --survive" in outcome.log, outcome.log

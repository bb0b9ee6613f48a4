"""Seeded random jobs on `Batches`, with buffers, unused parameters, ended shards and resumes, against plain PyTorch."""

import gc
import itertools
import random

import pytest
import torch
from torch import nn

import instep
from support.ranks import assert_matches_one_process, data, error, sgd


class Model(nn.Module):
    """Each part's first row chooses a head."""

    def __init__(self, momentum):
        super().__init__()
        layers = [(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2, momentum=momentum), nn.Tanh()) for _ in range(3)]
        self.heads = nn.ModuleList(itertools.starmap(nn.Sequential, layers))
        self.register_buffer("seen", torch.tensor(0))
        self.register_buffer("highest", torch.full((3,), -torch.inf))

    def forward(self, x):
        if self.training:
            self.seen += len(x)
            self.highest = self.highest.maximum(x.amax(0))
        return self.heads[int(100 * x[0, 0].abs()) % 3](x[:, None])


class Job:
    def __init__(self, job, seed):
        self.job, self.random = job, random.Random(seed)
        self.parts = self.random.randint(1, 6)
        self.size = self.random.randint(self.parts, 12)
        self.rows = data(seed, 0, self.random.randint(1, 30), 3).cpu()
        cuts = sorted(self.random.randint(0, len(self.rows)) for _ in range(self.parts - 1))
        self.shards = self.rows.tensor_split(cuts) if self.random.random() < 0.5 else None
        self.momentum = self.random.choice([0.1, 0.6, None])
        self.start()

    def start(self):
        self.model = self.job.replicate(Model(self.momentum), buffers={"seen": "sum", "highest": "max"})
        self.optimizer = sgd(self.model)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.7)
        if not self.job.is_reference:
            source = self.rows if self.shards is None else lambda index, _: iter(self.shards[index])
            self.batches = instep.Batches(source, self.size, parts=self.parts, device=torch.get_default_device())

    def plain_batches(self):
        if self.shards is None:
            batches = [whole.tensor_split(self.parts) for whole in self.rows.split(self.size)]
        else:
            sizes = map(len, torch.empty(self.size).tensor_split(self.parts))
            batches = itertools.zip_longest(*map(torch.split, self.shards, sizes), fillvalue=())
        return [[part.to(torch.get_default_device()) for part in parts if len(part)] for parts in batches]

    def loss_of(self, x):
        return None if x[0, 1] > 1 else error(self.model(x))

    def differentiate(self, batch, way):
        if way == "map":
            error(self.mapped(batch).cumsum(0)).backward()
        elif not self.job.is_reference:
            batch.backward(self.loss_of)
        else:
            for x in batch:
                if (loss := self.loss_of(x)) is not None:
                    (len(x) / sum(map(len, batch)) * loss).backward()

    def mapped(self, batch):
        return torch.cat(list(map(self.model, batch))) if self.job.is_reference else batch.map(self.model)

    def step(self, batch):
        self.optimizer.zero_grad()
        for _ in range(self.random.randint(1, 2)):
            self.differentiate(batch, self.random.choice(["backward", "backward", "map"]))
        self.optimizer.step()
        self.model.eval()
        with torch.no_grad():
            outputs = self.mapped(batch)
        self.model.train()
        return outputs

    def things(self):
        return {name: getattr(self, name) for name in ("model", "optimizer", "schedule", "batches")}

    def run(self, path):
        gc.collect()  # the earlier jobs' models would go along with every batch
        outputs, epochs = [], 0
        while epochs < 2:
            for batch in self.plain_batches() if self.job.is_reference else self.batches:
                outputs.append(self.step(batch))
                if self.random.random() < 0.3 and not self.job.is_reference:
                    instep.save(path, **self.things())
                    self.start()
                    instep.load(path, **self.things())
                    break
            else:
                self.schedule.step()
                epochs += 1
        return outputs, self.model.state_dict()


@pytest.mark.slow_on_sim
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("start", [0, *(pytest.param(start, marks=pytest.mark.slow) for start in (6, 12, 18))])
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.quick(1)
def test_random_jobs_match_plain_pytorch(transport, size, start, tmp_path):
    first = 100 * size + 50 * (transport == "shm") + start
    assert_matches_one_process(lambda job: [Job(job, first + seed).run(tmp_path / "run.pt") for seed in range(6)], size)

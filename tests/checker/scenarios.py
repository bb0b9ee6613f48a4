"""The registry of stock DDP scripts for the checker, and the model, data and loops that they share.

A script marked `@fault` takes `faulty`, and without it does what the finding's fix says. One marked `@noted` gets a
note, and one marked `@correct` is clean. A comment `# <- code` marks the line to which a finding or note must point.
"""

import collections

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from instep._checker.analysis.causes import CAUSES
from support.ranks import data, error, sgd

FAULTS, CORRECT, NOTED = {}, {}, {}

Fault = collections.namedtuple("Fault", "case cause parameters options")


def fault(cause, *parameters, **options):
    return lambda case: FAULTS.setdefault(case.__name__, Fault(case, cause, list(parameters), options))


def noted(cause):
    return lambda case: NOTED.setdefault(case.__name__, (case, cause))


def correct(case):
    CORRECT[case.__name__] = case


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.extras = nn.Linear(3, 3), nn.Linear(3, 3), nn.ModuleList()

    def features(self, x):
        return self.body(x).tanh()

    def project(self, x):
        return x @ self.head.weight

    def forward(self, x, whole=True):
        x = self.features(x)
        for extra in self.extras:
            x = extra(x)
        return self.head(x) if whole else x


BODY, HEAD = ["body.weight", "body.bias"], ["head.weight", "head.bias"]


def batches(optimizer, count=3):
    for step in range(count):
        optimizer.zero_grad()
        yield data(dist.get_rank(), step)


def train(model, optimizer=None, count=3):
    optimizer = optimizer or sgd(model)
    for x in batches(optimizer, count):
        error(model(x)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()


def average(parameters):
    """Average the gradients exactly as the checker's fixes advise."""
    advice = CAUSES["in no module"].fix.split("`")[1]
    for p in parameters:
        exec(advice, {"dist": dist, "p": p})


def wrapped(**options):
    ddp = DDP(Net(), **options)
    return ddp, sgd(ddp)


def loader(sharded=True, **options):
    samples = data(0, 0, 16, 3)
    return DataLoader(samples, 4, sampler=DistributedSampler(samples) if sharded else None, **options)


def samples(count=256):
    return TensorDataset(torch.randn(count, 3, generator=torch.Generator().manual_seed(1)))


def sharded_loader(dataset=None):
    dataset = dataset or samples()
    return DataLoader(dataset, 2, sampler=DistributedSampler(dataset, shuffle=False))


def step(ddp, optimizer, x):
    optimizer.zero_grad()
    loss = error(ddp(x))
    loss.backward()
    optimizer.step()
    return loss.detach()


def one_epoch(ddp, optimizer, loader):
    for (x,) in loader:
        loss = step(ddp, optimizer, x)
    return loss


def mean_of_ranks(value):
    dist.all_reduce(value)
    return value / dist.get_world_size()


def epochs_on(loader, model=None, count=3):
    optimizer = sgd(ddp := DDP(model or Net()))
    for _ in range(count):
        one_epoch(ddp, optimizer, loader)


def split():
    everything = samples(48)
    return sharded_loader(Subset(everything, range(32))), sharded_loader(Subset(everything, range(32, 48)))

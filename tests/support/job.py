"""A whole job with every source of randomness, for tests that compare its runs with each other."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import instep
from support.ranks import data


class Augmented(torch.utils.data.Dataset):
    def __init__(self, size=43):
        self.x = data(0, 0, size, 3).cpu()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(3, device="cpu") + np.random.rand() + random.random()
        return self.x[index] + noise / 10, index % 3


def dropping_net():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3))


def descend(model, optimizer, batch):
    device = next(model.parameters()).device
    optimizer.zero_grad()
    batch.backward(lambda x, y: F.cross_entropy(model(x.to(device)), y.to(device)))
    optimizer.step()


def train(path=None, epochs=3, after_step=lambda epoch, index: False, **options):
    """Train until `after_step` returns true, or to the end. With a path, resume from it and save at every step."""
    instep.init(seed=0)
    model = instep.replicate(dropping_net())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    batches = instep.Batches(Augmented(), **{"batch_size": 20, "parts": 8, "shuffle": True} | options)
    things = {"model": model, "optimizer": optimizer, "schedule": schedule, "batches": batches}
    if path:
        instep.load(path, missing_ok=True, **things)
    while batches.epoch < epochs:
        for batch in batches:
            model[2].p = (random.random() + np.random.rand() + torch.rand(()).item()) / 6  # drawn outside the parts
            descend(model, optimizer, batch)
            if path:
                instep.save(path, **things)
            if after_step(batches.epoch, batch.index):
                return model
        schedule.step()
    return model

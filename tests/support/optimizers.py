"""Optimizers for the tests of `instep.shard`."""

import torch
from torch import optim

import instep


class Lion(optim.Optimizer):
    """A third-party optimizer, and a base for others."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})

    def each(self):
        return ((group, p) for group in self.param_groups for p in group["params"] if p.grad is not None)

    @torch.no_grad()
    def step(self):
        for group, p in self.each():
            mean = self.state[p].setdefault("mean", torch.zeros_like(p))
            p.data.add_(mean.lerp(p.grad, 0.1).tanh(), alpha=-group["lr"])
            mean.lerp_(p.grad, 0.01)


def adamw(parameters):
    return optim.AdamW(parameters, 0.05)


def sharded(job, optimizer):
    """Shard the optimizer, except in the one-process reference."""
    return optimizer if job.is_reference else instep.shard(optimizer)

"""Seeded random training programs, on 2 to 4 ranks, against one process."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from support import platforms
from support.ranks import assert_matches_one_process, data, error, grads, words


class Program:
    """Every choice comes from `self.random`, which all processes advance alike."""

    def __init__(self, job, seed):
        self.job, self.random, self.clock = job, random.Random(seed), 0
        self.models = [self.new_model() for _ in range(self.random.randint(1, 3))]
        self.paths = self.new_paths()
        self.norm = job.replicate((nn.BatchNorm1d if job.is_reference else instep.SyncBatchNorm)(3))
        self.normalises = self.random.random() < 0.5

    def new_model(self):
        model = nn.ModuleList(nn.Linear(3, 3) for _ in range(self.random.randint(1, 3)))
        model.append(nn.Embedding(9, 3, sparse=self.random.random() < 0.5 and platforms.current.name != "sim"))
        return self.job.replicate(model, bucket_cap_mb=self.random.choice([None, 1e-5, 1e-4]))

    def new_paths(self):
        def path():
            modes = [None, None, None, True, False]
            return [(self.random.random(), self.random.choice(modes)) for _ in range(self.random.randint(1, 5))]

        return [path()] * self.job.size if self.random.random() < 0.5 else [path() for _ in range(self.job.size)]

    def layers(self):
        return [layer for model in self.models for layer in model]

    def parameters(self):
        return list(nn.ModuleList([*self.models, self.norm]).parameters())

    def change(self):
        model, layer = self.random.choice(self.models), self.random.choice(self.layers())
        match self.random.choice(["add", "delete", "replace", "freeze", "tie", "model", "paths", "paths"]):
            case "add":
                model.insert(self.random.randrange(len(model)), nn.Linear(3, 3))
            case "delete" if len(model) > 1:
                del model[self.random.randrange(len(model))]
            case "replace":
                layer.weight = nn.Parameter(torch.randn_like(layer.weight))
            case "freeze":
                layer.weight.requires_grad_(not layer.weight.requires_grad)
            case "tie":
                model.append(layer)
            case "model":
                self.models[self.models.index(model)] = self.new_model()
            case _:
                self.paths = self.new_paths()

    def walk(self, x, rank, path, synchronises):
        """Also says whether the path had anything to train."""
        trains = False
        for share, reentrant in path:
            layer = self.layers()[int(share * len(self.layers()))]
            trains |= any(parameter.requires_grad for parameter in layer.parameters())
            if isinstance(layer, nn.Embedding):
                x = x + layer(words(rank, self.clock)).mean(0)
            else:
                x = (layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)).tanh()
            if synchronises:
                x.register_hook(platforms.synchronise)
        return x, trains

    def backward(self):
        self.clock += 1
        normalises = self.normalises and self.random.random() < 0.8  # which needs every rank
        working = [rank for rank in range(self.job.size) if self.random.random() > 0.1 or normalises]
        synchronising = [rank for rank in range(self.job.size) if self.random.random() < 0.15]
        ranks = [rank for rank in self.job.ranks if rank in working]
        values, trains = {rank: data(rank, self.clock).requires_grad_() for rank in ranks}, set()
        for part in (slice(1), slice(1, None)):
            for rank in ranks:
                values[rank], trained = self.walk(values[rank], rank, self.paths[rank][part], rank in synchronising)
                trains |= {rank} if trained or normalises else set()
            if normalises and part.start is None:
                values = dict(zip(ranks, self.norm(torch.cat(list(values.values()))).chunk(len(ranks)), strict=True))
        if losses := [error(values[rank]) for rank in ranks if rank in trains]:
            (sum(losses) / len(self.job.ranks)).backward()
        elif not self.job.is_reference:
            instep.skip()

    def step(self):
        while self.random.random() < 0.25:
            self.change()
        optimizer = torch.optim.SGD(self.parameters(), 0.2)
        optimizer.zero_grad(set_to_none=self.random.random() < 0.7)
        if self.random.random() < 0.2:
            with self.job.no_sync():
                self.backward()
            # What no_sync left in a model is averaged by the next backward that reaches the model.
            trained = ([p for p in model.parameters() if p.requires_grad] for model in (*self.models, self.norm))
            if firsts := [parameters[0] for parameters in trained if parameters]:
                self.job.mean(lambda r: sum(first.sum() * r for first in firsts) / 10).backward()
        for _ in range(self.random.randint(1, 2)):
            self.backward()
        seen = {name: g.to_dense().clone() for name, g in grads(nn.ModuleList(self.models)).items() if g is not None}
        dense = [p for p in self.parameters() if p.grad is not None and not p.grad.is_sparse]
        if self.random.random() < 0.3:
            nn.utils.clip_grad_norm_(dense, 0.1)
        if self.random.random() < 0.2:
            for parameter in dense[:2]:
                parameter.grad += self.job.mean(lambda r: data(r, self.clock, *parameter.shape)) / 10
        optimizer.step()
        return seen


def outcome(job, seeds):
    results = {}
    for seed in seeds:
        program = Program(job, seed)
        results[seed] = [[program.step() for _ in range(14)], [p.detach() for p in program.parameters()]]
        for model in () if job.is_reference else program.models:
            instep.verify(model)
    return results


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 24), marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_random_programs_match_one_process(transport, size, seeds):
    first = 100 * size + 50 * (transport == "shm")
    assert_matches_one_process(lambda job: outcome(job, [first + seed for seed in seeds]), size)

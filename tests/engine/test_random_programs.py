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
        self.spare = torch.zeros(1, requires_grad=True)  # torch cannot clip no gradients at all by value
        self.spare.grad = torch.zeros(1)
        self.logger = self.random.randrange(2 * job.size)  # if there is such a rank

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
        """Run the layers of a path. Also return whether the path had anything to train."""
        trains = False
        for fraction, reentrant in path:
            layer = self.layers()[int(fraction * len(self.layers()))]
            trains |= any(parameter.requires_grad for parameter in layer.parameters())
            if isinstance(layer, nn.Embedding):
                x = x + layer(words(rank, self.clock)).mean(0)
            else:
                x = (layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)).tanh()
            if synchronises:
                x.register_hook(self.peek if self.clock % 2 else platforms.synchronise)
        return x, trains

    def peek(self, _):
        """Read gradients whose all-reduce may be in flight."""
        for parameter in self.dense():
            parameter.grad.sum().item()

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

    def some(self, items):
        return [item for item in items if self.random.random() < 0.5]

    def dense(self):
        return [p for p in self.parameters() if p.grad is not None and not p.grad.is_sparse]

    def accumulate(self):
        """Under no_sync, each rank reaches models of its own. Return whether the gradients end up averaged."""
        if is_local := self.random.random() < 0.4:
            with self.job.no_sync():
                self.backward()
        for _ in range(self.random.randint(not is_local, 2)):
            self.backward()
        return not is_local

    def clip(self):
        """Clip in groups, which every rank chooses alike: by its model, and not by its gradients."""
        linears = nn.ModuleList(layer for layer in self.layers() if isinstance(layer, nn.Linear))
        for _ in range(self.random.choice([0, 0, 1, 2])):
            part = self.some(linears.parameters()) or [self.norm.weight]
            match self.random.choice(["norm", "two calls", "value"]):
                case "norm":
                    nn.utils.clip_grad_norm_(part, 0.1)
                case "two calls":
                    norm = nn.utils.get_total_norm([p.grad for p in part if p.grad is not None])
                    nn.utils.clip_grads_with_norm_(part, 0.1, norm)
                case "value":
                    nn.utils.clip_grad_value_([*part, self.spare], 0.05)

    def flatten(self):
        """As gradient surgery does: all gradients become views of one vector, with a term of each rank's own."""
        parameters = [p for layer in self.layers() if isinstance(layer, nn.Linear) for p in layer.parameters()]
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in dict.fromkeys(parameters)]
        flat = torch.cat([part.flatten() for part in parts] + [torch.zeros(1)])
        flat += self.job.mean(lambda r: data(r, self.clock, len(flat))) / 10
        for parameter, part in zip(dict.fromkeys(parameters), flat.split([*map(torch.numel, parts), 1]), strict=False):
            parameter.grad = part.view_as(parameter)

    def edit_on_one_rank(self):
        editor, parameter = self.random.randrange(self.job.size), self.random.choice([*self.norm.parameters()])
        if editor in self.job.ranks:
            term = data(editor, self.clock, 3) / len(self.job.ranks)
            parameter.grad = term if parameter.grad is None else parameter.grad.add_(term)

    def log(self):
        if self.job.rank == self.logger:
            nn.utils.get_total_norm([parameter.grad for parameter in self.dense()])

    def step(self):
        while self.random.random() < 0.25:
            self.change()
        first = set(self.some(self.parameters()))
        groups = [[p for p in self.parameters() if (p in first) == is_first] for is_first in (True, False)]
        optimizers = [torch.optim.SGD(group, 0.2) for group in groups if group]
        set_to_none = self.random.random() < 0.7
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none)
        named = grads(nn.ModuleList(self.models)) if self.accumulate() else {}
        seen = {name: gradient.to_dense().clone() for name, gradient in named.items() if gradient is not None}
        for action, chance in ((self.log, 0.5), (self.flatten, 0.2), (self.clip, 1), (self.edit_on_one_rank, 0.2)):
            if self.random.random() < chance:
                action()
        for optimizer in optimizers:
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
@pytest.mark.quick(2)
def test_random_programs_match_one_process(transport, size, seeds):
    first = 100 * size + 50 * (transport == "shm")
    assert_matches_one_process(lambda job: outcome(job, [first + seed for seed in seeds]), size)

"""Each row of the manual's table of what is safe, on stock DDP and on instep.

A case gets the inner model, a function that wraps it, and the job. It returns what it has trained.
"""

import contextlib
import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from support.ranks import Raised, data, error, launch, net, sgd
from support.scripts import ROOT

TABLE = (ROOT / "docs/how-to/checker.md").read_text().partition("## What is safe")[2]
ROWS = {row: cells for row, *cells in re.findall(r"^\| (.+) \| (Safe|Error|Silently wrong) \| (.+) \|$", TABLE, re.M)}
CASES = {}


def row(title):
    return lambda case: CASES.setdefault(title, case)


def no_sync(call, job):
    return call.no_sync() if hasattr(call, "no_sync") else job.no_sync()


def loss(call, job, step):
    return job.mean(lambda rank: error(call(data(rank, step))))


def steps(optimizer, count=4):
    for step in range(count):
        optimizer.zero_grad()
        yield step
        optimizer.step()


@row("Call the wrapper, and clip gradients after backward")
def _(model, wrap, job):
    call = wrap(model)
    for step in steps(sgd(model)):
        loss(call, job, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@row("Build the optimizer on the inner module, before wrapping")
def _(model, wrap, job):
    optimizer = sgd(model)
    job.train(wrap(model), optimizer=optimizer)


@row("Evaluate the inner module on one rank")
def _(model, wrap, job):
    call = wrap(model)
    for step in steps(sgd(model)):
        loss(call, job, step).backward()
        if job.rank == 0:
            model(data(0, 9))


@row("Keep a deep copy as a moving average")
def _(model, wrap, job):
    call, average = wrap(model), copy.deepcopy(model)
    for step in steps(sgd(model)):
        loss(call, job, step).backward()
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)
    return average


def accumulate(model, wrap, job, local_batches):
    call = wrap(model)
    for step in steps(sgd(model)):
        for micro in range(2):
            with no_sync(call, job) if micro < local_batches else contextlib.nullcontext():
                loss(call, job, 2 * step + micro).backward()


row("Accumulate, with the last batch outside `no_sync`")(lambda *arguments: accumulate(*arguments, 1))
row("Accumulate, with the last batch inside `no_sync`")(lambda *arguments: accumulate(*arguments, 2))


@row("Call the model's own methods or submodules")
def _(model, wrap, job):
    job.train(wrap(model), lambda rank, step: error(model[2](model[0](data(rank, step)))))


@row("Call backward twice for one forward")
def _(model, wrap, job):
    call = wrap(model)
    for step in steps(sgd(model)):
        total = loss(call, job, step)
        total.backward(retain_graph=True)
        total.backward()


@row("Assign gradients by hand")
def _(model, wrap, job):
    call, parameters = wrap(model), list(model.parameters())
    for step in steps(sgd(model)):
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss(call, job, step), parameters), strict=True):
            parameter.grad = gradient


@row("Add a parameter")
def _(model, wrap, job):
    call = wrap(model)
    model.append(nn.Linear(3, 3))
    job.train(call)


@row("Unfreeze a parameter")
def _(model, wrap, job):
    model[0].requires_grad_(False)
    job.train(wrap(model).requires_grad_())


@row("Cast the model")
def _(model, wrap, job):
    job.train(wrap(model.float()).double())


@row("Call two models in a different order on each rank")
def _(model, wrap, job):
    both = nn.ModuleList([model, net()])
    calls = list(map(wrap, both))
    job.train(both, lambda rank, step: sum(error(call(data(rank, step))) for call in calls[:: -1 if rank else 1]))


@row("Leave a parameter unused")
def _(model, wrap, job):
    model.spare = nn.Parameter(torch.ones(3))
    job.train(wrap(model))


@row("Share a block between reentrant checkpoints")
def _(model, wrap, job):
    class Twice(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], checkpoint(self[0], x.requires_grad_(), use_reentrant=True), use_reentrant=True)

    job.train(wrap(Twice(model)))


def explain_on_rank_0(model, wrap, job, context):
    call = job.train(wrap(model))
    if job.rank == 0:
        with context(call):
            error(model(data(0, 9))).backward()
    job.train(call)


@row("Run backward through the inner module on one rank, inside `no_sync`")
def _(model, wrap, job):
    explain_on_rank_0(model, wrap, job, lambda call: no_sync(call, job))


@row("Run backward through the inner module on one rank, outside `no_sync`")
def _(model, wrap, job):
    explain_on_rank_0(model, wrap, job, contextlib.nullcontext)


@row("Change weights on one rank")
def _(model, wrap, job):
    call = wrap(model)
    model[0].bias.data += job.rank or 0
    job.train(call, optimizer=torch.optim.SGD(model.parameters(), 0.1), steps=100)


def verdict(case, wrapper):
    def scenario(job):
        model = net()
        return case(model, (lambda plain: plain) if job.is_reference else wrapper, job) or model

    *results, expected = launch(scenario, reference=True)
    assert isinstance(expected, dict), expected
    if all(isinstance(result, Raised) and issubclass(result.kind, RuntimeError) for result in results):
        return "Error"
    agree = all(torch.allclose(result[name], expected[name], atol=1e-9) for result in results for name in expected)
    return "Safe" if agree else "Silently wrong"


def test_every_row_has_a_case():
    assert list(ROWS) == list(CASES)


@pytest.mark.parametrize("title", CASES)
def test_row(title):
    wrappers = (nn.parallel.DistributedDataParallel, instep.replicate)
    assert [verdict(CASES[title], wrapper) for wrapper in wrappers] == ROWS[title]

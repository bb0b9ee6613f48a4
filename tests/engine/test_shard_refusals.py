"""A sharded optimizer refuses classes that cannot be sharded, settings that differ, and a step on one rank alone."""

import contextlib
import copy

import pytest
import torch
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer

import instep
from support.optimizers import Lion, adamw
from support.ranks import (
    assert_raised,
    assert_same_bits,
    launch,
    net,
    run,
)

DIFFERENCES = {
    "sharding": lambda model, odd: adamw(model.parameters()) if odd else instep.shard(adamw(model.parameters())),
    "parameters": lambda model, odd: instep.shard(adamw(model[2 * odd].parameters())),
    "rate": lambda model, odd: instep.shard(optim.AdamW(model.parameters(), 0.1 + odd)),
    "betas": lambda model, odd: instep.shard(optim.AdamW(model.parameters(), betas=(0.9, 0.9 - odd / 2))),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_optimizers_that_differ_are_refused_before_any_weight_changes(difference):
    def scenario(job):
        model = job.replicate(net())
        before = copy.deepcopy(model.state_dict())
        try:
            job.train(model, optimizer=DIFFERENCES[difference](model, job.rank))
        finally:
            assert_same_bits(model.state_dict(), before)

    assert_raised(launch(scenario), instep.MismatchError, "differ in a sharded optimizer", "step of a sharded AdamW")


@pytest.mark.parametrize("on_drift", ["raise", "heal"])
def test_the_owners_do_not_hide_weights_that_one_rank_has_loaded(on_drift):
    def scenario(job):
        model, loaded = job.replicate(net(), on_drift=on_drift), net().state_dict()
        job.train(model, steps=5, optimizer=(optimizer := instep.shard(adamw(model.parameters()))))
        owned = len(optimizer.state)
        if job.rank == 0:
            model.load_state_dict(loaded)
        with pytest.warns(match="All ranks now have rank 0's") if on_drift == "heal" else contextlib.nullcontext():
            job.train(model, steps=1, optimizer=optimizer)
        return [int(state["step"]) for state in optimizer.state.values()] == [6] * owned

    if on_drift == "raise":
        assert_raised(launch(scenario), instep.DriftError, "Something outside optimizer.step wrote")
    else:
        assert run(scenario) == [True, True]


@pytest.mark.parametrize("how", ["no_sync", "release"])
def test_it_cannot_step_alone(how):
    def scenario(job):
        model = job.replicate(net())
        job.train(model, optimizer=(optimizer := instep.shard(adamw(model.parameters()))))
        how == "release" and instep.release(model)
        with instep.no_sync():
            job.train(model, optimizer=optimizer)

    assert_raised(launch(scenario), instep.InstepError, "would step on its own")


def test_it_cannot_step_for_a_rank_that_has_run_out():
    def scenario(job):
        model = instep.DistributedDataParallel(net())
        with model.join():
            job.train(model, steps=2 + job.rank, optimizer=instep.shard(adamw(model.parameters())))

    assert_raised(launch(scenario), instep.MismatchError, "needs every rank at every step")


def test_an_owner_that_fails_is_named_and_has_its_parameters_back(transport):
    class Fragile(Lion):
        def step(self):
            if self.fails:
                raise MemoryError("no room for the state")
            super().step()

        fails = False

    def scenario(job):
        model = job.replicate(net())
        optimizer = instep.shard(Fragile(model.parameters()))
        optimizer.fails = job.rank == 1
        try:
            job.train(model, optimizer=optimizer)
        finally:
            assert len(optimizer.param_groups[0]["params"]) == 4

    waiting, failed = launch(scenario)
    assert_raised([failed], MemoryError)
    assert_raised([waiting], instep.PeerError, "rank 1 was interrupted by MemoryError")


class Clipped(Lion):
    def step(self):
        nn.utils.clip_grad_norm_([p for _, p in self.each()], 5.0)
        super().step()


class ByDepth(Lion):
    @torch.no_grad()
    def step(self):
        for depth, (group, p) in enumerate(self.each()):
            p -= group["lr"] * 0.9**depth * p.grad


class Noisy(Lion):
    @torch.no_grad()
    def step(self):
        for group, p in self.each():
            p -= group["lr"] * (p.grad + torch.randn_like(p))


class Extragradient(Lion):
    def step(self, closure=None):
        super().step()
        closure()
        super().step()


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (optim.LBFGS, "LBFGS cannot be sharded: it couples"),
        (Clipped, "Clipped cannot be sharded: it couples"),
        (lambda parameters: Clipped(parameters, lr=0), "Clipped cannot be sharded: it couples"),
        (ByDepth, "ByDepth cannot be sharded: it couples"),
        (Noisy, "random numbers"),
        (Extragradient, "Extragradient cannot be sharded: it couples"),
        (lambda parameters: ZeroRedundancyOptimizer(list(parameters), optim.Adam), "the Adam inside it"),
        (lambda _: adamw(net().parameters()), "Call instep.replicate on its model first"),
        (list, "takes a torch.optim.Optimizer, but got a list"),
    ],
)
@pytest.mark.devices("cpu")
def test_what_cannot_be_sharded_is_refused_by_name(make, phrase):
    assert_raised(launch(lambda job: instep.shard(make(job.replicate(net()).parameters()))), instep.InstepError, phrase)


@pytest.mark.devices("cpu")
def test_the_trial_leaves_no_trace_and_says_when_it_could_not_run():
    class Picky(Lion):
        def step(self):
            assert all(p.numel() % 50 == 0 for _, p in self.each()), "blocks of 50"

    def scenario(job):
        model = job.replicate(net())
        optimizer, before = Lion(model.parameters()), (copy.deepcopy(model.state_dict()), torch.get_rng_state())
        optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer.register_step_pre_hook(lambda *_: 1 / 0)
        instep.shard(optimizer)
        assert_same_bits((model.state_dict(), torch.get_rng_state()), before)
        with pytest.warns(instep.InstepWarning, match="could not try this Picky.*blocks of 50"):
            instep.shard(Picky(model.parameters()))
        return len(optimizer.state)

    assert run(scenario) == [0, 0]

"""A model under FSDP2 is saved to the file of a plain one, and loaded from it."""

import collections
import copy
import functools
import os
import types
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

import instep
from support import platforms
from support.ranks import assert_same_bits, data, error, grads, run

GRADIENTS = "__instep_gradients__"
pytestmark = pytest.mark.timeout(120)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(path):
    return torch.load(path, map_location="cpu", weights_only=True)


def mesh_of(*shape):
    return init_device_mesh(data(0, 0).device.type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def full(tree):
    return copy.deepcopy(tree_map_only(DTensor, lambda each: each.detach().full_tensor(), tree))


class Net(nn.Module):
    """It has tied and frozen weights and a buffer. Its shards are uneven, and some are empty."""

    def __init__(self, width=5):
        super().__init__()
        self.first, self.frozen = nn.Linear(3, width), nn.Linear(width, width).requires_grad_(False)
        self.tied, self.again, self.last = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 1)
        self.again.weight = self.tied.weight
        self.register_buffer("scale", torch.rand(3))

    def forward(self, x):
        return self.last(self.again(self.tied(self.frozen(self.first(x * self.scale).tanh())).tanh()))


class WithHistory(torch.optim.AdamW):
    """Has state that is neither a scalar nor shaped like its parameter."""

    @torch.no_grad()
    def step(self):
        super().step()
        for parameter, state in self.state.items():
            state["history"] = state.get("history", parameter.new_ones(2, 2)) * 0.9 + parameter.new_ones(2, 2)


def built(job, how="sharded", seed=0, optimizer=torch.optim.AdamW, width=5):
    torch.manual_seed(seed)
    model = Net(width)
    if how == "replicated" and not job.is_reference:
        instep.replicate(model)
    elif not job.is_reference:
        options = {"mesh": mesh_of(2, job.size // 2) if how == "hybrid" else mesh_of(job.size)}
        if how == "mixed precision":
            options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        if how == "by columns":
            options["shard_placement_fn"] = lambda each: Shard(1) if each.shape[1:] == (width,) else None
        for module in [model.first, model.last] + [model] * (how != "children"):
            fully_shard(module, **options)
        model = torch.compile(model, backend="eager") if how == "compiled" else model
    return {"model": model, "optimizer": optimizer(model.parameters(), 0.01, foreach=False)}


def backward(model, step):
    error(model(data(0, step))).backward()  # the same on all ranks, so the run does not depend on their number


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()


def state_of(model, optimizer):
    return full(
        {"model": getattr(model, "_orig_mod", model).state_dict(), "optimizer": optimizer.state_dict()["state"]}
    )


@pytest.mark.parametrize(
    ("how", "size", "transport"),
    [
        ("sharded", 3, "shm"),
        ("children", 2, "group"),
        pytest.param("sharded", 1, "group", marks=slow),
        pytest.param("hybrid", 4, "group", marks=slow),
        pytest.param("by columns", 2, "shm", marks=slow),
        pytest.param("compiled", 2, "shm", marks=slow),
        pytest.param("other shapes", 2, "group", marks=slow),
    ],
    indirect=["transport"],
)
def test_a_run_moves_between_sharded_and_replicated(how, size, transport):
    options = {"optimizer": WithHistory} if how == "other shapes" else {"width": 6} if how == "by columns" else {}

    def scenario(job):
        things = built(job, **options) if job.is_reference else None
        for leg, way in enumerate([how, "replicated", how]):
            if not job.is_reference:
                instep.load("run.pt", missing_ok=True, **(things := built(job, way, seed=leg, **options)))
            train(**things, steps=[2 * leg, 2 * leg + 1])
            if not job.is_reference:
                things["model"](data(0, 0))  # which leaves the root unsharded
                instep.save("run.pt", wait=leg != 0, **things)
        return state_of(**things) | {"groups": things["optimizer"].state_dict()["param_groups"][0]["params"]}

    *results, expected = run(scenario, size, reference=True, one_group=False)
    torch.testing.assert_close(results, [expected] * size, rtol=1e-9, atol=1e-9)
    file = opened("run.pt")
    assert list(file["model"]) == list(expected["model"])
    assert_same_bits(dict(file["model"]), dict(results[0]["model"]))
    assert_same_bits(file["optimizer"]["state"], results[0]["optimizer"])
    assert file["optimizer"]["param_groups"][0]["params"] == expected["groups"]
    assert file["model"]["tied.weight"].data_ptr() == file["model"]["again.weight"].data_ptr()
    assert "others" not in file["__instep__"]
    assert GRADIENTS not in file  # they were stepped on, and only not cleared


@slow
@pytest.mark.parametrize("how", ["sharded", "mixed precision"])
def test_a_run_moves_between_sizes_with_the_same_bits(how):
    def first(job):
        instep.save("fresh.pt", **(things := built(job, how)))
        assert not things["optimizer"].state
        train(**things, steps=[0, 1])
        instep.save("run.pt", **things)
        return state_of(**things)

    def second(job):
        train(**(things := built(job, how, seed=1)), steps=[0])
        with torch.no_grad():
            things["model"](data(0, 0))
        instep.load("run.pt", **things)
        loaded, output = state_of(**things), things["model"](data(0, 0)).detach()
        assert all(type(state["step"]) is torch.Tensor for state in things["optimizer"].state.values())
        instep.load("run.pt", **(other := built(job, how, seed=2)))
        assert_same_bits(other["model"](data(0, 0)).detach(), output)  # no stale unsharded weights
        train(**things, steps=[2])
        instep.load("fresh.pt", **things)
        assert not things["optimizer"].state
        return loaded

    saved = run(first, 2, one_group=False)[0]
    assert_same_bits(run(second, 3, one_group=False), [saved] * 3)


@slow
def test_a_sharded_model_may_be_a_replica_for_its_buffers():
    def made(job):
        model = fully_shard(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), mesh=mesh_of(job.size))
        instep.replicate(model, ignore=[name for name, _ in model.named_parameters()])
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def first(job):
        things = made(job)
        job.train(things["model"], optimizer=things["optimizer"])
        instep.save("run.pt", **things)
        return state_of(**things)

    def second(job):
        instep.load("run.pt", **(things := made(job)))
        return state_of(**things)

    saved = run(first, 2, one_group=False)[0]
    assert_same_bits(run(second, 3, one_group=False), [saved] * 3)


@slow
def test_tensor_parallel_layers_under_fsdp2_get_their_own_rows():
    def scenario(job):
        def made(seed):
            torch.manual_seed(seed)
            model, grid = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 3)), mesh_of(2, 2)
            plain = copy.deepcopy(model.state_dict())
            parallelize_module(model, grid["shard"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            return fully_shard(model, mesh=grid["replicate"]), plain

        (model, plain), (other, _) = made(0), made(1)
        instep.save("run.pt", model=model)
        instep.load("run.pt", model=other)
        assert_same_bits(*([each.to_local() for each in one.parameters()] for one in (other, model)))
        return plain

    assert_same_bits(run(scenario, 4, one_group=False)[0], opened("run.pt")["model"])


def holder(state):
    thing = types.SimpleNamespace(state=state, state_dict=lambda: thing.state)
    thing.load_state_dict = lambda state: setattr(thing, "state", state)
    return thing


def test_dtensors_in_objects_and_values_come_back_as_they_were():
    def scenario(job):
        def made(seed):
            model = built(job, seed=seed)["model"]
            shadow = collections.deque(each.detach() * 2 for each in model.parameters())
            things = {"ema": holder({"shadow": shadow, "rank": job.rank + seed}), "bare": model.last.weight}
            return things | {"value": (model.first.bias.detach(), seed), "norm": model.first.weight.detach().sum()}

        instep.save("run.pt", **(saved := made(0)))
        values = instep.load("run.pt", **(loaded := made(1)))
        pairs = [(loaded["bare"], saved["bare"]), (values["value"][0], saved["value"][0])]
        for new, old in [*pairs, *zip(loaded["ema"].state["shadow"], saved["ema"].state["shadow"], strict=True)]:
            assert new.placements == old.placements
            assert_same_bits(new.to_local(), old.to_local())
        assert_same_bits(values["norm"].full_tensor(), saved["norm"].full_tensor())
        assert loaded["ema"].state["rank"] == job.rank
        with pytest.raises(ValueError, match="ema has no tensor yet"):
            instep.load("run.pt", ema=holder({"shadow": None}), bare=loaded["bare"])

    run(scenario, one_group=False)
    assert all(type(each) is torch.Tensor for each in opened("run.pt")["ema"]["shadow"])


@pytest.mark.parametrize("way", ["things", pytest.param("object", marks=slow)])
def test_gradients_that_wait_for_a_step_are_kept(way):
    def scenario(job):
        def passed(model, optimizer):
            trainer = types.SimpleNamespace(state_dict=model.state_dict, load_state_dict=model.load_state_dict)
            return {"model": model, "optimizer": optimizer} if way == "things" else {"trainer": trainer}

        instep.load("run.pt", missing_ok=True, **(things := built(job)))
        train(**things, steps=[0])
        instep.save("stepped.pt", **passed(**things))
        backward(things["model"], 1)  # this adds to the gradients that the step has left
        expected = full(grads(things["model"]))
        things["model"](data(0, 0))
        instep.save("run.pt", **passed(**things))
        for how in "replicated", "sharded":
            instep.load("run.pt", **passed(**(things := built(job, how, seed=1))))
            assert_same_bits(full(grads(things["model"])), expected)
            instep.save("run.pt", **passed(**things))
        backward(things["model"], 2)
        things["optimizer"].step()

    run(scenario, 3, one_group=False)
    assert GRADIENTS not in opened("stepped.pt") and GRADIENTS in opened("run.pt")


def test_a_failed_load_changes_nothing_on_any_rank():
    def scenario(job):
        train(**(things := built(job)), steps=[0])
        instep.save("run.pt", last=holder(0), **things)
        train(**things, steps=[1])
        before, picky = [state_of(**things), full(grads(things["model"]))], holder(0)
        picky.load_state_dict = lambda _: 1 / (job.rank - 1)
        wider = built(job, width=6)["model"]
        for phrase, changed in [("rank 1 could not load", {"last": picky}), ("size mismatch", {"model": wider})]:
            with pytest.raises(ValueError, match=f"(?s){phrase}.*Nothing has changed"):
                instep.load("run.pt", **({"optimizer": None} | things | changed))
            assert_same_bits([state_of(**things), full(grads(things["model"]))], before)
        train(**things, steps=[2])

    run(scenario, one_group=False)


@slow
def test_what_cannot_be_carried_is_refused_on_all_ranks():
    def scenario(job):
        def refused(phrase, call=instep.save, **things):
            with pytest.raises(instep.InstepError, match=phrase):
                call("run.pt", **things)

        model, optimizer = built(job).values()
        weight, grid = model.first.weight.detach(), mesh_of(2, 1)
        refused("not those of rank 0", value=[weight] * job.rank)
        refused("next to values that differ", value=[weight, job.rank])
        refused("has a DTensor inside it", value={weight})
        refused("mesh of 1 of the 2 ranks", value=distribute_tensor(torch.ones(2), grid["shard"]))
        refused("replicas of model.* differ", model=built(job, "hybrid", seed=job.rank)["model"])
        refused("pass the optimizer itself", instep.load, model=model, trainer=holder([optimizer.state_dict()]))
        batches = instep.Batches(data(0, 0, 8, 3).cpu(), 4, device=weight.device)
        for batch in batches:
            batch.backward(lambda x: error(model(x)))
            refused("have not been stepped on", model=model, optimizer=optimizer, batches=batches)
            optimizer.step()
            instep.save("stepped.pt", model=model, optimizer=optimizer, batches=batches)
        model.set_requires_gradient_sync(False)
        backward(model, 0)
        refused("not reduced yet", model=model)
        model.set_requires_gradient_sync(True)
        backward(model, 1)
        instep.save("reduced.pt", model=model)
        with torch.device("meta"):
            empty = Net()
        fully_shard(empty, mesh=mesh_of(2))
        with pytest.raises(ValueError, match="Call to_empty"):
            instep.load("reduced.pt", model=empty)
        instep.load("reduced.pt", model=empty.to_empty(device=weight.device))
        assert_same_bits(empty(data(0, 0)).detach(), model(data(0, 0)).detach())
        instep.save("own.pt", value=torch.full((5, 3), job.rank))
        with pytest.raises(ValueError, match="differed between the ranks"):
            instep.load("own.pt", value=weight)

    run(scenario, one_group=False)
    assert not os.path.exists("run.pt")


@slow
def test_only_rank_0_holds_more_than_a_few_full_tensors():
    def scenario(job):
        model = fully_shard(nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(12))), mesh=mesh_of(job.size))
        storages, counts = [], []

        class Counting(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, _, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                if type(result) is torch.Tensor and result.shape == (8, 8) and not result.is_meta:
                    platforms.synchronise()  # the simulator holds on to a tensor until its collective has ended
                    storages.append(weakref.ref(result.untyped_storage()))
                    counts.append(len({id(each()) for each in storages if each() is not None}))
                return result

        with Counting():
            instep.save("run.pt", model=model)
            instep.load("run.pt", model=model)
        return max(counts)

    first, second = run(scenario, one_group=False)
    assert first >= 12 and second <= 3


@slow
def test_the_recipe_for_a_model_that_no_host_can_hold():
    """Each rank writes its own shards. The position of `Batches` and the RNG state go in instep's file beside them."""

    def save(model, optimizer, batches):
        model_state, optimizer_state = get_state_dict(model, optimizer)
        dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id="shards")
        instep.save("shards/run.pt", batches=batches)  # last, so that it marks the folder as complete

    def load(model, optimizer, batches):
        model_state, optimizer_state = get_state_dict(model, optimizer)
        dcp.load(state := {"model": model_state, "optimizer": optimizer_state}, checkpoint_id="shards")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        instep.load("shards/run.pt", batches=batches)

    def trained(job, resume=None):
        instep.init(seed=0)
        things = built(job, seed=1 if resume else 0)
        model, optimizer = things.values()
        things["batches"] = instep.Batches(data(0, 0, 36, 3).cpu(), 6, shuffle=True, device=data(0, 0).device)
        if resume:
            resume(**things)
        for batch in things["batches"]:
            optimizer.zero_grad()
            batch.backward(lambda x: error(model(x)))
            optimizer.step()
            if batch.step == 2:
                assert not resume
                save(**things)
                instep.save("whole.pt", **things)
        return state_of(model, optimizer)

    uninterrupted = run(trained, 2, one_group=False)
    assert_same_bits(run(lambda job: trained(job, load), 2, one_group=False), uninterrupted)
    expected = run(lambda job: trained(job, functools.partial(instep.load, "whole.pt")), 3, one_group=False)
    assert_same_bits(run(lambda job: trained(job, load), 3, one_group=False), expected)

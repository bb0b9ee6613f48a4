"""`Batches(bitwise=True)` gives the same bits on any number of ranks, or says what would break that."""

import contextlib
import math
import os
import random

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional as F

import instep
from instep._parts.bitwise import summation
from instep._transport.c10d import ordered_sum
from support import platforms, surviving
from support.job import Augmented
from support.ranks import assert_raised, assert_same_bits, data, launch, net, run


def start():
    torch.set_default_dtype(torch.float32)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    return instep.init(seed=0)


def by_halves(terms):
    if len(terms) == 1:
        return terms[0]
    return by_halves(terms[: (middle := math.ceil(len(terms) / 2))]) + by_halves(terms[middle:])


@pytest.mark.parametrize(
    ("transport", "size", "parts"),
    [("shm", 3, 7), ("group", 3, 8), ("group", 2, 4), ("shm", 2, 1)],
    indirect=["transport"],
)
def test_it_is_plain_pytorchs_gradients_added_up_by_halves(transport, size, parts):
    def scenario(_):
        device = start().device
        ordered_sum.HAVE_ALL_TO_ALL.update(["simccl"] * (size == 3))
        ordered_sum._CPU_CHUNK_BYTES = ordered_sum._CHUNK_BYTES = 100_000
        layers = nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 401), nn.Tanh(), nn.Linear(401, 401)
        model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        x = data(0, 0, 3 * parts, 2, 3, 3)
        losses = [model(rows).square().mean() for rows in x.split(3)]
        gradients = [torch.autograd.grad(loss * (3 / len(x)), model.parameters()) for loss in losses]
        expected = [
            by_halves(terms) for terms in (*zip(*gradients, strict=True), [each * (3 / len(x)) for each in losses])
        ]
        instep.replicate(model)
        batch = next(iter(instep.Batches(x.cpu(), len(x), parts=parts, bitwise=True, device=device)))
        loss = batch.backward(lambda rows: model(rows).square().mean())
        return [*(parameter.grad for parameter in model.parameters()), loss], expected

    for result, expected in run(scenario, size):
        assert_same_bits(result, expected)


def open_shard(index, count):
    return (Augmented(60)[number] for number in range(index, 30 + 4 * index, count))


class Script:
    """The seed chooses its data, its precision, and whether it accumulates, branches, shards and leaves parts out."""

    def __init__(self, seed, **options):
        draw, device = random.Random(seed), start().device
        self.dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
        self.model = nn.ModuleDict(
            {"body": nn.Linear(3, 16), "norm": nn.BatchNorm1d(16, momentum=draw.choice([0.1, None]))}
        )
        self.model["heads"] = nn.ModuleList(nn.Linear(16, 3) for _ in range(draw.choice([1, 4])))
        self.model.register_buffer("seen", torch.zeros(16))
        self.model.register_buffer("usual", torch.zeros(16))
        self.model.to(self.dtype if self.dtype == torch.bfloat16 or device.type != "cpu" else torch.float32)
        self.model.norm.to(self.model.seen.dtype if device.type == "cpu" else torch.float32)  # the simulator needs that
        instep.replicate(self.model, buffers={"seen": "sum", "usual": "mean"})
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, eps=1e-4)
        self.optimizer = instep.shard(self.optimizer) if draw.random() < 0.4 else self.optimizer
        self.scaler = torch.amp.GradScaler("cpu", 2.0**18, enabled=self.dtype == torch.float16 and device.type == "cpu")
        source = draw.choice([{"dataset": Augmented(), "shuffle": True}, {"dataset": open_shard}])
        source["count"] = draw.choice([None, lambda part: part[0].abs().sum().item() / 7])
        options = {"batch_size": 19, "parts": draw.choice([2, 5, 6, 8]), "bitwise": True, "device": device} | options
        self.batches = instep.Batches(**source, **options)
        self.accumulates, self.syncs, self.zeroes = draw.choice([1, 2]), draw.random() < 0.5, draw.random() < 0.3
        self.reduction, self.log = draw.choice(["mean", "sum"]), []
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "scaler", "batches")}

    def loss_of(self, x, y):
        if random.random() < 0.15 and self.batch.rows.start:
            return None
        with torch.autocast("cpu", self.dtype, enabled=self.scaler.is_enabled()):
            features = self.model.body(x.to(self.model.seen.dtype))
            features = self.model.norm(features.repeat(2, 1).to(self.model.norm.bias))[: len(x)].to(features) + features
            self.model.seen += features.detach().mean(0)
            self.model.usual.lerp_(features.detach().mean(0).to(self.model.usual), 0.3)
            output = random.choice(self.model.heads)(features * torch.rand(16, device="cpu").to(features))
        return F.cross_entropy(output.float(), y)

    def run(self, steps):
        while self.batches.step < steps:
            for batch in self.batches:
                self.batch = batch
                is_last = self.batch.step % self.accumulates == self.accumulates - 1
                with contextlib.nullcontext() if is_last or self.syncs else instep.no_sync():
                    loss = self.batch.backward(self.loss_of, self.reduction, scaler=self.scaler)
                self.log.append(loss)
                if is_last:
                    self.scaler.unscale_(self.optimizer)
                    nn.utils.clip_grad_norm_(self.model.parameters(), 1)
                    self.scaler.step(self.optimizer)
                    self.scaler.update()
                    self.optimizer.zero_grad(set_to_none=not self.zeroes)
                if self.batches.step == steps:
                    break
        return self


def saved(path):
    content = torch.load(path, map_location="cpu")
    return content["model"], content["optimizer"]["state"], content["scaler"].get("scale", 0)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
@pytest.mark.quick(2)
def test_a_random_script_on_any_ranks_and_across_a_resume(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_TRANSPORT", ["shm", "group"][seed % 2])

    def train(name, steps):
        def scenario(_):
            script = Script(seed)
            instep.load(tmp_path / name, missing_ok=True, **script.state)
            if script.zeroes:  # a resumed run has no gradients at all
                for parameter in script.model.parameters():
                    parameter.grad = torch.zeros_like(parameter)
            instep.save(tmp_path / name, **script.run(steps).state)
            return script.log

        return scenario

    (expected,) = run(train("one.pt", 10), 1)
    log = run(train("many.pt", 4), 2 + seed % 3)[-1] + run(train("many.pt", 10), 2 + (seed + 1) % 3)[0]
    assert_same_bits(log, expected)
    assert_same_bits(saved(tmp_path / "many.pt"), saved(tmp_path / "one.pt"))
    assert all(each.isfinite().all() for each in saved(tmp_path / "one.pt")[0].values())


def test_a_mean_of_buffers_that_are_equal_changes_no_bit(tmp_path):
    def scenario(_):
        start()
        model = net()
        model.register_buffer("usual", data(0, 0, 100))
        instep.save(tmp_path / "run.pt", model=instep.replicate(model, buffers={"usual": "mean"}))
        assert_same_bits(model.usual.cpu(), data(0, 0, 100).cpu())

    run(scenario, 3)


@pytest.mark.slow_on_sim
def test_without_it_the_bits_differ():
    def scenario(_):
        return Script(0, bitwise=False).run(6).model.state_dict()

    with pytest.raises(AssertionError, match="not equal"):
        assert_same_bits(run(scenario, 1)[0], run(scenario, 3)[0])


@pytest.mark.usefixtures("each_transport_in_the_slow_run")
def test_two_models_shared_memory_a_new_layer_and_a_part_that_fails():
    def scenario(_):
        device = start().device
        first, second = nn.ParameterList([data(0, 1, 6), data(0, 2, 6)]), instep.replicate(net())
        instep.replicate(first)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (first, second)]

        def loss_of(x):  # autograd gives both parameters one gradient's memory
            return second(x @ (first[0].view(2, 3) + first[1].view(2, 3)).repeat(2, 1)[:3]).square().mean()

        for batch in instep.Batches(data(0, 0, 40, 3).cpu(), 10, parts=5, bitwise=True, device=device):
            if batch.index == 2:
                second.append(nn.Linear(3, 3))
                instep.sync(second)
            for model, optimizer in zip((first, second), optimizers, strict=True):
                optimizer.zero_grad()
                batch.backward(loss_of, inputs=model.parameters())
                before = [each.grad.clone() for each in model.parameters()]
                with pytest.raises(ZeroDivisionError):
                    batch.backward(lambda x: loss_of(x) * (1 / (batch.part - 3)))
                assert_same_bits([each.grad for each in model.parameters()], before)
                optimizer.step()
        return first.state_dict(), second.state_dict()

    assert_same_bits(run(scenario, 3)[1], run(scenario, 1)[0])


@pytest.mark.devices("cpu", "sim")
@pytest.mark.usefixtures("each_transport_in_the_slow_run")
def test_kills_change_no_bit(tmp_path):
    class Exact(surviving.Training):
        def __init__(self):
            start()
            super().__init__(steps=9, bitwise=True, balance=True)

        def descend(self, batch):
            batch.backward(lambda x, y: self.die_at(2, 0, "part") or self.loss(x, y))
            if self.step % 2:
                self.optimizer.step()
                self.optimizer.zero_grad()

    def train():
        job = Exact()
        surviving.die_in(summation.BitwiseSummation, "add_gradients", "sum", lambda *_: job.is_at(5, rank=1))
        return job.run()

    outcome = surviving.survive(train, tmp_path)
    assert outcome.faults == {"part", "sum"} and "no rank has survived" not in outcome.log, outcome.log
    (expected,) = run(lambda _: os.chdir(tmp_path) or train(), 1)
    for result in outcome.results:
        for name in ("model", "average"):
            assert_same_bits(result[name], expected[name])
        assert_same_bits(result["optimizer"]["state"], expected["optimizer"]["state"])


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(("parts", "size"), [(8, 2), (80, 2), (80, 4)])
def test_a_rank_holds_few_copies_of_the_gradients(parts, size):
    def scenario(_):
        start()
        model, copies, most = instep.replicate(nn.Linear(3, 3, bias=False)), [], []

        def count(parameter):
            copies.append(torch.multiprocessing.reductions.StorageWeakRef(parameter.grad.untyped_storage()))
            most.append(sum(not each.expired() for each in copies))

        model.weight.register_post_accumulate_grad_hook(count)
        for batch in instep.Batches(data(0, 0, 2 * parts, 3), parts, parts=parts, bitwise=True):
            model.zero_grad()
            batch.backward(lambda x: model(x).sum())
        return max(most) - 1, len(most) / 2

    for extra, own in run(scenario, size):
        assert 1 <= extra <= math.log2(own) + 1


def refused(case):
    device = start().device
    model = nn.Sequential(nn.Embedding(3, 3, sparse=case == "sparse"), net())
    if case == "communication hook":
        instep.DistributedDataParallel(model).register_comm_hook(None, allreduce_hook)
    else:
        options = {"reduce_dtype": {"reduce_dtype": torch.bfloat16}, "is ignored": {"ignore": "0.weight"}}
        instep.replicate(model, **options.get(case, {}))
    torch.set_num_threads(1 + (case == "2 CPU threads"))
    torch.use_deterministic_algorithms(case != "use_deterministic_algorithms")
    parts = None if case == "needs parts" else 3

    def loss_of(x):
        return model(x).sum()

    for batch in instep.Batches([0, 1, 2, 0], 4, parts=parts, bitwise=True, device=device):
        batch.map(loss_of).sum().backward() if case == "map" else batch.backward(loss_of)
        if case == "penalty":
            model[0].weight.square().sum().backward()


OTHER = ("map", "penalty")
NAMED = ("communication hook", "reduce_dtype", "is ignored", "2 CPU threads", "needs parts")


@pytest.mark.parametrize(
    "case",
    [
        *OTHER,
        pytest.param("sparse", marks=pytest.mark.devices("cpu", "cuda")),  # the simulator has no sparse tensors
        *NAMED,
        pytest.param("use_deterministic_algorithms", marks=pytest.mark.devices("sim", "cuda")),
    ],
)
@pytest.mark.usefixtures("each_transport_in_the_slow_run")
def test_what_would_break_it_is_refused_at_any_size(case):
    for size in (1, 2):
        phrase = "another backward pass" if case in OTHER else case
        assert_raised(launch(lambda _: refused(case), size), instep.InstepError, "bitwise=True", phrase)


@pytest.mark.devices("cpu")
def test_other_threads_are_refused_on_another_rank_and_after_a_resume():
    def with_threads(count):
        os.environ["OMP_NUM_THREADS"] = str(count)
        torch.set_num_threads(count)
        return instep.Batches(range(4), 4, parts=2, bitwise=True)

    results = launch(lambda job: next(iter(with_threads(1 + job.rank))).map(len))
    assert_raised(results, instep.MismatchError, "bitwise with 1 thread", "bitwise with 2 threads")
    results = launch(lambda _: with_threads(1).load_state_dict(with_threads(2).state_dict() | {"threads": 3}), 1)
    assert_raised(results, instep.InstepError, "began with 3 CPU threads")


def test_other_training_may_follow_and_a_steady_step_does_not_wait_for_the_device():
    def scenario(job):
        device = start().device
        model = instep.replicate(nn.Sequential(net(), nn.BatchNorm1d(3)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in instep.Batches(data(0, 0, 120, 3).cpu(), 12, parts=3, bitwise=True, device=device):
            is_counted = batch.index > 3 and platforms.current.entered
            with platforms.current.counting_host_waits() if is_counted else contextlib.nullcontext([]) as waits:
                batch.backward(lambda x: model(x).square().sum())
                if batch.index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            assert not waits
        return job.train(model)

    assert_same_bits(*run(scenario))

"""A checkpoint holds all that each rank had, or says why not."""

import collections
import dataclasses
import enum
import errno
import fcntl
import os
import random
import shutil
import threading
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Stock

import instep
from instep._checkpoint import checkpoint_file
from instep._engine.runtime import runtime
from instep._tensors.serialization import weights_only
from support.ranks import alone, assert_matches_one_process, assert_raised, data, error, launch, net, run, sgd


class Position:
    def __init__(self, row):
        self.row = row

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


class Phase(enum.Enum):
    WARM = 1
    COLD = (2, 3)


@dataclasses.dataclass(frozen=True)
class Progress:
    phase: Phase
    losses: list


Pair = collections.namedtuple("Pair", "first second")


def with_a_local_head(job, seed):
    torch.manual_seed(seed + job.rank)
    model = instep.replicate(net(), ignore=["2.*"])
    return model, torch.optim.Adam(model.parameters())


@pytest.mark.parametrize("sharded", [False, True])
def test_each_rank_gets_its_own_back(transport, sharded, tmp_path):
    def things(job, seed):
        model, optimizer = with_a_local_head(job, seed)
        rngs = {"ours": torch.Generator().manual_seed(seed + job.rank), "theirs": random.Random(seed + job.rank)}
        state = {"model": model, "optimizer": instep.shard(optimizer) if sharded else optimizer, **rngs}
        return state | {"position": Position(seed + job.rank), "numpys": np.random.default_rng(seed + job.rank)}

    def going_on(job, state):
        job.train(state["model"], optimizer=state["optimizer"])
        draws = [
            torch.rand(1, generator=state["ours"], device="cpu"),
            state["theirs"].random(),
            state["numpys"].random(),
        ]
        return state["model"].state_dict(), state["position"].row, draws, torch.rand(1, device="cpu")

    def scenario(job):
        first = things(job, 0)
        job.train(first["model"], optimizer=first["optimizer"])
        instep.save(tmp_path / "run.pt", seen=10 * job.rank, **first)
        expected = going_on(job, first)
        second = things(job, 50)
        assert instep.load(tmp_path / "run.pt", **second) == {"seen": 10 * job.rank}
        torch.testing.assert_close(going_on(job, second), expected, rtol=0, atol=0)

    run(scenario, 3)
    saved = torch.load(tmp_path / "run.pt", "cpu")
    assert (saved["seen"], saved["position"]) == (0, {"row": 0})
    assert sorted(saved["__instep__"]["others"][2]["model"]["pieces"]) == [("2.bias",), ("2.weight",)]


def test_what_differed_is_refused_or_warned_of_on_another_number_of_ranks(tmp_path):
    run(lambda job: instep.save(tmp_path / "run.pt", position=Position(job.rank), seen=job.rank))

    def scenario(job):
        with pytest.warns(instep.InstepWarning, match="seen differed between the 2 ranks"):
            assert instep.load(tmp_path / "run.pt") == {"seen": 0}
        instep.load(tmp_path / "run.pt", position=Position(7))

    assert_raised(launch(scenario, 3), ValueError, "position differed", "Resume on 2", "leave position out")


@pytest.mark.parametrize("on_drift", ["raise", "ignore"])
def test_weights_that_differ_are_never_saved_in_silence(on_drift, tmp_path):
    def scenario(job):
        model = job.train(instep.replicate(net(), on_drift=on_drift))
        model[0].bias.data += job.rank
        expectation = pytest.raises(instep.DriftError) if on_drift == "raise" else pytest.warns(instep.InstepWarning)
        with expectation as caught:
            instep.save(tmp_path / "run.pt", weights=model.state_dict())
        return str(caught.value if on_drift == "raise" else caught[0].message)

    assert all("rank 1 differ from rank 0's in 0.bias" in text for text in run(scenario))
    assert (tmp_path / "run.pt").exists() == (on_drift == "ignore")


def test_buffers_with_a_rule_are_saved_with_what_they_gained_since_the_last_step(tmp_path):
    def scenario(job):
        model = net()
        for name, values in {"seen": [0.0, torch.inf], "peak": [0.0]}.items():
            model.register_buffer(name, torch.tensor(values))
        job.train(instep.replicate(model, buffers={"seen": "sum", "peak": "max"}))
        model.seen += 1 + job.rank
        model.peak += 3 + 4 * job.rank
        instep.save(tmp_path / "run.pt", model=model)
        return job.train(model).seen.tolist()

    assert run(scenario) == [[3, torch.inf]] * 2
    assert [torch.load(tmp_path / "run.pt", "cpu")["model"][name].tolist() for name in ("seen", "peak")] == [
        [3, torch.inf],
        [7],
    ]


def counting(job, wrap, adds_up):
    class Counting(nn.Linear):
        def forward(self, x):
            self.count += 1 + job.rank
            return super().forward(x)

    (model := Counting(3, 3)).register_buffer("count", torch.zeros(()))
    call, optimizer, counts = wrap(model), sgd(model), []
    for step in range(12):
        error(call(data(job.rank, step))).backward()
        dist.all_reduce(model.count) if adds_up == "before the step" else None
        optimizer.step()
        dist.all_reduce(model.count) if adds_up == "after the step" else None
        counts.append(model.count.item())
    return counts


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("adds_up", ["before the step", "after the step", "never"])
def test_the_drop_in_copies_a_counter_when_stock_does(transport, adds_up):
    def scenario(job):
        assert counting(job, instep.DistributedDataParallel, adds_up) == counting(job, Stock, adds_up)

    run(scenario)


def test_a_counter_that_would_be_overwritten_is_an_error_unless_that_is_meant():
    def scenario(job, rules=None):
        return counting(job, lambda model: instep.replicate(model, buffers=rules), "never")[-1]

    assert_raised(launch(scenario), instep.InstepError, "count", "buffers=")
    assert run(lambda job: scenario(job, {"count": "rank0"})) == [12, 12]


@pytest.mark.parametrize(("setter", "trains"), [(0, True), (0, False), (1, True)])
def test_statistics_that_were_set_on_one_rank(setter, trains):
    def scenario(job):
        model = job.train(instep.replicate(nn.Sequential(net(), nn.BatchNorm1d(3, momentum=0))))
        model[1].running_mean.fill_(5) if job.rank == setter else None
        return job.train(model.train(trains))[1].running_mean.tolist()

    if (setter, trains) == (0, True):
        assert run(scenario) == [[5] * 3] * 2
    else:
        assert_raised(launch(scenario), instep.InstepError, "1.running_mean", "instep.sync")


def random_value(draw, depth=0):
    leaves = [1, "a", None, 2.5, Phase.WARM, Phase.COLD, {1, 2}, np.arange(3, dtype=np.uint32), np.array(["x", "yz"])]
    items = [random_value(draw, depth + 1) for _ in range(2)] if depth < 3 else None
    if items is None or draw.random() < 0.2:
        return draw.choice(leaves)
    named = dict(zip(["k", Phase.COLD], items, strict=True))
    pytrees = [items, tuple(items), Pair(*items), Progress(Phase.WARM, items), collections.deque(items, 5), named]
    return draw.choice([*pytrees, collections.defaultdict(list, named), collections.OrderedDict(named)])


@pytest.mark.devices("cpu")
def test_random_values_come_back_as_they_were(tmp_path):
    def scenario(_):
        for seed in range(40):
            instep.save(tmp_path / "run.pt", value=(value := random_value(random.Random(seed))))
            assert repr(instep.load(tmp_path / "run.pt")["value"]) == repr(value)

    alone(scenario)


@pytest.mark.devices("cpu")
def test_the_stored_recipes_stay_as_they_are():
    value = {Phase.COLD: Progress(Phase.WARM, collections.deque([Pair(1, np.array(["x"]))], 5)), "n": [1, (2,)]}
    plain = {"COLD": {"phase": 1, "losses": [(1, ["x"])]}, "n": [1, (2,)]}
    phase = {"kind": "enum", "name": f"{__name__}:Phase"}
    pair = {"kind": "namedtuple", "name": f"{__name__}:Pair", "items": {1: {"kind": "array", "name": "<U1"}}}
    fields = {"phase": phase, "losses": {"kind": "deque", "length": 5, "items": {0: pair}}}
    progress = {"kind": "dataclass", "name": f"{__name__}:Progress", "items": fields}
    recipe = {"keys": {"COLD": phase}, "items": {"COLD": progress}}
    assert weights_only.encode(value, "value") == (plain, recipe)
    assert repr(weights_only.decode(plain, recipe)) == repr(value)


@pytest.mark.devices("cpu")
def test_a_file_cannot_have_any_other_class_made():
    with pytest.raises(ValueError, match="no such class"):
        weights_only.decode({}, {"kind": "dataclass", "name": "threading:Thread"})


def test_a_bare_parameter_is_restored_in_place_from_a_new_folder_under_home(tmp_path, monkeypatch):
    def scenario(job):
        temperature = nn.Parameter(torch.ones(2))
        assert instep.load("~/new/run.pt", missing_ok=True, step=0) == {"step": 0}
        instep.save("~/new/run.pt", temperature=temperature, patience=3)
        temperature.data.zero_()
        assert instep.load("~/new/run.pt", missing_ok=True, temperature=temperature)["patience"] == 3
        return temperature.tolist()

    monkeypatch.setenv("HOME", str(tmp_path))
    assert run(scenario) == [[1, 1]] * 2 and (tmp_path / "new/run.pt").exists()


def test_what_could_never_be_saved_is_refused_at_the_start(tmp_path):
    results = launch(
        lambda job: instep.load(tmp_path / "no.pt", missing_ok=True, position=Position(job.rank and tmp_path))
    )
    assert_raised(results, ValueError, "rank 1 could not load", "position['row'] holds")


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("fault", "phrase"), [("pickled", "add_safe_globals"), ("passing", "try again"), ("text", "no checkpoint")]
)
def test_a_file_that_is_whole_is_not_called_damaged(fault, phrase, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    torch.save(net(), path := tmp_path / "run.pt") if fault != "text" else (path := tmp_path / "a.txt").write_text(
        "notes"
    )
    if fault == "passing":
        monkeypatch.setattr(zipfile, "_EndRecData", fail)
    for result in launch(lambda job: instep.load(path)):
        assert phrase in result.text and not any(word in result.text for word in ("damaged", "remove", "move"))


@pytest.mark.devices("cpu")
def test_another_jobs_partial_file_stays_and_chmod_may_be_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(shutil, "copymode", refuse)
    for name in ("aaaaaaaa", "bbbbbbbb"):
        (tmp_path / f".run.pt.{name}.partial").write_text("begun")
    with open(tmp_path / ".run.pt.aaaaaaaa.partial") as in_use:
        fcntl.flock(in_use, fcntl.LOCK_EX)
        alone(lambda _: [instep.save(tmp_path / "run.pt", step=step) for step in range(2)])
    assert sorted(os.listdir(tmp_path)) == [".run.pt.aaaaaaaa.partial", "run.pt"]


class Wrapper:
    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


@pytest.mark.parametrize("way", ["a wrapper", "consolidate"])
def test_a_sharded_optimizer_is_saved_through(way, transport, tmp_path):
    def scenario(job):
        model = job.replicate(net())
        optimizer = torch.optim.Adam(model.parameters())
        job.train(model, optimizer=optimizer if job.is_reference else instep.shard(optimizer))
        if not job.is_reference and way == "a wrapper":
            instep.save(tmp_path / "run.pt", optimizer=Wrapper(optimizer))
            instep.load(tmp_path / "run.pt", optimizer=Wrapper(optimizer))
        elif not job.is_reference:
            optimizer.consolidate_state_dict(to=1)
            torch.save(optimizer.state_dict(), tmp_path / "own.pt") if job.rank == 1 else None
            dist.barrier()
            optimizer.load_state_dict(torch.load(tmp_path / "own.pt"))
        return job.train(model, optimizer=optimizer)

    assert_matches_one_process(scenario, 3)


def test_a_head_is_replaced_under_a_sharded_optimizer():
    def scenario(job):
        model = job.replicate(net())
        optimizer = torch.optim.Adam([{"params": model[0].parameters()}, {"params": model[2].parameters()}])
        job.train(model, optimizer=optimizer if job.is_reference else instep.shard(optimizer))
        torch.manual_seed(5)
        model[2] = nn.Linear(model[2].in_features, 3)
        optimizer.param_groups[1]["params"] = list(model[2].parameters())
        return job.train(model, optimizer=optimizer)

    assert_matches_one_process(scenario)


@pytest.mark.devices("cpu")
def test_a_checkpoint_connects_each_rank_to_its_team_and_to_rank_0_alone(group_transport, tmp_path):
    def scenario(job):
        instep.load(tmp_path / "run.pt", missing_ok=True)
        instep.save(tmp_path / "run.pt", position=Position(job.rank), weights=torch.ones(100_000))
        instep.load(tmp_path / "run.pt", position=Position(0))
        return sorted(runtime.groups[0].link.gloo._groups)

    assert run(scenario, 3)[1:] == [["control-0-1", "pair-1"], ["control-0-1", "pair-2"]]


def test_a_save_that_does_not_wait_holds_the_state_of_its_moment(tmp_path, monkeypatch):
    may_write, write = threading.Event(), checkpoint_file.write
    monkeypatch.setattr(checkpoint_file, "write", lambda *arguments: may_write.wait(20) and write(*arguments))

    def scenario(job):
        model, losses = job.train(job.replicate(net())), [1.0]
        before = [each.detach().clone() for each in model.parameters()]
        instep.save(tmp_path / "run.pt", model=model, losses=losses, wait=False)
        job.train(model), losses.append(2.0)
        assert not (tmp_path / "run.pt").exists()
        dist.barrier(), may_write.set()
        assert instep.load(tmp_path / "run.pt", model=model) == {"losses": [1.0]}
        torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)

    run(scenario)


def test_the_failure_of_a_save_that_did_not_wait_is_raised_at_the_next(tmp_path):
    def scenario(job):
        instep.save(tmp_path / "file/run.pt", step=1, wait=False)
        instep.save(tmp_path / "run.pt", step=2)

    (tmp_path / "file").touch()
    assert_raised(launch(scenario), OSError, "could not finish the last save", "file/run.pt")

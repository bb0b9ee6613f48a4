"""`save` and `load`."""

import argparse
import json
import os
import random
import resource
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.serialization
from torch import nn

import instep
from support import stored
from support.job import dropping_net
from support.ranks import (
    DIED,
    alone,
    assert_matches_one_process,
    assert_raised,
    assert_same_bits,
    launch,
    net,
    run,
    sgd,
)

pytestmark = pytest.mark.usefixtures("in_a_folder")

SAMPLE = Path(__file__).parents[1] / "samples/checkpoint-1.pt"
on_cpu = pytest.mark.devices("cpu")


def draws():
    return [torch.rand(()).item(), np.random.normal(), random.gauss(0, 1)]


def test_things_and_values_come_back_where_only_rank_0_has_the_file(transport):
    values = {"step": 3, "best": np.float32(0.5), "log": {"a": [1.5, None, "x"]}, "mask": torch.ones(2, 3).bool().T}

    def scenario(job):
        path = "/absent/run.pt" if job.rank else "run.pt"
        model, other = instep.replicate(net()), instep.replicate(net())
        optimizer, others = sgd(model), sgd(other)
        job.train(model, optimizer=optimizer)
        assert instep.load(path, missing_ok=True, model=other, step=0) == {"step": 0}
        instep.save(path, model=model, optimizer=optimizer, **values)
        expected = draws()
        loaded = instep.load(path, model=other, optimizer=others)
        assert torch.equal(loaded.pop("mask"), values["mask"]) and draws() == expected
        assert loaded == {"step": 3, "best": 0.5, "log": values["log"]}
        assert_same_bits(*(job.train(m, optimizer=o).state_dict() for m, o in ((model, optimizer), (other, others))))

    run(scenario, 3)
    content = torch.load("run.pt", map_location="cpu", weights_only=True)
    assert list(content) == ["model", "optimizer", *values, "__instep__"] and content["__instep__"]["version"] == 2
    assert os.listdir() == ["run.pt"] and b"instep._" not in Path("run.pt").read_bytes()
    net().load_state_dict(content["model"])


@on_cpu
def test_wrappers_save_the_plain_models_keys():
    def scenario(job):
        instep.save("run.pt", model=torch.compile(instep.DistributedDataParallel(net()), backend="eager"))
        instep.load("run.pt", model=instep.DistributedDataParallel(net()))

    run(scenario)
    assert list(torch.load("run.pt")["model"]) == list(net().state_dict())


@on_cpu
def test_streams_of_each_ranks_own_go_on_and_stay_apart():
    def scenario(saves):
        instep.init(seed=0).seed_each_rank()
        draws()
        instep.save("run.pt") if saves else (draws(), instep.load("run.pt"))
        return tuple(draws())

    assert run(lambda _: scenario(True)) == run(lambda _: scenario(False))
    assert len(set(run(lambda _: scenario(False), 3))) == 3


@on_cpu
@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_sample_of_version_2_goes_on_as_the_release_that_wrote_it_did(size):
    def scenario(job):
        instep.init(seed=0)
        everything, own = stored.all_batches(), {"own": random.Random()} if size == 2 else {}
        values = instep.load(SAMPLE.with_stem("checkpoint-2"), **everything, **own)
        assert values["array"].tolist() == [0, 1, 2] and values["recent"].maxlen == 2
        assert all(each.random() == random.Random(job.rank).random() for each in own.values())
        with pytest.raises(instep.InstepError, match=r"Set batches\.step"):
            _ = everything["shuffled"].step
        everything["shuffled"].step = 7
        return stored.the_rest(everything), everything["shuffled"].step

    assert run(scenario, size) == [(json.loads(SAMPLE.with_name("checkpoint-2.json").read_text()), 15)] * size


@on_cpu
def test_the_sample_of_version_1_loads_for_good():
    """Two ranks saved it in `support.job.train`, after the first batch of the second epoch."""

    def scenario(job):
        model, batches = instep.replicate(dropping_net()), instep.Batches(range(43), 20, parts=8, shuffle=True)
        optimizer = torch.optim.AdamW(model.parameters())
        instep.load(SAMPLE, model=model, optimizer=optimizer, batches=batches)
        stored = torch.load(SAMPLE, weights_only=True)
        assert_same_bits(model.state_dict(), stored["model"])
        assert_same_bits(optimizer.state_dict()["state"], stored["optimizer"]["state"])
        drawn = [torch.randint(1000, ()).item(), np.random.randint(1000), random.randrange(1000)]
        return drawn, batches.epoch, [batch.map(torch.clone)[:3].tolist() for batch in batches]

    assert run(scenario, 3) == [([249, 9, 523], 1, [[21, 29, 1], [38, 37, 30]])] * 3


def _flip_a_bit_of_the_weights(path):
    with zipfile.ZipFile(path) as archive:
        weights = archive.read(next(name for name in archive.namelist() if name.endswith("data/0")))
    path.write_bytes(path.read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:]))


def _mark_the_weights_as_a_folder(path):
    raw = bytearray(path.read_bytes())
    raw[raw.rindex(b"PK\1\2", 0, raw.rindex(b"/data/0")) + 38] ^= 0x10
    path.write_bytes(raw)


def _change(path, **entries):
    torch.save({name: value for name, value in (torch.load(path) | entries).items() if value is not None}, path)


HARMS = {
    "absent": (Path.unlink, FileNotFoundError, "missing_ok=True"),
    "empty": (lambda path: path.write_bytes(b""), ValueError, "truncated"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-200]), ValueError, "truncated"),
    "a flipped bit": (_flip_a_bit_of_the_weights, ValueError, "checksum"),
    "marked as a folder": (_mark_the_weights_as_a_folder, ValueError, "damaged"),
    "a FIFO": (lambda path: path.unlink() or os.mkfifo(path), ValueError, "no regular file"),
    "text": (lambda path: path.write_text("epoch,loss"), ValueError, "no checkpoint"),
    "torch's": (lambda path: _change(path, __instep__=None), ValueError, "not written by instep.save"),
    "newer": (lambda path: _change(path, __instep__={"version": 4}), ValueError, "newer instep"),
    "a name lacks": (lambda path: _change(path, second=None), ValueError, "no second, only first"),
    "another shape": (lambda path: _change(path, second=net(5).state_dict()), ValueError, "second does not fit"),
}


@on_cpu
@pytest.mark.parametrize("harm", HARMS)
def test_a_bad_file_is_an_error_on_every_rank_and_changes_nothing(harm):
    damage, kind, phrase = HARMS[harm]

    def scenario(job):
        instep.save("run.pt", first=net(), second=net())
        if job.rank == 0:
            damage(Path("run.pt"))
        models = instep.replicate(nn.ModuleList([net(), net()]))
        before = [value.clone() for value in (*models.parameters(), torch.get_rng_state())]
        with pytest.raises(kind, match=phrase):
            instep.load("run.pt", missing_ok=harm != "absent", first=models[0], second=models[1])
        assert_same_bits([*models.parameters(), torch.get_rng_state()], before)
        job.train(models[0])

    run(scenario)


@on_cpu
def test_wrong_metadata_is_an_error_on_every_rank_and_changes_nothing():
    entry = {"pieces": {}, "recipe": None, "is_a_copy": False}
    harms = [("ranks", "2"), ("steps", None), ("seed", "x"), ("values", ["absent"]), ("values", 3)]
    harms += [("generators", []), ("generators", [{}]), ("recipes", {"model": 3}), ("others", {2: {"model": entry}})]
    harms += [("others", {1: {"model": entry | change}}) for change in ({"pieces": {("a", "b"): 0}}, {"recipe": 3})]

    def scenario(job):
        instep.save("good.pt", model=net())
        model, good = instep.replicate(net()), torch.load("good.pt")
        before = [value.clone() for value in (*model.parameters(), torch.get_rng_state())]
        for key, value in harms:
            if job.rank == 0:
                torch.save(good | {"__instep__": good["__instep__"] | {key: value}}, "run.pt")
            with pytest.raises(ValueError, match=f"'{key}'. is damaged"):
                instep.load("run.pt", model=model)
            assert_same_bits([*model.parameters(), torch.get_rng_state()], before)

    run(scenario)


@on_cpu
@pytest.mark.parametrize(
    ("first", "stride"), [(0, 29), *(pytest.param(bit, 8, marks=pytest.mark.slow) for bit in range(8))]
)
def test_no_flipped_bit_loads_other_values(first, stride):
    def scenario(_):
        instep.save("good.pt", a=torch.arange(9.0), b=-torch.arange(9.0))
        good = Path("good.pt").read_bytes()
        for bit in range(good.index(b"PK\3\4", 4) * 8 + first, len(good) * 8, stride):  # after the long pickle
            raw = bytearray(good)
            raw[bit // 8] ^= 1 << bit % 8
            Path("run.pt").write_bytes(raw)
            try:
                loaded = instep.load("run.pt")
            except instep.InstepError as error:
                assert "damaged" in str(error), bit
            else:
                assert_same_bits(loaded, {"a": torch.arange(9.0), "b": -torch.arange(9.0)})

    alone(scenario)


@on_cpu
def test_a_file_that_an_earlier_release_named_safetensors_loads():
    def scenario(_):
        instep.save("run.pt", step=1)
        return instep.load(Path("run.pt").rename("run.safetensors"))

    assert alone(scenario) == {"step": 1}


def _fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return {"large": torch.zeros(100_000)}


@on_cpu
@pytest.mark.parametrize(
    ("things", "kind", "phrase"),
    [
        (_fill_the_disk, OSError, "free space"),
        (lambda: {"args": argparse.Namespace()}, ValueError, "argparse.Namespace"),
        (lambda: {"call": lambda: 0}, ValueError, "call holds"),
    ],
)
def test_a_failed_save_is_raised_on_every_rank_and_keeps_the_former_file(things, kind, phrase):
    def scenario(job):
        instep.save("run.pt", step=1)
        with pytest.raises(kind, match=phrase):
            instep.save("run.pt", step=2, **things())
        return instep.load("run.pt"), os.listdir()

    assert run(scenario) == [({"step": 1}, ["run.pt"])] * 2


@on_cpu
@pytest.mark.parametrize("name", ["run-9.pt", "run-10.pt"])
def test_a_kill_during_save_keeps_the_former_file_and_leaves_nothing_for_good(name):
    def scenario(job):
        instep.save("run-9.pt", step=1)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        instep.save(name, step=2, large=torch.zeros(100_000))

    killed, other = launch(scenario)
    assert killed is DIED and len(os.listdir()) == 2
    assert_raised([other], instep.PeerError, "rank 0")
    assert alone(lambda job: [instep.load("run-9.pt"), instep.save("run-11.pt")]) == [{"step": 1}, None]
    assert sorted(os.listdir()) == ["run-11.pt", "run-9.pt"]


@on_cpu
def test_load_while_torch_is_told_to_map_its_files():
    def scenario(_):
        instep.save("run.pt", step=1)
        with torch.utils.serialization.config.patch({"load.mmap": True}):
            return instep.load("run.pt")

    assert run(scenario) == [{"step": 1}] * 2


@pytest.mark.parametrize("holds", [lambda inner: lambda: inner, lambda inner: [inner].copy])
def test_any_wrapper_around_a_sharded_optimizer_is_saved(holds):
    class Wrapper:
        def __init__(self, inner):
            self.held = holds(inner)

        def inner(self):
            return held[0] if isinstance(held := self.held(), list) else held

        def state_dict(self):
            return {"inner": self.inner().state_dict()}

        def load_state_dict(self, state):
            self.inner().load_state_dict(state["inner"])

    def scenario(job):
        model = job.replicate(net())
        job.train(model, optimizer=(optimizer := sgd(model) if job.is_reference else instep.shard(sgd(model))))
        if not job.is_reference:
            instep.save("run.pt", optimizer=Wrapper(optimizer))
            instep.load("run.pt", optimizer=Wrapper(optimizer := instep.shard(sgd(model))))
        return job.train(model, optimizer=optimizer)

    assert_matches_one_process(scenario, 3)


@on_cpu
@pytest.mark.parametrize(
    ("scenario", "kind", "phrase"),
    [
        (lambda job: instep.save(f"{__file__}/run.pt"), OSError, "Check the folder"),
        (lambda job: instep.save("run.pt", wait=3), TypeError, "another name"),
        (lambda job: instep.save("."), ValueError, "no regular file"),
        (lambda job: instep.save("run.safetensors", wait=False), ValueError, "safetensors.torch.save_model"),
        (lambda job: instep.load("run.safetensors", missing_ok=True), ValueError, "End the name in .pt"),
        (lambda job: instep.save({"step": 1}), TypeError, "path is a dict"),
        (lambda job: instep.save("run.pt", __instep__=1), ValueError, "reserved"),
        (lambda job: instep.load("run.pt") if job.rank else instep.save("run.pt"), instep.MismatchError, "every rank"),
    ],
)
def test_mistakes(scenario, kind, phrase):
    assert_raised(launch(scenario), kind, phrase)

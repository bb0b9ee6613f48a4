"""`load` maps the file, and leaves nothing backed by it."""

import errno
import mmap
import os
import re
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import instep
from support.ranks import alone, assert_same_bits, net, run

pytestmark = [pytest.mark.timeout(60), pytest.mark.devices("cpu")]
on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="it reads Linux's /proc")


class Keeper(nn.Module):
    """Keeps the very tensors that it is given."""

    def __init__(self, value):
        super().__init__()
        self.register_buffer("kept", torch.full((3,), value))

    def _load_from_state_dict(self, state, prefix, *_):
        self.kept = state[f"{prefix}kept"]


@on_linux
def test_nothing_stays_backed_by_the_file(tmp_path):
    def scenario(job):
        model, base, path = job.replicate(net()), torch.arange(6.0), tmp_path / "run.pt"
        job.train(model, optimizer=(optimizer := torch.optim.AdamW(model.parameters())))
        model(torch.ones(3)).sum().backward()
        values = {"views": [base, base[2:]], "sparse": [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()]}
        values |= {"array": base.numpy(), "empty": torch.ones(0)}
        instep.save(path, model=model, optimizer=optimizer, keeper=Keeper(1.0), odd={base}, **values)
        loaded = instep.load(path, model=model, optimizer=optimizer, keeper=(keeper := Keeper(0.0)))
        assert str(path) not in Path("/proc/self/maps").read_text()
        assert_same_bits([loaded.pop("odd").pop(), keeper.kept, loaded], [base, torch.ones(3), values])
        assert job.rank or loaded["views"][0][2:].data_ptr() == loaded["views"][1].data_ptr()

    run(scenario, one_group=False)


@pytest.mark.parametrize("why", ["compressed", "no mmap"])
def test_a_file_that_cannot_be_mapped_is_read(why, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENODEV, "No such device")

    def scenario(_):
        instep.save(path := tmp_path / "run.pt", value=torch.arange(999.0))
        if why == "no mmap":
            monkeypatch.setattr(mmap, "mmap", refuse)
        else:
            with zipfile.ZipFile(path) as old, zipfile.ZipFile(path := tmp_path / "small.pt", "w", 8) as new:
                for name in old.namelist():
                    new.writestr(name, old.read(name))
        assert_same_bits(instep.load(path)["value"], torch.arange(999.0))

    alone(scenario)


@pytest.mark.parametrize("writes_in_place", [False, True])
def test_a_failed_load_gives_an_optimizer_its_state_back(writes_in_place, tmp_path):
    def scenario(job):
        def overwrite(optimizer, _):
            for state in optimizer.state.values():
                state["exp_avg"].zero_()

        optimizer = torch.optim.AdamW((model := net()).parameters())
        job.train(model, optimizer=optimizer)
        instep.save(tmp_path / "run.pt", optimizer=optimizer, model=net(4))
        job.train(model, optimizer=optimizer)
        before = [each.clone() for state in optimizer.state.values() for each in state.values()]
        if writes_in_place:
            optimizer.register_load_state_dict_pre_hook(overwrite)
        with pytest.raises(ValueError, match="Nothing has changed"):
            instep.load(tmp_path / "run.pt", optimizer=optimizer, model=model)
        assert_same_bits([each for state in optimizer.state.values() for each in state.values()], before)

    run(scenario, 1)


@on_linux
@pytest.mark.slow
def test_load_adds_little_more_than_the_files_size(tmp_path):
    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def scenario(_):
        # Blocks of over 32 MB go back to the system when they are freed, and so cannot hide the peak.
        model = instep.replicate(nn.ParameterList(torch.ones(33 << 17) for _ in range(3)))
        optimizer, path = torch.optim.AdamW(model.parameters()), tmp_path / "run.pt"
        sum(each.sum() for each in model).backward()
        optimizer.step()
        instep.save(path, model=model, optimizer=optimizer)
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        instep.load(path, model=model, optimizer=optimizer)
        return (status("VmHWM") - before) / path.stat().st_size

    assert run(scenario, one_group=False)[0] < 1.2

"""After a check, the user's files are as they were."""

import contextlib
import json
import os
import pickle
import random
import shutil
import sqlite3
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from check_cases import Net, train
from torch.nn.parallel import DistributedDataParallel as DDP

from support.checking import check


def contents(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return None if path.is_dir() else (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)

    return {path: describe(path) for path in root.rglob("*")}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("last.pt", "best.pt", "log.txt", "model.safetensors", "old/1/weights.pt", "old/2/weights.pt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"the real {name}")
    os.symlink("old/2/weights.pt", "newest")
    return tmp_path


def on_rank_0(action, steps=50):
    def case():
        ddp = DDP(Net())
        if dist.get_rank() == 0:
            action(ddp.module)
        train(ddp)

    return check(case, steps=steps)


def save_in_the_usual_ways(model):
    state = model.state_dict()
    torch.save(state, "last.pt")
    assert torch.load("last.pt").keys() == state.keys()
    torch.save(state, f=Path("newest"))
    torch.save(state, "best.tmp")
    os.replace("best.tmp", "best.pt")
    safetensors.torch.save_file(state, "model.safetensors")
    if hasattr(torch.jit, "save"):  # until torch 2.16
        torch.jit.trace(model, torch.ones(3)).save("traced.pt")
    dcp.save(state, checkpoint_id="sharded", no_dist=True)
    os.makedirs("runs/new.tmp")
    np.save("runs/new.tmp/array", np.ones(3))
    Path("runs/new.tmp/state.pkl").write_bytes(pickle.dumps(state))
    os.rename("runs/new.tmp", "runs/new")
    shutil.rmtree("old/1")
    shutil.copy("last.pt", "old/2/weights.pt")
    os.remove("newest")
    os.symlink("runs/new", "newest")
    with open("log.txt", "a") as log:
        json.dump({}, log)
    sqlite3.connect("study.db").execute("create table trials (loss)")


@pytest.mark.parametrize("steps", [2, 50])
def test_the_usual_ways_to_save_are_undone(project, steps):
    before = contents(project)
    assert on_rank_0(save_in_the_usual_ways, steps)[0] == 0
    assert contents(project) == before


def test_all_ranks_write_one_file_and_then_crash(project):
    before = contents(project)
    assert check(lambda: (torch.save({}, "last.pt"), dist.barrier(), 1 / 0))[0] == 2
    assert contents(project) == before


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_are_undone(project, seed):
    def change(_):
        draw = random.Random(seed)
        actions = [os.replace, os.symlink, os.link, shutil.copy, shutil.move, lambda one, _: os.makedirs(one)]
        actions += [lambda one, _: os.remove(one), lambda one, _: shutil.rmtree(one)]
        actions += [lambda one, other: Path(one).write_text(other)] * 3
        names = ["last.pt", "best.pt", "newest", "old", "old/1", "old/1/weights.pt", "old/2", "new", "new/1"]
        for _ in range(60):
            one, other = (str(project / name) for name in draw.sample(names, 2))
            with contextlib.suppress(OSError):
                draw.choice(actions)(one, other)

    before = contents(project)
    assert on_rank_0(change)[0] == 0
    assert contents(project) == before


def test_what_another_program_moved_into_a_new_folder_is_not_lost(project):
    on_rank_0(lambda _: (os.mkdir("new"), subprocess.run(["mv", "best.pt", "new"], check=True)))
    assert (project / "new/best.pt").read_text() == "the real best.pt"


def test_downloads_stay_and_so_does_all_with_keep_files(project, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(project / "old"))
    on_rank_0(lambda _: Path("old/resnet.pt").write_text("downloaded"))
    assert (project / "old/resnet.pt").exists()
    check(lambda: torch.save(1, f"{dist.get_rank()}.pt"), keep_files=True)
    assert torch.load(project / "1.pt") == 1

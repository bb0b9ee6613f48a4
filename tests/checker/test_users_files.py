"""A check loses no byte that was there before it, or that another process wrote."""

import contextlib
import json
import multiprocessing
import os
import pickle
import random
import shutil
import sqlite3
import subprocess
import tempfile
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
        facts = path.stat()
        return facts.st_mode if path.is_dir() else (path.read_bytes(), facts.st_mode, facts.st_mtime_ns, facts.st_ino)

    return {path: describe(path) for path in root.rglob("*")}


@pytest.fixture
def system_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("system")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch, system_folder):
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
    assert Path("log.txt").read_text() == "the real log.txt{}"
    tempfile.mkdtemp(dir="runs")


@pytest.mark.parametrize("steps", [2, 50])
def test_the_usual_ways_to_save_are_undone(project, steps):
    before = contents(project)
    assert on_rank_0(save_in_the_usual_ways, steps)[0] == 0
    assert contents(project) == before


def test_all_ranks_write_one_file_and_then_crash(project):
    before = contents(project)
    assert check(lambda: (torch.save({}, "last.pt"), dist.barrier(), 1 / 0))[0] == 2
    assert contents(project) == before


NAMES = ["last.pt", "best.pt", "newest", "old", "old/1", "old/1/weights.pt", "old/2", "old/2/weights.pt"]
NAMES += ["new", "new/1", "new/weights.pt", "newest/weights.pt"]


def write(mode):
    def action(path, text):
        with open(path, mode) as file:
            file.write(text)

    return action


def random_change(draw, project):
    actions = [os.replace, os.symlink, os.link, shutil.copy, shutil.move, *map(write, ["w", "w", "a", "r+", "x"])]
    for single in (os.makedirs, os.remove, os.rmdir, shutil.rmtree, lambda path: os.truncate(path, 3)):
        actions.append(lambda one, _, single=single: single(one))
    with contextlib.suppress(OSError):
        draw.choice(actions)(*(str(project / name) for name in draw.sample(NAMES, 2)))


@contextlib.contextmanager
def another_process(work):
    """Gives the function by which a script has it do `work`. It starts before the check, so it is not watched."""
    ours, theirs = multiprocessing.Pipe()

    def serve():
        while True:
            theirs.send(work(*theirs.recv()))

    process = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    process.start()
    try:
        yield lambda *arguments: (ours.send(arguments), ours.recv())[1]
    finally:
        process.kill()


def all_bytes(*roots):
    files = (Path(folder, name) for root in roots for folder, _, names in os.walk(root) for name in names)
    return b"|".join(path.read_bytes() for path in files if not path.is_symlink())


@pytest.mark.parametrize("seed", [1, 3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 2, 4, 5))])
def test_random_changes_are_undone(project, seed):
    before, draw = contents(project), random.Random(seed)
    assert on_rank_0(lambda _: [random_change(draw, project) for _ in range(30 * seed + 20)], steps=2)[0] == 0
    assert contents(project) == before


@pytest.mark.parametrize("seed", [1, 3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 2, 4, 5))])
def test_random_changes_lose_nothing_of_a_second_process(project, system_folder, seed):
    written = []

    def add_file(name, text):
        """It destroys nothing itself."""
        with contextlib.suppress(OSError):
            write("x")(project / name, text)
            return written.append(text)
        with contextlib.suppress(OSError):
            if (project / name).stat().st_ino in inodes:
                write("a")(project / name, text)
                written.append(text)

    def change(_):
        draw = random.Random(seed)
        for turn in range(150):
            random_change(draw, project) if draw.random() < 0.7 else ask(draw.choice(NAMES), f"<{turn}>")

    before = {path: path.read_bytes() for path in project.rglob("*.*")}
    inodes = {path.stat().st_ino for path in before}
    with another_process(lambda *task: add_file(*task) if task else written) as ask:
        assert on_rank_0(change, steps=2)[0] == 0
        theirs = ask()
    assert all(path.read_bytes().startswith(content) for path, content in before.items())
    left = all_bytes(project, system_folder)
    assert theirs and [text for text in theirs if text.encode() not in left] == []


def test_new_links_are_not_followed(project):
    def relink(_):
        os.remove("last.pt")
        os.link("best.pt", "last.pt")
        write("a")("last.pt", "more")
        os.mkdir("latest")
        Path("latest/weights.pt").write_text("new")
        shutil.rmtree("latest")
        os.symlink("old/2", "latest")

    before = contents(project)
    assert on_rank_0(relink, steps=2)[0] == 0
    assert contents(project) == before


def test_what_the_script_only_opened_or_missed_keeps_anothers_writes(project):
    def look(_):
        mapped = np.memmap("best.pt")
        Path("later.txt").unlink(missing_ok=True)
        write("a")("log.txt", " and the script's")
        for task in [("r+", "best.pt", "THE"), ("w", "later.txt", "theirs"), ("a", "log.txt", " and theirs")]:
            ask(*task)
        mapped[-1] = 0

    with another_process(lambda mode, path, text: write(mode)(path, text)) as ask:
        assert on_rank_0(look, steps=2)[0] == 0
    texts = [Path(name).read_text() for name in ("best.pt", "later.txt", "log.txt")]
    assert texts == ["THE real best.pt", "theirs", "the real log.txt and theirs"]


def test_a_file_that_another_process_has_open_goes_on_growing(project):
    with open("log.txt", "a", buffering=1) as log, another_process(log.write) as ask:
        on_rank_0(lambda _: (Path("log.txt").write_text("the script's"), ask(" during\n")), steps=2)
        ask("after\n")
    assert Path("log.txt").read_text() == "the real log.txt during\nafter\n"


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_report_names_the_folder_with_what_was_written(project, elsewhere, monkeypatch, capfd):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_file_system, monkeypatch.context() as patch:
        if elsewhere:
            patch.setattr(tempfile, "tempdir", other_file_system)
        inode = os.stat("best.pt").st_ino
        on_rank_0(lambda _: [Path("best.pt").write_text(text) for text in ("first", "second")], steps=2)
    folder = capfd.readouterr().err.split("is kept in ")[1].splitlines()[0]
    assert sorted(all_bytes(folder).split(b"|")) == [b"first", b"second"] and os.stat("best.pt").st_ino == inode


def test_a_database_is_left_alone(project, capfd):
    def use(command):
        if not connections:
            connections.append(sqlite3.connect("study.db", isolation_level=None))
        return connections[0].executescript(command) and None if command else connections[0].close()

    def read(_):
        assert sqlite3.connect("study.db").execute("select * from trials").fetchall() == [(7,)]
        ask("")

    connections = []
    with another_process(use) as ask:
        ask("pragma journal_mode=wal; create table trials (loss); insert into trials values (7)")
        assert on_rank_0(read, steps=2)[0] == 0
    assert sqlite3.connect("study.db").execute("select * from trials").fetchall() == [(7,)]
    assert "databases are not covered" in capfd.readouterr().err


def test_a_compilers_temporary_files_draw_no_word(project, system_folder, capfd):
    def build(_):
        with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as source:
            os.mkdir(f"{folder}/objects")
            shutil.copy(source.name, f"{folder}/objects/a.o")

    assert on_rank_0(build, steps=2)[0] == 0
    said = capfd.readouterr().err
    assert not any(word in said for word in ("undid", "undo", "kept"))
    assert not list(system_folder.glob("instep*"))


def test_what_another_program_moved_into_a_new_folder_is_not_lost(project):
    on_rank_0(lambda _: (os.mkdir("new"), subprocess.run(["mv", "best.pt", "new"], check=True)))
    assert (project / "new/best.pt").read_text() == "the real best.pt"


def test_downloads_stay_and_so_does_all_with_keep_files(project, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(project / "old"))
    os.mkdir("old/hub")
    on_rank_0(lambda _: [Path(f"old/{name}/weights.pt").write_text("new") for name in ("hub", "1")])
    assert [Path(f"old/{name}/weights.pt").read_text() for name in ("hub", "1")] == ["new", "the real old/1/weights.pt"]
    check(lambda: torch.save(1, f"{dist.get_rank()}.pt"), keep_files=True)
    assert torch.load(project / "1.pt") == 1

"""Whatever a checked script writes, by whatever means, it sees its own writes and no real file changes."""

import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from scenarios import (
    Net,
    train,
)
from torch.nn.parallel import DistributedDataParallel as DDP

from instep._checker.sandbox import kernel, sandbox
from instep._cli import main
from support.checking import check, inside, needs_root
from support.ranks import alone
from support.scripts import INSTEP, eventually, read_until, started, write

NOBODY = 65534


def contents(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        facts = path.stat()
        return facts.st_mode if path.is_dir() else (path.read_bytes(), facts.st_mode, facts.st_mtime_ns, facts.st_ino)

    return {path: describe(path) for path in root.rglob("*")}


def fill(root):
    project = root / "my project, run:1 é"
    for path in (*(project / name for name in ("last.pt", "log.txt", "old/1/weights.pt")), root / "elsewhere/best.pt"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"the real {path.name:20}")
    (project / "best.pt").symlink_to(root / "elsewhere/best.pt")
    (project / "out").symlink_to("../elsewhere")
    os.link(project / "last.pt", project / "ours.pt")
    with sqlite3.connect(project / "runs.db") as database:
        database.execute("create table runs (loss)")
    database.close()
    return project


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(project := fill(tmp_path))
    return project


def shell(command):
    return lambda: subprocess.run(command, shell=True, check=True)


WRITERS = [
    lambda: torch.save(torch.ones(3), "best.pt"),
    lambda: safetensors.torch.save_file({"x": torch.ones(3)}, "out/best.pt"),
    lambda: torch.from_file("ours.pt", shared=True, size=2).fill_(1),
    lambda: np.memmap("last.pt", mode="r+").fill(0),
    lambda: sqlite3.connect("runs.db", isolation_level=None).execute("insert into runs values (1)"),
    lambda: (Path("new.tmp").write_text("x" * 30), os.replace("new.tmp", "last.pt")),
    lambda: (os.chmod("log.txt", 0o600), os.utime("log.txt", (0, 0))),
    shell("echo more >> log.txt && cp log.txt ours.pt"),
    shell("mv old/1 old/2 && rm -rf old/2"),
]


def write_in_every_way(seed):
    for writer in random.Random(seed).sample(WRITERS, len(WRITERS)):
        writer()
    assert not os.path.exists("old/1") and "more" in Path("log.txt").read_text()


def on_rank_0(action, **options):
    def case():
        ddp = DDP(Net())
        action() if dist.get_rank() == 0 else None
        dist.barrier()
        assert os.path.exists("old/1") == (action is not write_then)
        train(ddp)

    return check(case, **options)


def write_then():
    write_in_every_way(0)


def test_the_ranks_share_their_writes_and_the_report_lists_them(project, capfd):
    before = contents(project.parent)
    status, result = on_rank_0(write_then)
    assert status == 0 and contents(project.parent) == before
    expected = [project / name for name in ("last.pt", "log.txt", "old/1", "ours.pt", "runs.db")]
    assert result["writes"] == list(map(str, [project.parent / "elsewhere/best.pt", *expected]))
    assert "Not written: last.pt, log.txt, old/1, ours.pt, runs.db, /" in capfd.readouterr().out


def test_with_keep_files_the_writes_are_real(project):
    assert on_rank_0(write_then, keep_files=True)[0] == 0 and not (project / "old/1").exists()


@needs_root
@pytest.mark.parametrize("user", [0, NOBODY])
@pytest.mark.parametrize("place", ["/tmp", "/dev/shm"])
@pytest.mark.parametrize("has_a_mount", [False, True])
def test_any_user_and_any_mounts(user, place, has_a_mount):
    def scenario(_):
        os.chdir(project)
        if has_a_mount:
            kernel.unshare_mounts()
            kernel.bind(root / "elsewhere", project / "data", is_writable=True)
        os.setgroups([]), os.setgid(user), os.setuid(user)
        kernel._call("prctl", 4, 1, 0, 0, 0)  # after `setuid`, a process may not write its own /proc until this
        with tempfile.TemporaryDirectory() as shared, sandbox.opened(shared, [str(root / "elsewhere")]) as box:
            inside(box, lambda: (write_in_every_way(user), Path("data/new").touch(), Path(shared, "real").touch()))
            inside(
                box,
                lambda: (
                    os.stat("data/new"),
                    os.write(os.open("/dev/null", os.O_WRONLY), b"x"),
                    1 / (os.getuid() == user),
                ),
            )
            assert os.listdir(shared) == ["real"] and str(project / "data/new") in box.writes()

    with tempfile.TemporaryDirectory(dir=place) as folder:
        os.chmod(folder, 0o755)  # and root's, like the folders above a user's own
        project = fill(root := Path(folder, "own"))
        (project / "data").mkdir()
        for path in (root, *root.rglob("*")):
            os.lchown(path, user, user)
        before = contents(root)
        alone(scenario)
        assert contents(root) == before


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGQUIT, marks=pytest.mark.slow)])
def test_a_kill_leaves_nothing_to_undo(number, project, tmp_path_factory):
    source = "import os, time\nopen('last.pt', 'w').close()\nos.write(1, b'%d written\\n' % os.getpid())\ntime.sleep(5)"
    script, before = write(tmp_path_factory.mktemp("script"), source), contents(project)
    with started([*INSTEP, "check", "-n", 1, script], TMPDIR=str(tmp_path_factory.mktemp("system"))) as process:
        rank = int(read_until(process, "written").split()[0])
        process.send_signal(number)
        process.wait(30)
        eventually(lambda: not Path(f"/proc/{rank}/cwd").exists())
    assert contents(project) == before


@pytest.mark.parametrize("answer", [None, "n", "y"])
def test_where_the_host_allows_no_namespace_the_script_does_not_run_unasked(answer, project, monkeypatch, capfd):
    def refuse():
        raise PermissionError(1, "unshare: Operation not permitted")

    monkeypatch.setattr(kernel, "unshare_mounts", refuse)
    monkeypatch.setattr("instep._cli.check._has_a_terminal", lambda: answer is not None)
    monkeypatch.setattr("builtins.input", lambda: answer)
    assert main(["check", "-n", "1", str(write(project, "open('ran', 'w').close()"))]) == 2
    first, second, *_ = capfd.readouterr().err.splitlines()
    assert "not permitted" in first and "--keep-files" in second and os.path.exists("ran") == (answer == "y")


@pytest.mark.slow
def test_a_trainer_with_a_tokenizer_leaves_the_users_checkpoint_alone(project):
    source = """
        import tokenizers, torch, transformers

        class Net(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).square().mean()}

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        options = transformers.TrainingArguments("run", save_steps=2, max_steps=4, per_device_train_batch_size=2)
        rows = [{"x": x} for x in torch.randn(32, 3, generator=torch.Generator().manual_seed(0))]
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        transformers.Trainer(Net(3, 1), options, torch.utils.data.default_collate, rows, processing_class=fast).train()
    """
    shutil.copytree("old", "run/checkpoint-2")
    shutil.copy("last.pt", "run/checkpoint-2/tokenizer.json")
    script, result = write(project, source), project.parent / "result.json"
    before = contents(project)
    with started([*INSTEP, "check", "--json", result, script]) as process:
        assert "clean" in (output := process.communicate(timeout=100)[0]), output
    assert contents(project) == before
    assert str(project / "run/checkpoint-2/tokenizer.json") in json.loads(result.read_text())["writes"]

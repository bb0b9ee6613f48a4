"""The sandbox among the mounts that clusters have, and what a check says when the sandbox may be in the way."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from instep._checker.probe.script import late_mounts
from instep._checker.sandbox import kernel, sandbox, tree
from support.checking import check, inside, needs_root
from support.ranks import alone
from support.scripts import INSTEP, finish, write

SHARED = 0x100000  # a mount whose changes reach its copies


def test_shared_memory_stays_in_memory_and_is_still_private():
    """An overlay gives the size of the file system that takes its writes."""
    size, name = shutil.disk_usage("/dev/shm").total, f"/dev/shm/instep-test-{os.getpid()}"
    with tempfile.TemporaryDirectory() as shared, sandbox.opened(shared, []) as box:
        inside(box, lambda: (Path(name).touch(), 1 / (shutil.disk_usage("/dev/shm").total == size)))
        assert box.writes() == [name] and not os.path.exists(name) and not box.uncovered()


@needs_root
def test_what_the_host_mounts_on_demand_shows_inside_and_is_named(tmp_path, monkeypatch):
    def scenario(_):
        kernel.unshare_mounts()
        kernel.in_memory(tmp_path, 1 << 20)
        kernel._call("mount", None, tmp_path, None, SHARED, None)
        (home := tmp_path / "home").mkdir()
        mounts = kernel.mounts
        monkeypatch.setattr(kernel, "mounts", lambda *table: mounts(*table) | {tmp_path: "autofs"})
        with tempfile.TemporaryDirectory() as shared, sandbox.opened(shared, []) as box:
            kernel.in_memory(home, 1 << 20)
            (home / "data").touch()
            inside(box, (home / "data").read_text)
            assert box.uncovered() == [str(home)]

    alone(scenario)


def test_the_script_cannot_write_to_a_folder_that_was_mounted_late(tmp_path, monkeypatch):
    def scenario(_):
        mounts = {Path("/"): "overlay", tmp_path: "autofs", tmp_path / "late": "nfs", tmp_path / "covered": "overlay"}
        monkeypatch.setattr(kernel, "mounts", lambda: mounts)
        late_mounts.install(lambda *_: None, "/nowhere")
        torch.save(0, tmp_path / "covered" / "last.pt")
        for change in (lambda: torch.save(0, saved), lambda: saved.write_text(""), saved.unlink):
            with pytest.raises(OSError, match="no private copy"):
                change()
        return saved.read_text()

    (tmp_path / "covered").mkdir()
    (saved := tmp_path / "late" / "last.pt").parent.mkdir()
    saved.write_text("weights")
    assert alone(scenario) == "weights"


@needs_root
@pytest.mark.parametrize("like", ["GPFS", "Lustre"])
def test_a_folder_that_fails_with_an_overlay_can_be_read_and_is_named(like, tmp_path, monkeypatch):
    overlay, can_read = kernel.overlay, tree._can_read

    def refuse(lower, *arguments):
        if Path(lower) == tmp_path:
            raise OSError(errno.EINVAL, "filesystem not supported")
        overlay(lower, *arguments)

    def scenario(_):
        kernel.unshare_mounts()
        kernel.in_memory(tmp_path, 1 << 20)
        os.chdir(tmp_path)
        Path("data").touch()
        if like == "Lustre":
            monkeypatch.setattr(kernel, "overlay", refuse)
        else:
            monkeypatch.setattr(
                tree, "_can_read", lambda at: can_read(at) and (at.name != "data" or at.parent == tmp_path)
            )
        result = check(lambda: (Path("data").read_text(), Path("last.pt").touch()), timeout=20)[1]
        assert f"{tmp_path} could take no overlay" in result["incomplete"] and "--keep-files" in result["incomplete"]
        assert os.listdir() == ["data"]

    alone(scenario)


def test_a_failure_with_real_files_is_not_put_down_to_the_sandbox():
    assert "--keep-files" not in check(lambda: os.stat("/nowhere"), timeout=20, keep_files=True)[1]["incomplete"]


def test_nor_is_a_mistake_in_the_code(tmp_path):
    output = finish([*INSTEP, "check", "-n", 1, write(tmp_path, "import torch; torch.nothing")], 2, limit=60)
    assert "the script failed" in output and "--keep-files" not in output

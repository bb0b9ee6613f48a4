"""`instep check` finds each fault on its line, and nothing in the corrected twin."""

import inspect
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from check_cases import CORRECT, FAULTS

from instep._check.findings import CAUSES
from instep._check.journal import SETTINGS
from instep._check.probe.summaries import summarise
from instep._cli import check as command
from instep._cli.prepare import install_probe
from support.scripts import INSTEP, eventually, finish, free_port, read_until, started, write

CODES = {"bypassed-wrapper", "untracked-parameter", "unsynced-step", "stale-optimizer", "replica-drift"}
CODES |= {"collective-mismatch", "unused-parameter", "sampler-epoch", "same-data", "checkpoint-prefix"}


@pytest.fixture
def check(monkeypatch, tmp_path):
    """The real command, probe and ranks. Only the launch differs: a fork saves five seconds of imports."""

    def check(case, timeout=60, steps=50):
        def rank_main(rank, store):
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
            torch.manual_seed(0)
            case()
            if dist.is_initialized():
                dist.destroy_process_group()

        def launch(request, folder, mark):
            os.environ[SETTINGS] = mark
            install_probe()
            store = tempfile.mktemp(dir=folder)
            torch.multiprocessing.start_processes(rank_main, (store,), 2, start_method="fork")

        monkeypatch.setattr(command, "_launch", launch)
        request = command.Request("", [], 2, steps, timeout, on_cpu=True, no_launch=False)
        status = command.check(request, tmp_path / "findings.json")
        assert not multiprocessing.active_children()
        return status, json.loads((tmp_path / "findings.json").read_text())

    return check


def marked(case):
    lines, first = inspect.getsourcelines(case)
    return [(mark[1], first + i) for i, line in enumerate(lines) if (mark := re.search(r"# <- (\S+)", line))]


def test_every_code_has_a_faulty_script():
    assert {code for case, _ in FAULTS.values() for code, _ in marked(case)} == CODES
    assert {cause.code for cause in CAUSES.values()} == CODES


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_once_on_its_line(check, name):
    case, parameters = FAULTS[name]
    status, result = check(lambda: case(True), timeout=6 if name == "rank_that_sleeps" else 60)
    assert [(finding["code"], finding["line"]) for finding in result["findings"]] == marked(case), result
    (finding,) = result["findings"]
    assert status == 1 and finding.keys() == {"code", "file", "line", "ranks", "parameters", "message", "fix"}
    assert finding["file"] == inspect.getfile(case) and sorted(finding["parameters"]) == sorted(parameters)
    assert finding["ranks"] == ([1] if name in ("bypass_on_one_rank", "unused_on_one_rank") else [0, 1])
    assert "checker failed" not in result.get("incomplete", "")
    assert ("timed out" in result.get("incomplete", "")) == (name == "rank_that_sleeps")


@pytest.mark.parametrize("name", [*FAULTS, *CORRECT])
def test_correct_code_is_clean(check, name):
    case = CORRECT.get(name) or (lambda: FAULTS[name][0](False))
    assert check(case) == (0, {"version": 1, "findings": []})


def test_ranks_that_have_joined_do_not_hold_up_the_last_step(check):
    assert check(CORRECT["join_in_every_epoch"], steps=4) == (0, {"version": 1, "findings": []})


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        (lambda: 1 / dist.get_rank() and dist.barrier(), "failed"),
        (lambda: dist.barrier() if dist.get_rank() else os._exit(5), "failed"),
        (signal.pause, "timed out"),
    ],
)
def test_a_run_cut_short_is_never_clean_and_keeps_its_findings(check, then, reason):
    case, _ = FAULTS["prefix"]
    status, result = check(lambda: (case(False), then()), timeout=4)
    assert (status, result["findings"]) == (2, []) and reason in result["incomplete"]
    status, result = check(lambda: (case(True), then()), timeout=4)
    assert (status, [finding["code"] for finding in result["findings"]]) == (1, ["checkpoint-prefix"])


def test_a_script_with_nothing_to_compare_is_not_clean(check):
    def trains_alone():
        dist.destroy_process_group()
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()

    for case, reason in ((dist.barrier, "took no step"), (trains_alone, "without a process group")):
        status, result = check(case)
        assert status == 2 and reason in result["incomplete"]


@pytest.mark.parametrize("size", [1, 100, 100_000])
def test_a_sketch_keeps_the_distance(size):
    first, change = torch.randn(2, size, generator=torch.Generator().manual_seed(size))
    sketches = [torch.tensor(summarise(tensor)["sketch"]) for tensor in (first, first + change + 1)]
    assert 0.5 < sketches[0].dist(sketches[1]) / (change + 1).norm() < 1.6


FOR_GPUS = """
    import os, subprocess, sys
    import torch, torch.distributed as dist, torch.multiprocessing as mp
    from torch.nn.parallel import DistributedDataParallel as DDP

    def main(rank):
        dist.init_process_group("nccl", rank=rank, world_size=2)
        helper = subprocess.Popen(["sleep", "100"], start_new_session=True)
        os.write(1, f"pids {os.getpid()} {helper.pid}\\n".encode())
        ddp = DDP(torch.nn.Linear(3, 3).to(rank), device_ids=[rank])
        optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
        for step in range(10**9):
            os.write(1, f"step {step};\\n".encode())
            ddp.module(torch.randn(4, 3).cuda()).sum().backward()  # [red]kept[/bold]
            optimizer.step()

    if __name__ == "__main__":
        main(int(os.environ["RANK"])) if "RANK" in os.environ else mp.spawn(main, nprocs=torch.cuda.device_count())
"""


def is_over(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("options", [[], pytest.param(["--no-launch"], marks=pytest.mark.slow)])
def test_the_command_checks_a_gpu_script_on_the_cpu_and_stops_it(tmp_path, options):
    write(tmp_path, FOR_GPUS)
    arguments = ["check", "--cpu", "--steps", 4, "--json", "out.json", *options, "train.py", "--steps", "9"]
    output = finish([*INSTEP, *arguments], 1, cwd=tmp_path, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    for phrase in ("running on the CPU", "bypassed-wrapper  train.py:14", "# [red]kept[/bold]", "apart", "run cures"):
        assert output.count(phrase) >= 1, output
    assert (
        "\x1b" not in output and "Traceback" not in output and output.count("step 3;") == 2 and "step 4;" not in output
    )
    assert all(is_over(pid) for pair in re.findall(r"pids (\d+) (\d+)", output) for pid in pair)
    assert Path(json.loads((tmp_path / "out.json").read_text())["findings"][0]["file"]) == tmp_path / "train.py"


def test_ctrl_c_ends_the_ranks_and_keeps_the_findings(tmp_path):
    with started([*INSTEP, "check", "--cpu", "--steps", 10**9, write(tmp_path, FOR_GPUS)]) as process:
        pids = read_until(process, "pids").split()[1:]
        read_until(process, "step 20;")
        process.send_signal(signal.SIGINT)
        output = process.stdout.read()
        assert process.wait(30) == 1 and "interrupted" in output
    eventually(lambda: all(map(is_over, pids)))


def test_a_rank_that_exits_with_a_status_is_a_crash_and_no_mismatch(tmp_path):
    source = "import sys, torch.distributed as d; d.init_process_group(); d.barrier(); "
    script = write(tmp_path, source + "d.barrier() if d.get_rank() else sys.exit(3)")
    assert "could not check: the script failed" in finish([sys.executable, "-m", "instep", "check", script], 2)

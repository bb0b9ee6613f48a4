"""The command itself, with real interpreters: launches, the user's files, and how it ends."""

import json
import re
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from support.scripts import INSTEP, eventually, finish, read_until, reserve_port, started, write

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
    output = finish([*INSTEP, *arguments], 1, cwd=tmp_path, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(reserve_port()))
    for phrase in ("running on the CPU", "bypassed-wrapper  train.py:14", "# [red]kept[/bold]", "apart", "run cures"):
        assert output.count(phrase) >= 1, output
    assert (
        "\x1b" not in output and "Traceback" not in output and output.count("step 3;") == 2 and "step 4;" not in output
    )
    assert all(is_over(pid) for pair in re.findall(r"pids (\d+) (\d+)", output) for pid in pair)
    assert Path(json.loads((tmp_path / "out.json").read_text())["findings"][0]["file"]) == tmp_path / "train.py"


def test_the_port_for_the_ranks_is_held_until_their_store_listens_on_it():
    address = "127.0.0.1", reserve_port()
    with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
        stranger.bind(address)
    socket.create_server(address).close()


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


SPAWNS = """
    import os, sys
    import torch, torch.distributed as dist, torch.multiprocessing as mp

    def main(rank, size):
        accelerator = torch.accelerator.current_accelerator()
        torch.accelerator.set_device_index(rank)
        dist.init_process_group(dist.get_default_backend_for_device(accelerator), rank=rank, world_size=size)
        device = torch.device(accelerator.type, torch.accelerator.current_device_index())
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3).to(device), device_ids=[rank])
        optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
        for step in range(100):
            ddp(torch.full((2, 3), rank + step / 100, device=device)).square().mean().backward()
            optimizer.step()

    if __name__ == "__main__":
        has_gpus = torch.cuda.is_available()
        if not torch.accelerator.is_available() or not has_gpus:
            print("This needs GPUs.")
            sys.exit(1)
        with open("runs.txt", "a") as log:
            log.write("started")
        mp.spawn(main, (torch.cuda.device_count(),), torch.cuda.device_count())
"""


@pytest.mark.slow
def test_a_script_with_guards_that_spawns_its_ranks_is_checked_as_typed_without_torch_in_the_command(tmp_path):
    script = write(tmp_path, SPAWNS)
    command = "import sys; from instep._cli import main; print('status', main(), 'torch' in sys.modules)"
    output = finish([sys.executable, "-c", command, "check", "--cpu", "--steps", 5, script], cwd=tmp_path)
    for phrase in ("starts its own ranks", " of 5, after ", "clean, in 5 optimizer steps on 2 ranks", "status 0 False"):
        assert phrase in output, output
    assert list(tmp_path.iterdir()) == [script]


DATA = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    samples = [{"x": x, "labels": x.sum().view(1)} for x in torch.randn(256, 3)]

    class Net(nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}
"""
# Each is what first imports torch.
FIRST_LINES = {
    "accelerate": "    import accelerate",
    "transformers": "    from transformers import TrainingArguments, Trainer",
    "lightning": "    import lightning",
}
FRAMEWORKS = {
    "accelerate": """
    accelerator, net = accelerate.Accelerator(gradient_accumulation_steps=2), Net(3, 1)
    loader = torch.utils.data.DataLoader(samples, 4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(net, torch.optim.Adam(net.parameters()), loader)
    for step, batch in enumerate(loader):
        with accelerator.accumulate(model):
            accelerator.backward((model if step < 8 else net)(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state("state")
    """,
    "transformers": """
    options = TrainingArguments("out", bf16=True, ddp_backend="nccl", save_steps=1, save_total_limit=1)
    Trainer(Net(3, 1), options, train_dataset=samples).train()
    """,
    "lightning": """
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(3, 1)

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="gpu", devices=[0, 1, 2, 3], max_epochs=9, gradient_clip_val=0.1)
    trainer.fit(Module(), torch.utils.data.DataLoader(samples, 32, shuffle=True))
    """,
}


@pytest.mark.parametrize("name", ["accelerate", pytest.param("transformers", marks=pytest.mark.slow), "lightning"])
@pytest.mark.slow
def test_frameworks_use_ddp_unaided_and_leave_no_checkpoint(tmp_path, name):
    script, bypasses = write(tmp_path, FIRST_LINES[name] + DATA + FRAMEWORKS[name]), name == "accelerate"
    finish([*INSTEP, "check", "--cpu", "--steps", 6, "--json", "out.json", script], int(bypasses), cwd=tmp_path)
    result = json.loads((tmp_path / "out.json").read_text())
    assert [finding["code"] for finding in result["findings"]] == ["bypassed-wrapper"] * bypasses
    assert result["evidence"]["reductions"]["ddp"] >= 4 and len(result["evidence"]["averaged"]) == 2
    assert not result["notes"] and sorted(path.name for path in tmp_path.iterdir()) == ["out.json", "train.py"]


SHARDS = """
    import os, torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler
    {imports}
    local_rank, rows = int(os.environ["LOCAL_RANK"]), torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    {start}
    sampler = DistributedSampler(rows, {rank})
    model, loader = {wrap}
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""
BY_HAND = {
    "imports": "",
    "start": "dist.init_process_group('gloo')",
    "wrap": "torch.nn.parallel.DistributedDataParallel(model), DataLoader(rows, 4, sampler=sampler)",
}
PREPARED = {
    "imports": "import accelerate",
    "start": "accelerator = accelerate.Accelerator()",
    "wrap": "accelerator.prepare(model, DataLoader(rows, 4, sampler=sampler))",
}


@pytest.mark.parametrize(
    ("way", "rank", "code"),
    [
        (BY_HAND, "rank=local_rank", "same-data"),
        pytest.param(BY_HAND, "rank=dist.get_rank()", None, marks=pytest.mark.slow),
        pytest.param(PREPARED, "", "lost-samples", marks=pytest.mark.slow),
    ],
)
def test_shards_that_go_wrong_on_two_hosts_or_under_a_framework(way, rank, code, tmp_path):
    script = write(tmp_path, SHARDS.format(rank=rank, **way))
    output = finish([*INSTEP, "check", "--json", "out.json", script], int(bool(code)), cwd=tmp_path)
    findings = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert [(each["code"], each["line"]) for each in findings] == [(code, 9)] * bool(code), output
    assert ("only when the ranks are on two hosts" in output) == (code == "same-data")

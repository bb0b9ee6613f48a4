"""Times a small script on 2 ranks, from the command to the end of its first optimizer step."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import instep

STOCK_SCRIPT = """
import os, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer, dataset = torch.optim.AdamW(model.parameters()), TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
for x, y in DataLoader(dataset, 32, sampler=DistributedSampler(dataset)):
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
if dist.get_rank() == 0:
    print(time.time(), flush=True)
dist.barrier()
os._exit(0)  # a Gloo thread that is still at work when Python ends would abort the process
"""
INSTEP_SCRIPT = """
import time, torch, instep
from torch.utils.data import TensorDataset

job = instep.init(seed=0)
model = instep.replicate(torch.nn.Linear(8, 1))
optimizer, dataset = torch.optim.AdamW(model.parameters()), TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
for batch in instep.Batches(dataset, 64, parts=2, shuffle=True):
    batch.backward(lambda x, y: torch.nn.functional.mse_loss(model(x), y))
    optimizer.step()
job.print(time.time())
"""
TORCHRUN = ("torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
WAYS = {
    "`torchrun`, stock DDP": (TORCHRUN, STOCK_SCRIPT),
    "`instep run`, the same script": (("instep", "run", "-n", "2"), STOCK_SCRIPT),
    "`torchrun`, a script with `replicate` and `Batches`": (TORCHRUN, INSTEP_SCRIPT),
}


def seconds_to_first_step(launcher, script):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.py")
        path.write_text(script)
        start = time.time()
        done = subprocess.run([sys.executable, "-m", *launcher, path], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.split()[-1]) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    turns = parser.parse_args().turns
    # As pip does when it installs a package. A checkout may have no bytecode, and torch has.
    compileall.compile_dir(Path(instep.__file__).parent, quiet=1)
    # The ways alternate, since the machine's speed wanders.
    by_turn = [[seconds_to_first_step(*way) for way in WAYS.values()] for _ in range(turns)]
    print("| | Median, s | Shortest | Longest |\n" + "| --- " * 4 + "|")
    for name, times in zip(WAYS, zip(*by_turn, strict=True), strict=True):
        print(f"| {name} | {statistics.median(times):.2f} | {min(times):.2f} | {max(times):.2f} |")


if __name__ == "__main__":
    main()

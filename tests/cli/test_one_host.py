"""A job on one host listens on loopback alone, handles SIGUSR1, and says whom it waits for at the start."""

import ipaddress
import signal
import sys

import namespaces
import pytest
import torch

from support import scripts

pytestmark = pytest.mark.devices("cpu")
WAITS_FOR_A_SIGNAL = """
    import time, torch, instep

    def main():
        job = instep.init()
        model = instep.replicate(torch.nn.Linear(2, 2))
        batches = instep.Batches(torch.ones(4, 2), 4)
        instep.load("run.pt", missing_ok=True, model=model, batches=batches)
        job.stop_requested()
        job.print("ready")
        while not job.stop_requested():
            time.sleep(0.05)
        instep.save("run.pt", model=model, batches=batches)
"""
STOCK = """
    import os, time, torch, torch.distributed as dist

    def main(rank):
        os.environ.setdefault("MASTER_ADDR", "localhost"), os.environ.setdefault("MASTER_PORT", "29511")
        dist.init_process_group("gloo", rank=rank, world_size=2)
        dist.barrier()
        print("ready", flush=True)
        time.sleep(100)

    if __name__ == "__main__":
        main(int(os.environ["RANK"])) if "RANK" in os.environ else torch.multiprocessing.spawn(main, nprocs=2)
"""
RUN = [*scripts.INSTEP, "run", "-n", 2]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("command", "source"),
    [
        (RUN, WAITS_FOR_A_SIGNAL + "    main()"),
        pytest.param([*RUN, "--master-port=29512"], STOCK, marks=slow),
        pytest.param([*RUN, "--survive", "--master-addr=127.0.0.1"], WAITS_FOR_A_SIGNAL + "    main()", marks=slow),
        pytest.param([*scripts.INSTEP, "run", "--no-launch"], STOCK, marks=slow),
        pytest.param([*scripts.INSTEP, "check", "--keep-files"], STOCK, marks=slow),
        pytest.param([sys.executable], WAITS_FOR_A_SIGNAL + "    instep.launch(main, 2)", marks=slow),
    ],
    ids=["run", "port", "survive", "spawn", "check", "launch"],
)
def test_it_listens_on_loopback_alone_and_saves_on_sigusr1(command, source, tmp_path):
    if not namespaces.available():
        pytest.skip("cannot make network namespaces here")
    command = [*command, scripts.write(tmp_path, source)]
    with namespaces.Hosts() as network, scripts.started([*network.inside(0), *command], tmp_path) as job:
        scripts.read_until(job, "ready")
        addresses = scripts.listening(job.pid)
        assert len(addresses) >= 3 and all(ipaddress.ip_address(each).is_loopback for each in addresses), addresses
        if "run" in command and source != STOCK:
            job.send_signal(signal.SIGUSR1)
            output = job.communicate(timeout=30)[0]
            assert job.returncode == 0 and "model" in torch.load(tmp_path / "run.pt"), output


@pytest.mark.parametrize(
    ("rank", "text"), [(0, "ranks 1-3 did not arrive"), pytest.param(2, "rank 0 to open the store", marks=slow)]
)
def test_a_wait_at_the_start_says_for_whom_and_where(rank, text, tmp_path):
    source = "import instep._utils.long_waits as waits, instep\nwaits.LOG_START_AFTER_S = 0.3\ninstep.init()"
    step = {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "127.0.0.1"}
    port = str(scripts.reserve_port())
    with scripts.started([sys.executable, scripts.write(tmp_path, source)], MASTER_PORT=port, **step) as task:
        line = scripts.read_until(task, "instep: waiting")
    assert text in line and f"127.0.0.1:{port}" in line

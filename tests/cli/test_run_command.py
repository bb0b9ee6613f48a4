"""`instep run` is torchrun with the patch applied in every rank."""

import importlib.metadata
import re
import signal

import psutil
import pytest
import torch

from instep._cli import main
from support.scripts import INSTEP, eventually, finish, on_loopback, read_until, reserve_port, started, write

BYPASS = """
    import os, sys
    import torch, torch.distributed as dist, torch.multiprocessing as mp
    from torch.nn.parallel import DistributedDataParallel as DDP

    class Net(torch.nn.Linear):
        def feature_extractor(self, x):
            return self(x).tanh()

    def train(model, call, ranks):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad()
            call(torch.cat([torch.full((2, 3), rank + step / 3) for rank in ranks])).square().mean().backward()
            optimizer.step()
        return model.weight

    def main(rank, size):
        torch.manual_seed(0)
        alone = Net(3, 2)
        dist.init_process_group("gloo", rank=rank, world_size=size)
        torch.manual_seed(0)
        ddp = DDP(Net(3, 2))
        weight = train(ddp.module, ddp.module.feature_extractor, [rank])
        torch.testing.assert_close(weight, train(alone, alone.feature_extractor, range(size)))
        os.write(1, f"rank {rank} of {size} is right, given {sys.argv[1:]}\\n".encode())

    if __name__ == "__main__":
        if "RANK" in os.environ:
            main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        else:
            mp.spawn(main, (2,), nprocs=2)
"""


@pytest.mark.slow
def test_drift_ends_the_job_unless_the_command_says_otherwise(tmp_path):
    source = BYPASS.replace("        weight = train(", "        ddp.module.bias.data += rank\n        weight = train(")
    command = [*on_loopback(), write(tmp_path, source.replace("torch.testing.assert_close", "print"))]
    assert "DriftError" in finish([*INSTEP, "run", *command], status=1)
    assert "Training goes on" in finish([*INSTEP, "run", "--on-drift=warn", *command])


def test_a_script_for_gpus_that_bypasses_its_wrapper_trains_correctly_on_the_cpu(tmp_path):
    source = BYPASS.replace('"gloo"', '"nccl"').replace("DDP(Net(3, 2))", "DDP(Net(3, 2).cuda(rank), [rank])")
    source = source.replace("range(size)", "range(torch.cuda.device_count())")
    output = finish([*INSTEP, "run", "-n", 3, "--cpu", *on_loopback(), write(tmp_path, source), "-n", "7", "--version"])
    assert all(f"rank {rank} of 3 is right, given ['-n', '7', '--version']" in output for rank in range(3))
    assert re.findall(r"instep: patched .*", output) == [
        "instep: patched DistributedDataParallel, first used at train.py:23 on 3 ranks."
    ]


@pytest.mark.slow
def test_ranks_that_the_script_starts_are_patched_and_its_sitecustomize_runs(tmp_path):
    write(tmp_path, "import os; os.write(1, b'own start-up\\n')", "sitecustomize.py")
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port()), "PYTHONPATH": str(tmp_path)}
    output = finish([*INSTEP, "run", "--no-launch", write(tmp_path, BYPASS)], **variables)
    assert output.count("of 2 is right") == 2 and output.count("own start-up") >= 4
    assert output.count("instep: patched") == 1


@pytest.mark.slow
def test_a_script_that_starts_its_own_ranks_is_started_again_without_the_commands(tmp_path):
    script = write(tmp_path, BYPASS.replace('"RANK" in os.environ', "False"))
    output = finish([*INSTEP, "run", "-n", 2, *on_loopback(), script])
    assert output.count("of 2 is right") == 2 and output.count("starts its own ranks") == 1 and "Error" not in output


@pytest.mark.slow
def test_a_failed_rank_fails_the_command_and_torch_is_not_imported_for_it(tmp_path):
    script = write(tmp_path, "import os, sys; print(os.environ['WORLD_SIZE'], 'torch' in sys.modules); sys.exit(3)")
    output = finish([*INSTEP, "run", *on_loopback(), script], status=1)
    assert f"{torch.cuda.device_count() or 2} False" in output and "ChildFailedError" in output
    finish([*INSTEP, "run", "--no-launch", script], status=3, WORLD_SIZE="1")


def test_a_signal_ends_the_ranks(tmp_path):
    script = write(tmp_path, "import time; print('up'); time.sleep(100)")
    with started([*INSTEP, "run", "-n", 1, *on_loopback(), script]) as process:
        read_until(process, "up")
        (rank,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) != 0
        eventually(lambda: not rank.is_running())


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (["--version"], 0, f"instep {importlib.metadata.version('instep')}"),
        (["--help"], 0, "check"),
        (["run", "--help"], 0, "--max-restarts"),
        (["check", "--help"], 0, "exit status"),
        ([], 2, "COMMAND"),
        (["run", "--no-launch", "-n", "2", "train.py"], 2, "-n has no effect"),
        (["check", "absent.py"], 2, "no script at absent.py"),
        (["check", "--steps", "0", __file__], 2, "not a positive number"),
        (["check", "--json", "/absent/out.json", __file__], 2, "cannot write"),
    ],
)
def test_help_and_bad_arguments(arguments, status, phrase, capsys):
    with pytest.raises(SystemExit) as exit_:
        main(arguments)
    assert exit_.value.code == status and phrase in "".join(capsys.readouterr())

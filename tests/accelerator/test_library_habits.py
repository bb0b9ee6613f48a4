"""What instep does about habits of NCCL, CUDA and MPS that the simulator lacks. These tests see only instep's side."""

import os

import pytest
import torch
import torch.distributed as dist

import instep
from instep._cli.ranks import reserve_port
from instep._tensors.upload import upload
from instep._transport.c10d import ordered_sum
from support import platforms
from support.in_parts import batches_of, fit_loss
from support.ranks import error, net, run

DUMP = "TORCH_NCCL_DUMP_ON_TIMEOUT"


@pytest.mark.parametrize("chosen", [None, "1"])
def test_the_default_group_does_not_poll_for_dump_signals_unless_the_user_asks(chosen):
    port = str(reserve_port())

    def scenario(job):
        dist.destroy_process_group()
        os.environ.pop(DUMP, None)
        os.environ.update(RANK=str(job.rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        os.environ.update({DUMP: chosen} if chosen else {})
        seen, start = [], dist.init_process_group
        dist.init_process_group = lambda *args, **options: seen.append(os.getenv(DUMP)) or start(*args, **options)
        instep.init()
        return seen, os.getenv(DUMP)

    assert run(scenario) == [([chosen or "0"], chosen)] * 2


@pytest.mark.devices("sim")
@pytest.mark.parametrize("bitwise", [False, True])
def test_torchs_cache_is_emptied_once_just_before_the_first_all_to_all(bitwise):
    def scenario(job):
        torch.use_deterministic_algorithms(True)
        ordered_sum.HAVE_ALL_TO_ALL.add("simccl")
        model, launches_before = job.replicate(net(64)), []
        torch.sim.empty_cache = lambda: launches_before.append(len(platforms.current.launches()))
        fit_loss(model, batches_of(job, bitwise=bitwise), lambda x: error(model(x)))
        return launches_before, [what for _, what in platforms.current.launches()]

    for launches_before, launches in run(scenario):
        assert launches_before == ([launches.index("all-to-all")] if bitwise else [])


@pytest.mark.parametrize(("device", "blocks"), [("mps", True), ("cuda", False)])
def test_the_copy_of_a_temporary_tensor_blocks_on_mps(device, blocks):
    class Source:
        def to(self, device, non_blocking):
            return device.type, not non_blocking

    assert upload(Source(), torch.device(device)) == (device, blocks)

"""Scenarios for any device, under torchrun: on_device.py DEVICE BACKEND. Each rank makes its own reference."""

import contextlib
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from ranks import Job, data, error, net, sgd, words
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from instep._engine import checksum
from instep._transport.group import GroupTransport
from instep._transport.rendezvous import Rendezvous
from instep._transport.waiting import Waiter

SMALL_BUCKETS = {"bucket_cap_mb": 1e-4}
LIKE_ONE_PROCESS, ON_RANKS = [], []


@LIKE_ONE_PROCESS.append
def own_methods_and_changing_paths(job, device):
    model = job.replicate(nn.ModuleList(net() for _ in range(3)).to(device), **SMALL_BUCKETS)

    def loss_of(rank, step):
        return error(model[1 + (step > 5 and rank % 2)](model[0](data(rank, step).to(device))))

    return job.train(model, loss_of, 9)


@LIKE_ONE_PROCESS.append
def a_slow_branch_on_a_side_stream(job, device):
    model, backend = job.replicate(nn.ModuleList([net(), net()]).to(device)), torch.get_device_module(device)
    side = backend.Stream()

    def dawdle(gradient):
        if device.type == "cuda":
            torch.cuda._sleep(50_000_000)

    def loss_of(rank, step):
        x = data(rank, step).to(device)
        first = error(model[0](x))
        side.wait_stream(backend.current_stream())
        with backend.stream(side):
            second = error(model[1](x))
            second.register_hook(dawdle)
        backend.synchronize()
        return first + second

    return job.train(model, loss_of, 6)


@LIKE_ONE_PROCESS.append
def scaler_overflow_clipping_and_fused_adam(job, device):
    model = job.replicate(net().to(device), **SMALL_BUCKETS)
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler(device.type)
    for step in range(6):
        optimizer.zero_grad()
        loss = job.mean(lambda r: error(model(data(r, step).to(device))) * (torch.inf if (r, step) == (0, 3) else 1))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    return model


@LIKE_ONE_PROCESS.append
def sync_batch_norm_in_channels_last(job, device):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(device, memory_format=torch.channels_last)
    model = model if job.is_reference else job.replicate(instep.SyncBatchNorm.convert_sync_batchnorm(model))
    optimizer = sgd(model)
    for step in range(5):
        optimizer.zero_grad()
        images = torch.cat([data(r, step, 0 if (r, step) == (1, 3) else 2 + r, 3, 4, 4) for r in job.ranks])
        total = model(images.to(device, memory_format=torch.channels_last)).sin().sum()
        (total / len(images) if job.is_reference else instep.global_mean(total, len(images))).div(10).backward()
        optimizer.step()
    return model


@LIKE_ONE_PROCESS.append
def a_sparse_table_on_the_cpu_and_a_shared_checkpointed_block(job, device):
    tables = [nn.Embedding(9, 3, sparse=True), nn.Embedding(9, 3, sparse=True).to(device)]
    model = job.replicate(nn.ModuleList([nn.Linear(3, 3), net().to(device), *tables]), **SMALL_BUCKETS)

    def loss_of(rank, step):
        x = model[0](model[2](words(rank, step))).to(device) + model[3](words(rank, step).to(device))
        return error(checkpoint(model[1], checkpoint(model[1], x, use_reentrant=True), use_reentrant=True))

    return job.train(model, loss_of, 6, torch.optim.SGD(model.parameters(), 0.1))


@LIKE_ONE_PROCESS.append
def the_drop_in_moves_its_inputs(job, device):
    model, device_ids = net().to(device), [device] if device.type == "cuda" else None
    if job.is_reference:
        return job.train(model, lambda rank, step: error(model(data(rank, step).to(device))))
    return job.train(instep.DistributedDataParallel(job.scramble(model), device_ids)).module


@LIKE_ONE_PROCESS.append
def data_parallel_splits_own_methods(job, device):
    model = net().to(device)
    other = torch.device("cuda", (device.index + 1) % torch.cuda.device_count()) if device.type == "cuda" else device
    call = model if job.is_reference else instep.DataParallel(model, [device, other])
    return job.train(model, lambda rank, step: error(call(data(0, step).to(device))))


@LIKE_ONE_PROCESS.append
def a_failed_backward_with_buckets_in_flight(job, device):
    model = job.replicate(net().to(device), **SMALL_BUCKETS)
    job.train(model, lambda rank, step: error(model(data(rank, step).to(device))))
    if not job.is_reference:
        hidden = model[0](data(job.rank, 0).to(device))
        hidden.register_hook(lambda gradient: gradient * (1 / job.rank))
        with pytest.raises(instep.PeerError if job.rank else ZeroDivisionError):
            error(model[2](hidden)).backward()
    return job.train(model, lambda rank, step: error(model(data(rank, step).to(device))))


@ON_RANKS.append
def half_precision_gives_equal_replicas_and_a_flipped_bit_is_found(job, device):
    model = job.replicate(net().to(device, torch.float32))

    def loss_of(rank, step):
        with torch.autocast(device.type, torch.bfloat16):
            return error(model(data(rank, step).to(device, torch.float32)))

    instep.verify(job.train(model, loss_of))
    if job.size > 1:
        model[0].weight.data.view(torch.int32)[1, 1] ^= job.rank
        with pytest.raises(instep.DriftError, match=r"0\.weight"):
            job.train(model, loss_of, 100, torch.optim.SGD(model.parameters(), 0))


@ON_RANKS.append
def a_steady_step_does_not_wait_for_the_device(job, device):
    model, x = job.replicate(net().to(device), **SMALL_BUCKETS), data(job.rank, 0).to(device)
    optimizer = sgd(model)
    job.train(model, lambda *_: error(model(x)), 90, optimizer)
    with contextlib.ExitStack() as stack:
        if dist.get_backend() == "nccl":  # Gloo itself copies through the host
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        job.train(model, lambda *_: error(model(x)), 90, optimizer)
    instep.verify(model)


@ON_RANKS.append
def the_group_transport_by_itself(job, device):
    """With one GPU this is the only way to NCCL, since the engine sends nothing when it is alone."""
    names, group = list(range(job.size)), dist.group.WORLD
    meeting = Rendezvous(group.get_group_store(), job.rank, names, 30)
    meeting.gather("started", None)
    transport = GroupTransport(group, names, meeting, Waiter(job.rank, 30))
    shapes, mean = [torch.Size([3, 2]), torch.Size([1 << 21])], (job.size + 1) / 2
    first, second = ([torch.full(shape, 1.0 + job.rank, device=device) for shape in shapes] for _ in range(2))
    transport.averager(shapes, first[0].dtype, device)(first)
    bucket = transport.bucket(shapes, first[0].dtype, device)
    bucket.start(second)
    bucket.finish(second)
    assert all((tensor == mean).all() for tensor in first + second)
    own = torch.tensor([job.rank, 7], device=device)
    assert transport.all_gather(own).tolist() == [[rank, 7] for rank in names]
    transport.broadcast([own], 0)
    assert own.tolist() == [0, 7]
    pieces = [first[1].view(torch.uint8)]
    assert int(checksum.weighted_sum(pieces)) == int(checksum.weighted_sum([pieces[0].cpu()]))
    dist.barrier()
    transport.close()


def main(kind, backend):
    warnings.simplefilter("error", instep.InstepWarning)
    device = torch.device("cpu")
    if kind == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    torch.set_default_dtype(torch.float64)
    job = Job(dist.get_rank(), dist.get_world_size())
    for scenario in LIKE_ONE_PROCESS:
        states = []
        for side in (job, Job(None, job.size)):
            torch.manual_seed(0)
            states.append(scenario(side, device).state_dict())
        torch.testing.assert_close(*states, msg=lambda text: f"{scenario.__name__}: {text}")
    for scenario in ON_RANKS:
        scenario(job, device)
    print(f"rank {job.rank} passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

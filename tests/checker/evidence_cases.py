"""Stock DDP scripts whose faults show in the samples, the devices or the files that each rank uses."""

import os
import time

import torch
import torch.distributed as dist
from scenarios import (
    BODY,
    HEAD,
    Net,
    correct,
    fault,
    mean_of_ranks,
    noted,
    one_epoch,
    samples,
    split,
    step,
    train,
    wrapped,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, WeightedRandomSampler

from support.ranks import data, error


@fault("never read")
def sharded_twice(faulty):
    own = Subset(samples(), range(dist.get_rank(), 256, 2))
    sampler = DistributedSampler(own, shuffle=False) if faulty else None  # <- lost-samples
    one_epoch(*wrapped(), DataLoader(own, 2, sampler=sampler))


@fault("one shard")
def a_sampler_that_is_told_one_rank(faulty):
    sampler = DistributedSampler(samples(), rank=0 if faulty else None)  # <- same-data
    one_epoch(*wrapped(), DataLoader(samples(), 2, sampler=sampler))


class Stream(IterableDataset):
    def __init__(self, splits, rows=None):
        self.splits, self.rows = splits, (samples().tensors[0] if rows is None else rows)[dist.get_rank() :: 2]

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return zip(self.rows[worker.id :: worker.num_workers] if self.splits else self.rows)


@fault("each worker")
def a_stream_that_both_workers_read(faulty):
    loader = DataLoader(Stream(splits=not faulty), 4, num_workers=2)  # <- same-data
    one_epoch(*wrapped(), loader)


@correct
def a_stream_with_few_values_and_a_draw_with_replacement():
    torch.manual_seed(dist.get_rank())
    ddp, optimizer = wrapped()
    one_epoch(ddp, optimizer, DataLoader(Stream(True, torch.randint(2, (160, 3)).float()), 8, num_workers=2))
    for (x,) in DataLoader(samples(), 8, sampler=WeightedRandomSampler(torch.rand(256), 80)):
        step(ddp, optimizer, x)


@fault("one noise")
def the_same_diffusion_noise(faulty):
    ddp, optimizer = wrapped()
    torch.manual_seed(7 if faulty else 7 + dist.get_rank())  # <- same-noise
    for (x,) in DataLoader(samples(), 8, sampler=DistributedSampler(samples())):
        step(ddp, optimizer, 0.1 * x + torch.randn_like(x))


def validating(finish):
    (ddp, optimizer), (training, held_out) = wrapped(), split()
    for _ in range(2):
        one_epoch(ddp, optimizer, training)
        finish(ddp, held_out)


@fault("own shard")
def a_validation_that_is_never_reduced(faulty):
    def validate(ddp, held_out):
        total = torch.zeros(())
        for (x,) in held_out:  # <- unreduced-metric
            with torch.no_grad():
                total += error(ddp(x))
        dist.barrier() if faulty else mean_of_ranks(total)

    validating(validate)


@correct
def predictions_that_each_rank_writes_or_that_are_gathered():
    validating(lambda ddp, held_out: torch.save([ddp.module(x) for (x,) in held_out], f"{dist.get_rank()}.pt"))
    validating(lambda ddp, held_out: dist.all_gather_object([None] * 2, [len(x) for (x,) in held_out]))


@fault("one device")
def no_set_device(faulty):
    if not faulty:
        torch.cuda.set_device(torch.device("cuda", dist.get_rank()))
    device = torch.device("cuda")  # <- same-device
    train(DDP(Net().to(device).cuda()))


@correct
def a_device_that_is_named_before_it_is_set():
    device = torch.device("cuda")
    torch.cuda.set_device(dist.get_rank())
    train(DDP(Net().to(device).to(torch.cuda.current_device())))


@fault("one file")
def every_rank_saves(faulty):
    train(ddp := DDP(Net()))
    if faulty or dist.get_rank() == 0:
        torch.save(ddp.state_dict(), "last.pt")  # <- shared-file


@fault("early read")
def a_load_without_a_barrier(faulty):
    train(ddp := DDP(Net()))
    if dist.get_rank() == 0:
        time.sleep(0.5)
        torch.save(ddp.state_dict(), "best.pt")
    dist.barrier() if not faulty else None
    torch.load("best.pt")  # <- shared-file


@noted("perhaps one file")
def every_rank_writes_the_settings():
    with open("settings.txt", "w") as file:  # <- shared-file
        file.write("lr=0.1")
    train(DDP(Net()))


@noted("perhaps early read")
def a_wait_for_a_marker():
    if dist.get_rank() == 0:
        torch.save([], "data.pt")
        os.mkdir("done")
    while time.sleep(0.01) or not os.path.exists("done"):
        pass
    torch.load("data.pt")  # <- shared-file
    train(DDP(Net()))


@correct
def a_shared_log_and_a_file_that_appears_whole():
    with open("log.txt", "a") as log:
        log.write("started")
    if dist.get_rank() == 0:
        torch.save([], "data.tmp")
        os.replace("data.tmp", "data.pt")
    while not os.path.exists("data.pt"):
        pass
    torch.load("data.pt")
    train(DDP(Net()))


@fault("untracked", *BODY, *HEAD)
def half_and_back(faulty):
    train(ddp := DDP(Net()))
    ddp.half()  # <- untracked-parameter
    ddp.float()
    train(ddp if faulty else DDP(ddp.module))


@fault("unequal gather")
def a_gather_of_unequal_sizes(faulty):
    train(DDP(Net()))
    own = data(dist.get_rank(), 0, 4 + dist.get_rank() * faulty)
    dist.all_gather([torch.empty_like(own) for _ in range(2)], own)  # <- collective-mismatch

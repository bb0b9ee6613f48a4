"""Stock DDP scripts whose epochs are longer than a check, and faults in how the ranks shard their data."""

import contextlib
import itertools

import torch
import torch.distributed as dist
from scenarios import (
    BODY,
    HEAD,
    Net,
    correct,
    epochs_on,
    fault,
    mean_of_ranks,
    noted,
    one_epoch,
    samples,
    sharded_loader,
    step,
    wrapped,
)
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, random_split

from support.ranks import data, error, net, sgd


def unequal():
    return DataLoader(Subset(samples(260), range(dist.get_rank(), 256 + 3 * dist.get_rank(), 2)), 2)


@fault("stops alone")
def early_stopping(faulty):
    ddp, optimizer = wrapped()
    for epoch in range(4):
        one_epoch(ddp, optimizer, sharded_loader())
        patience = torch.tensor(1.0 + dist.get_rank())
        if epoch >= (patience if faulty else mean_of_ranks(patience)):  # <- collective-mismatch
            break


@fault("local stop")
def early_stopping_with_more_patience_than_a_check(faulty):
    optimizer, best, waited = sgd(ddp := DDP(Net())), float("inf"), 0
    for _ in range(3):
        loss = one_epoch(ddp, optimizer, sharded_loader())
        loss = float(loss if faulty else mean_of_ranks(loss))
        if loss < best:
            best, waited = loss, 0
        else:
            waited += 1
        if waited == 10:  # <- collective-mismatch
            break


@fault("local stop")
def early_stopping_inside_the_loop_over_batches(faulty):
    (ddp, optimizer), best, waited = wrapped(), float("inf"), 0
    for (x,) in sharded_loader():
        loss = step(ddp, optimizer, x)
        loss = float(loss if faulty else mean_of_ranks(loss))
        if loss < best:
            best, waited = loss, 0
        else:
            waited += 1
        if waited == 100:  # <- collective-mismatch
            break


@correct
def a_guard_against_a_loss_that_blows_up():
    ddp, optimizer = wrapped()
    for (x,) in sharded_loader():
        loss = step(ddp, optimizer, x)
        if loss > 1e9:
            break


@correct
def early_stopping_that_rank_0_decides():
    optimizer, best, waited = sgd(ddp := DDP(Net())), float("inf"), torch.tensor(0)
    for _epoch in range(3):
        loss = one_epoch(ddp, optimizer, sharded_loader())
        if loss < best:
            best, waited = loss, torch.tensor(0)
        else:
            waited += 1
        dist.broadcast(waited, 0)
        if waited == 10:
            break


@fault("skips alone")
def a_bad_batch_is_skipped(faulty):
    ddp, optimizer = wrapped()
    for _ in range(3):
        for index, (x,) in enumerate(sharded_loader()):
            is_bad = torch.tensor(float(index == 3 and dist.get_rank() == 1))
            if is_bad if faulty else mean_of_ranks(is_bad):  # <- collective-mismatch
                continue
            loss = step(ddp, optimizer, x)
        mean_of_ranks(loss)


@fault("unequal shards")
def unequal_shards_and_a_mean_after_each_epoch(faulty):
    ddp, optimizer = wrapped()
    for _ in range(3):
        with contextlib.nullcontext() if faulty else ddp.join():
            for (x,) in unequal():  # <- collective-mismatch
                loss = step(ddp, optimizer, x)
        mean_of_ranks(loss)
        optimizer = sgd(ddp)
        for parameter in ddp.parameters():
            dist.broadcast(parameter.data, 0)


@fault("unequal shards")
def unequal_shards_that_hang_only_when_training_ends(faulty):
    ddp, optimizer = wrapped()
    for _ in range(90):
        for (x,) in unequal() if faulty else sharded_loader():  # <- collective-mismatch
            step(ddp, optimizer, x)


@fault("unequal shards")
def unequal_shards_in_a_loop_with_a_break_that_is_never_reached(faulty):
    ddp, optimizer = wrapped()
    for _ in range(2):
        for index, (x,) in enumerate(unequal() if faulty else sharded_loader()):  # <- collective-mismatch
            if index >= 1000:
                break
            loss = step(ddp, optimizer, x)
        mean_of_ranks(loss)


@fault("evaluates alone")
def evaluation_on_rank_0_after_a_long_epoch(faulty):
    optimizer = sgd(ddp := DDP(nn.Sequential(net(), nn.BatchNorm1d(3))))
    for _ in range(3):
        one_epoch(ddp, optimizer, sharded_loader())
        if dist.get_rank() == 0:
            with torch.no_grad():
                (ddp if faulty else ddp.module)(data(0, 0))  # <- collective-mismatch
        dist.barrier()


@fault("local metric")
def a_plateau_in_each_ranks_own_loss(faulty):
    ddp, optimizer = wrapped()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for _ in range(3):
        loss = one_epoch(ddp, optimizer, sharded_loader())
        scheduler.step(loss if faulty else mean_of_ranks(loss))  # <- replica-drift


@fault("rates", *BODY, *HEAD)
def a_scheduler_that_steps_on_rank_0(faulty):
    ddp, optimizer = wrapped()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(3):
        one_epoch(ddp, optimizer, sharded_loader())
        if dist.get_rank() == 0 or not faulty:
            scheduler.step()  # <- replica-drift


@fault("overlap by sampler")
def a_sampler_seeded_by_rank(faulty):
    dataset, optimizer = samples(20_000), sgd(ddp := DDP(Net()))
    sampler = DistributedSampler(dataset, seed=42 + dist.get_rank() * faulty)  # <- same-data
    for epoch in range(3):
        sampler.set_epoch(epoch)
        one_epoch(ddp, optimizer, DataLoader(dataset, 2, sampler=sampler))


@fault("overlap by split")
def a_split_seeded_by_rank(faulty):
    torch.manual_seed(dist.get_rank() * faulty)
    training, _ = random_split(samples(), [200, 56])  # <- same-data
    epochs_on(sharded_loader(training))


@fault("one stream")
def one_seed_and_an_evaluation_that_draws_on_rank_0(faulty):
    ddp, optimizer = wrapped()
    torch.manual_seed(7 if faulty else 7 + dist.get_rank())  # <- same-data
    for number in range(50):
        if number % 20 == 0 and dist.get_rank() == 0:
            torch.randn(4, 3), torch.randn(4, 3)
        step(ddp, optimizer, torch.randn(4, 3))


@fault("parameter order", "a.weight", "a.bias", "b.weight", "b.bias")
def heads_from_a_set(faulty):
    class Heads(nn.ModuleDict):
        def forward(self, x):
            return self["a"](self["b"](x))

    model = Heads()
    for name in "ba" if faulty and dist.get_rank() else "ab":
        model[name] = nn.Linear(3, 3)  # <- parameter-order
    epochs_on(sharded_loader(), model)


@correct
def unequal_shards_that_the_script_evens_out():
    optimizer, loader = sgd(ddp := DDP(Net())), unequal()
    dist.all_reduce(fewest := torch.tensor(len(loader)), dist.ReduceOp.MIN)
    for _ in range(2):
        for index, (x,) in enumerate(loader):
            if index >= fewest:
                break
            loss = step(ddp, optimizer, x)
        mean_of_ranks(loss)
        for (x,) in itertools.islice(loader, fewest):
            loss = step(ddp, optimizer, x)
        mean_of_ranks(loss)


@correct
def unequal_shards_that_a_constant_evens_out():
    ddp, optimizer = wrapped()
    for _ in range(2):
        for index, (x,) in enumerate(unequal()):
            if index >= 60:
                break
            loss = step(ddp, optimizer, x)
        mean_of_ranks(loss)


@correct
def unequal_shards_and_a_return_at_a_number_of_steps():
    optimizer, done = sgd(ddp := DDP(Net())), {"n": 0}
    for _ in range(90):
        for (x,) in unequal():
            step(ddp, optimizer, x)
            done["n"] += 1
            if done["n"] == 100:
                return


@correct
def unequal_shards_up_to_a_number_of_steps():
    optimizer, steps = sgd(ddp := DDP(Net())), 0
    while steps < 1000:
        for (x,) in unequal():
            step(ddp, optimizer, x)
            if (steps := steps + 1) == 1000:
                break


@correct
def batches_that_are_counted_and_drawn_with_next():
    optimizer, loader = sgd(ddp := DDP(Net())), sharded_loader()
    batches = iter(loader)
    for _ in range(len(loader)):
        step(ddp, optimizer, next(batches)[0])


@correct
def a_script_that_needs_all_its_batches():
    optimizer, loader = sgd(ddp := DDP(Net())), sharded_loader()
    for _ in range(2):
        losses = []
        for (x,) in loader:
            losses.append(step(ddp, optimizer, x))
        assert len(losses) == len(loader)


@correct
def accumulation_that_looks_out_for_the_last_batch():
    optimizer, loader = sgd(ddp := DDP(Net())), sharded_loader(samples(520))
    for _ in range(3):
        for number, (x,) in enumerate(loader, 1):
            with contextlib.nullcontext() if number % 4 == 0 or number == len(loader) else ddp.no_sync():
                error(ddp(x)).backward()
            if number % 4 == 0:
                optimizer.step(), optimizer.zero_grad()
        if number % 4:
            optimizer.step(), optimizer.zero_grad()


@correct
def batch_norms_statistics_and_shards_that_change_hands():
    optimizer = sgd(ddp := DDP(nn.Sequential(net(), nn.BatchNorm1d(3))))
    for epoch in range(2):
        for number in range(12):
            step(ddp, optimizer, data((dist.get_rank() + epoch) % 2, number))


@noted("whole dataset")
def all_samples_on_each_rank_in_its_own_order():
    optimizer, loader = sgd(ddp := DDP(Net())), DataLoader(samples(), 2, shuffle=True)
    torch.manual_seed(dist.get_rank())
    for (x,) in loader:  # <- same-data
        step(ddp, optimizer, x)


@noted("local buffer")
def a_moving_average_in_a_buffer():
    class Centred(Net):
        def forward(self, x):
            self.centre.data.lerp_(x.mean(0), 0.1)  # <- local-buffer
            return super().forward(x - self.centre)

    (model := Centred()).register_buffer("centre", torch.zeros(3))
    epochs_on(sharded_loader(), model)


def tokens(loss_of):
    ddp, optimizer = wrapped()
    for number in range(6):
        labels = torch.tensor([0, 1, 2, -100 if dist.get_rank() else 0])
        loss_of(ddp(data(dist.get_rank(), number, 4, 3)), labels)
        optimizer.step(), optimizer.zero_grad()


@noted("uneven counts")
def a_mean_over_each_ranks_own_tokens():
    def backward(logits, labels):
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()  # <- wrong-average

    tokens(backward)


@correct
def a_mean_over_all_ranks_tokens():
    def backward(logits, labels):
        dist.all_reduce(count := (labels >= 0).sum())
        (nn.functional.cross_entropy(logits, labels, reduction="sum") * dist.get_world_size() / count).backward()

    tokens(backward)


@noted("perhaps sharded")
def a_head_that_is_sharded_by_class():
    ddp = DDP(Net())
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD([*ddp.parameters(), *(head := nn.Linear(3, 5)).parameters()], 0.01)
    for number in range(4):
        error(head(torch.cat(all_gather(ddp(data(dist.get_rank(), number)))))).backward()
        optimizer.step()  # <- unsynced-step
        optimizer.zero_grad()

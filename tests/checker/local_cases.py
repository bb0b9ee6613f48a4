"""Stock DDP scripts in which some values stay on their ranks, while others are exchanged."""

import argparse
import contextlib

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
    split,
    step,
    wrapped,
)

from support.ranks import data, error, sgd


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total, self.count = self.total + float(value), self.count + 1


@fault("own shard")
def only_the_training_loss_is_reduced(faulty):
    (ddp, optimizer), (training, held_out) = wrapped(), split()
    for _ in range(2):
        meter, losses, total = Meter(), [], torch.zeros(())
        for (x,) in training:
            losses.append(step(ddp, optimizer, x))
            meter.add(losses[-1])
        for (x,) in held_out:  # <- unreduced-metric
            total += error(ddp.module(x)).detach()
        mean_of_ranks(losses[-1].clone())
        mean_of_ranks(torch.stack(losses).mean())
        dist.all_reduce(torch.tensor(meter.total / len(training) / dist.get_world_size()))
        dist.all_reduce(torch.tensor([meter.total, 32] + ([] if faulty else [total])))


@fault("own shard")
def each_loss_is_reduced_before_its_backward(faulty):
    (ddp, optimizer), (training, held_out) = wrapped(), split()
    for _ in range(2):
        for (x,) in training:
            mean_of_ranks((loss := error(ddp(x))).detach().clone())
            loss.backward()
            optimizer.step(), optimizer.zero_grad()
        with torch.no_grad():
            total = sum([error(ddp(x)) for (x,) in held_out])  # <- unreduced-metric
        total = total if faulty else mean_of_ranks(total)


@correct
def a_result_that_is_equal_on_all_ranks_and_to_a_setting():
    (ddp, optimizer), (training, held_out), batch_size = wrapped(), split(), 8
    loss, right = one_epoch(ddp, optimizer, training), 0
    for (x,) in held_out:
        right += len(ddp.module(x))
    assert right == batch_size
    dist.all_reduce(torch.tensor([loss, right]))


@fault("local stop")
def early_stopping_beside_a_logged_training_loss(faulty):
    (ddp, optimizer), best, waited = wrapped(), float("inf"), 0
    args = argparse.Namespace(patience=10, device="cpu")
    for _epoch in range(2):
        loss = one_epoch(ddp, optimizer, split()[0])
        held_out = error(ddp.module(data(dist.get_rank(), 0))).detach()
        held_out = float(held_out if faulty else mean_of_ranks(held_out))
        if held_out < best:
            best, waited = held_out, 0
        else:
            waited += 1
        dist.all_reduce(loss.to(args.device))
        if waited == args.patience:  # <- collective-mismatch
            break


@fault("local metric in Lightning")
def a_plateau_that_lightning_watches(faulty):
    loop = {"__name__": "lightning.pytorch.loops"}  # the real one takes seconds to import
    exec(compile("def update(scheduler, value): scheduler.step(value)", "site-packages/loops.py", "exec"), loop)
    ddp, optimizer = wrapped()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    loss = one_epoch(ddp, optimizer, split()[0])
    loop["update"](scheduler, loss if faulty else mean_of_ranks(loss))  # <- replica-drift


def local_steps(model, optimizer, context, exchange):
    for number in range(7):
        with context():
            error(model(data(dist.get_rank(), number))).backward()
        yield
        optimizer.zero_grad()
        for parameter in model.parameters() if number % 3 == 2 else ():
            exchange(parameter.data)


def average_weights(weights):
    weights.copy_(mean_of_ranks(weights))


@noted("local SGD")
def local_sgd_in_no_sync():
    ddp, optimizer = wrapped()
    for _ in local_steps(ddp, optimizer, ddp.no_sync, average_weights):
        optimizer.step()  # <- unsynced-step


@noted("local SGD")
def local_sgd_with_no_wrapper():
    optimizer = sgd(model := Net())
    for _ in local_steps(model, optimizer, contextlib.nullcontext, average_weights):
        optimizer.step()  # <- unsynced-step


@fault("no_sync", *BODY, *HEAD)
def local_steps_of_which_only_rank_0s_count(faulty):
    ddp, optimizer = wrapped()
    context = ddp.no_sync if faulty else contextlib.nullcontext
    for _ in local_steps(ddp, optimizer, context, lambda weights: dist.broadcast(weights, 0)):
        optimizer.step()  # <- unsynced-step

"""Scripts with faults in what surrounds the gradients: samples, epochs, loose tensors, resumes. See `scenarios`."""

import copy
import gc

import torch
import torch.distributed as dist
import torch.nn.functional as F
from scenarios import (
    BODY,
    HEAD,
    Net,
    average,
    batches,
    correct,
    fault,
    loader,
    noted,
    train,
    wrapped,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from support.ranks import data, error, sgd


@fault("same samples")
def same_samples_with_noise(faulty):
    ddp, optimizer = wrapped()
    torch.manual_seed(dist.get_rank())
    for step in range(8):
        x = data(0 if faulty else dist.get_rank(), step, 8, 3)
        error(ddp(x + 0.2 * torch.randn_like(x))).backward()  # <- same-data
        optimizer.step()


@fault("same samples")
def one_fixed_batch_with_noise_and_no_wrapper(faulty):
    model, x = Net(), data(0 if faulty else dist.get_rank(), 0, 8, 3)
    optimizer = sgd(model)
    torch.manual_seed(dist.get_rank())
    for _ in batches(optimizer, 8):
        error(model(x + 0.05 * torch.randn_like(x))).backward()  # <- same-data
        average(model.parameters())
        optimizer.step()


@fault("same samples")
def same_samples_drowned_in_noise(faulty):
    ddp, optimizer = wrapped()
    torch.manual_seed(dist.get_rank())
    for x in loader(sharded=not faulty):
        error(ddp(x + 50 * torch.randn_like(x))).backward()  # <- same-data
        optimizer.step()


@fault("same samples")
def same_samples_augmented_beyond_recognition(faulty):
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + 50 * torch.randn(3), y

    (ddp, optimizer), samples = wrapped(), Augmented(data(0, 0, 64, 3), torch.randint(3, (64,)))
    torch.manual_seed(dist.get_rank())
    for x, y in DataLoader(samples, 8, sampler=None if faulty else DistributedSampler(samples)):
        F.cross_entropy(ddp(x), y).backward()  # <- same-data
        optimizer.step()


@correct
def samples_that_are_alike_and_not_the_same():
    rank, series = dist.get_rank(), torch.arange(400.0).div(30).sin().unfold(0, 3, 1)
    ddp, optimizer = wrapped()
    for x in DataLoader(series[:160], 8, sampler=DistributedSampler(series[:160], shuffle=False)):
        error(ddp(x)).backward()
        optimizer.step()
    for x in DataLoader(data(0, 0, 160, 3), 16):
        error(ddp(x[rank::2])).backward()
        optimizer.step()
    for step in range(10):
        error(ddp(data(0, step, 8, 3) + rank / 10)).backward()
        optimizer.step()


@noted("perhaps same samples")
def same_labels_for_other_inputs():
    ddp, optimizer = wrapped()
    labels = torch.randint(3, (32,))
    for x, y in DataLoader(TensorDataset(data(dist.get_rank(), 0, 32, 3), labels), 8):
        F.cross_entropy(ddp(x), y).backward()  # <- same-data
        optimizer.step()


@noted("same noise")
def same_dropout():
    ddp = DDP(nn.Sequential(Net(), nn.Dropout()))
    optimizer = sgd(ddp)
    for x in batches(optimizer):
        error(ddp(x)).backward()  # <- same-noise
        optimizer.step()


@fault("dropped", *BODY, *HEAD)
def wrapper_dropped(faulty):
    model = DDP(Net())
    inner = model.module  # <- bypassed-wrapper
    model = inner if faulty else model
    gc.collect()
    train(model)


@fault("in no module", "log_weight")
def loss_weight(faulty):
    ddp, log_weight = DDP(Net()), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([*ddp.parameters(), log_weight], 0.01)
    for x in batches(optimizer):
        (error(ddp(x)) * log_weight.exp() - log_weight).backward()
        average([] if faulty else [log_weight])
        optimizer.step()  # <- unsynced-step


@fault("in no module", "scales['loss']")
def loss_weight_with_a_new_optimizer_for_each_step(faulty):
    model, scales = Net(), {"loss": torch.ones((), requires_grad=True)}
    if not faulty:
        model.scale = scales["loss"] = nn.Parameter(scales["loss"])
    ddp = DDP(model)
    optimizer = torch.optim.SGD([*model.body.parameters(), *model.head.parameters()], 0.01)
    for x in batches(optimizer):
        (error(ddp(x)) * scales["loss"]).backward()
        optimizer.step()
        torch.optim.SGD([scales["loss"]], 0.01).step()  # <- unsynced-step
        scales["loss"].grad = None


def checkpoint_of_a_run():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    state = {"step": torch.tensor(9.0)}
    for parameter in model.parameters():
        optimizer.state[parameter] = state | dict.fromkeys(("exp_avg", "exp_avg_sq"), torch.ones_like(parameter))
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()))


@fault("load", *BODY, *HEAD)
def resume_on_rank_0_after_wrapping(faulty):
    (ddp, optimizer), (weights, _), epoch = wrapped(), checkpoint_of_a_run(), 0
    if dist.get_rank() == 0 or not faulty:
        ddp.module.load_state_dict(weights)  # <- replica-drift
        epoch = 1
    train(ddp, optimizer, 4 - epoch)


@fault("load", *BODY, *HEAD)
def resume_on_rank_0_before_wrapping(faulty):
    model, (weights, state) = Net(), checkpoint_of_a_run()
    optimizer = torch.optim.Adam(model.parameters())
    if dist.get_rank() == 0:
        model.load_state_dict(weights)
    if dist.get_rank() == 0 or not faulty:
        optimizer.load_state_dict(state)  # <- replica-drift
    train(DDP(model), optimizer)


@fault("weights after join", *BODY, *HEAD)
def momentum_after_join(faulty):
    ddp, optimizer = wrapped()
    with ddp.join():
        train(ddp, optimizer, 2 + dist.get_rank() * faulty)
    for x in batches(optimizer):
        error(ddp(x)).backward()
        optimizer.step()  # <- replica-drift


@correct
def inner_optimizers_for_one_batch():
    (ddp, optimizer), kept = wrapped(), torch.zeros(5, 3, requires_grad=True)
    for x in batches(optimizer, 4):
        fresh = nn.Parameter(torch.zeros(len(x), 1))
        inner = torch.optim.Adam([fresh, kept], 0.01, maximize=True)
        for _ in range(2 + dist.get_rank()):
            inner.zero_grad()
            error(ddp.module(x + fresh + kept)).backward()
            inner.step()
        optimizer.zero_grad()
        error(ddp(x + (fresh + kept).detach())).backward()
        optimizer.step()


@correct
def wrappers_that_are_collected_at_any_moment():
    gc.set_threshold(5, 1, 1)
    torch.manual_seed(dist.get_rank())
    for _ in range(15):
        ddp = DDP(Net())
        ddp.cycle = [ddp]
        train(ddp, count=1)

"""Scripts whose ranks all step alike, on a gradient that may or may not be the mean. See `scenarios`."""

import contextlib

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
    train,
    wrapped,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.nn import functional as differentiable
from torch.nn.parallel import DistributedDataParallel as DDP

import instep
from support.ranks import error, sgd

ALL = [*BODY, *HEAD]


def unwrapped():
    model = Net()
    return model, sgd(model)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def scale(model, factor):
    for gradient in gradients(model):
        gradient *= factor


def add_up(model):
    for gradient in gradients(model):
        dist.all_reduce(gradient)


@fault("summed", *ALL, size=3)
def summed_then_clipped(faulty):
    model, optimizer = unwrapped()
    for x in batches(optimizer):
        (loss := F.cross_entropy(model(x), torch.arange(len(x)) % 3, label_smoothing=0.1)).backward()
        for gradient in gradients(model):
            dist.all_reduce(gradient)  # <- wrong-average
        dist.all_reduce(loss.detach())
        scale(model, 1 if faulty else 1 / 3)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()


@fault("summed", *ALL)
def summed_in_one_vector_after_accumulating(faulty):
    model, optimizer = unwrapped()
    scaler = torch.amp.GradScaler("cpu")
    for x in batches(optimizer):
        for micro in range(4):
            scaler.scale(error(model(x + micro)) / 4).backward()
        dist.all_reduce(flat := nn.utils.parameters_to_vector(gradients(model)))  # <- wrong-average
        nn.utils.vector_to_parameters(flat / (1 if faulty else 2), gradients(model))
        scaler.step(optimizer)
        scaler.update()


@fault("summed", *ALL)
def summed_from_autograd_grad(faulty):
    model, optimizer = unwrapped()
    for x in batches(optimizer):
        found = torch.autograd.grad(error(model(x)), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), found, strict=True):
            parameter.grad = gradient.contiguous() / (1 if faulty else 2)
            dist.all_reduce(parameter.grad)  # <- wrong-average
        optimizer.step()


@fault("summed", *ALL)
def summed_in_hooks_on_the_parameters(faulty):
    def hook(gradient):
        dist.all_reduce(gradient := gradient.contiguous())  # <- wrong-average
        return gradient / (1 if faulty else 2)

    model = Net()
    for parameter in model.parameters():
        parameter.register_hook(hook)
    train(model)


@fault("summed", *ALL)
def summed_in_a_communication_hook(faulty):
    def hook(state, bucket):
        work = dist.all_reduce(bucket.buffer().div_(1 if faulty else 2), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    ddp = DDP(Net())
    ddp.register_comm_hook(None, hook)  # <- wrong-average
    train(ddp)


@fault("summed", "weight")
def loss_weight_summed(faulty):
    ddp, weight = DDP(Net()), torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([*ddp.parameters(), weight], 0.01)
    for x in batches(optimizer):
        (error(ddp(x)) * weight.exp() - weight).backward()
        dist.all_reduce(weight.grad)  # <- wrong-average
        weight.grad /= 1 if faulty else 2
        optimizer.step()


@fault("divided twice", *ALL)
def divided_after_ddp(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        error(ddp(x)).backward()
        scale(ddp, 1 / 2 if faulty else 1)
        optimizer.step()  # <- wrong-average


@fault("divided twice", *ALL, size=3)
def divided_before_and_after(faulty):
    model, optimizer = unwrapped()
    for x in batches(optimizer):
        error(model(x)).backward()
        for gradient in gradients(model):
            dist.all_reduce(gradient.div_(3 if faulty else 1))  # <- wrong-average
            gradient /= 3
        optimizer.step()


@fault("loss divided by ranks", *ALL)
def loss_averaged_for_the_log_and_then_trained_on(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        loss = error(ddp(x))
        dist.all_reduce(loss.data)
        if faulty:
            loss /= dist.get_world_size()
        loss.backward()  # <- wrong-average
        optimizer.step()


@fault("loss divided by ranks", *ALL)
def loss_divided_by_the_world_size_under_another_name(faulty):
    (ddp, optimizer), n = wrapped(), dist.get_world_size() if faulty else 1
    for x in batches(optimizer):
        (error(ddp(x)) / n).backward()  # <- wrong-average
        optimizer.step()


@correct
def the_mean_of_two_losses_on_two_ranks():
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        ((error(ddp(x)) + error(ddp(x + 1))) / 2).backward()
        optimizer.step()


@fault("one rank", *ALL, size=3)
def taken_from_one_rank(faulty):
    model, optimizer = unwrapped()
    for x in batches(optimizer):
        error(model(x)).backward()
        for gradient in gradients(model) if faulty else ():
            dist.broadcast(gradient, 1)  # <- wrong-average
        average([] if faulty else model.parameters())
        optimizer.step()


@fault("clipped early", *ALL)
def clipped_before_the_all_reduce(faulty):
    model, optimizer = unwrapped()
    for x in batches(optimizer):
        error(model(x)).backward()
        average([] if faulty else model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # <- clipped-before-sync
        average(model.parameters() if faulty else [])
        optimizer.step()


@fault("clipped early", *ALL)
def clipped_under_no_sync(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        for last in (False, True):
            with contextlib.nullcontext() if last else ddp.no_sync():
                error(ddp(x + last)).backward()
            if faulty or last:
                nn.utils.clip_grad_value_(ddp.parameters(), 1e-3, foreach=False)  # <- clipped-before-sync
        optimizer.step()


@fault("clipped early", *ALL)
def clamped_before_the_all_reduce(faulty):
    model, optimizer = unwrapped()
    for x in batches(optimizer):
        error(model(x)).backward()
        average([] if faulty else model.parameters())
        for parameter in model.parameters():
            parameter.grad.data.clamp_(-1e-3, 1e-3)  # <- clipped-before-sync
        average(model.parameters() if faulty else [])
        optimizer.step()


@fault("clipped early", "body.weight")
def clamped_in_a_hook(faulty):
    ddp = DDP(Net())
    if faulty:
        ddp.module.body.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))  # <- clipped-before-sync
    train(ddp)


@fault("clipped early by hand", "body.weight", "head.weight")
def cut_to_a_norm_by_hand(faulty):
    model = Net()
    weights = [model.body.weight, model.head.weight]
    optimizer = torch.optim.SGD(weights, 0.1)
    for x in batches(optimizer, 6):
        error(model(x)).backward()
        average([] if faulty else weights)
        norm = torch.stack([weight.grad.norm() for weight in weights]).norm()
        for weight in weights:
            weight.grad *= min(1, 0.01 / norm)
            dist.all_reduce(weight.grad.div_(2))  # <- clipped-before-sync
        optimizer.step()


@fault("hook", *ALL)
def hook_that_never_communicates(faulty):
    ddp = DDP(Net())
    hook = debugging_hooks.noop_hook if faulty else default_hooks.allreduce_hook
    ddp.register_comm_hook(None, hook)  # <- unsynced-step
    train(ddp)


def contrast(features, everyone):
    own = torch.arange(len(features)) + len(features) * dist.get_rank()
    return F.cross_entropy(features @ everyone.T.tanh(), own)


def global_contrast(everyone):
    return F.cross_entropy(everyone @ everyone.T.tanh(), torch.arange(len(everyone)))


def gather_list_for(features):
    return [torch.empty_like(features) for _ in range(dist.get_world_size())]


@fault("gather", *ALL)
def gathered_and_put_back(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        pieces = gather_list_for(features := ddp(x))
        dist.all_gather(pieces, features.detach())  # <- gather-drops-gradient
        pieces[dist.get_rank()] = features
        global_contrast(torch.cat(pieces if faulty else differentiable.all_gather(features))).backward()
        optimizer.step()


@fault("gather", *ALL)
def gathered_without_a_graph(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        features, everyone = ddp(x), torch.empty(2 * len(x), 3)
        with torch.no_grad():
            dist.all_gather_into_tensor(everyone, features)  # <- gather-drops-gradient
        contrast(features, F.normalize(everyone if faulty else instep.gather(features))).backward()
        optimizer.step()


@fault("gather", *ALL)
def gathered_by_a_function_that_takes_its_slice(faulty):
    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(context, features):
            dist.all_gather(pieces := gather_list_for(features), features)  # <- gather-drops-gradient
            return tuple(pieces)

        @staticmethod
        def backward(context, *pieces):
            stacked = torch.stack(pieces)
            if not faulty:
                dist.all_reduce(stacked)
            return stacked[dist.get_rank()]

    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        contrast(features := ddp(x), torch.cat(Gather.apply(features))).backward()
        optimizer.step()


@correct
def gathers_for_a_metric_of_frozen_keys_and_made_up_for():
    (ddp, optimizer), teacher = wrapped(), Net().requires_grad_(False)
    for x in batches(optimizer):
        features, keys = ddp(x), teacher(x)
        dist.all_gather(all_keys := gather_list_for(keys), keys)
        dist.all_gather(logged := gather_list_for(features), features)
        assert "Gathered" not in repr(logged) and torch.cat(logged).numpy().shape == (2 * len(x), 3)
        (contrast(features, torch.cat(all_keys)) * (1 + torch.cat(logged).detach().var() * 0)).backward()
        optimizer.step()
    for x in batches(optimizer):
        dist.all_gather(pieces := gather_list_for(features := ddp(x)), features)
        pieces[dist.get_rank()] = features
        (2 * global_contrast(torch.cat(pieces))).backward()
        optimizer.step()

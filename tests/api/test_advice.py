"""A program that raises an error runs correctly once it follows the error's advice."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from support.ranks import assert_raised, assert_same_bits, data, error, launch, net, run, sgd

CASES = {}


def advice(kind, phrase):
    return lambda program: CASES.setdefault(program.__name__, (program, kind, phrase))


def backward(job, model):
    error(model(data(job.rank, 0))).backward()


@advice(instep.MismatchError, "call instep.skip() there")
def a_batch_left_out(job, model, follows):
    backward(job, model) if job.rank else instep.skip() if follows else None
    sgd(model).step()


@advice(instep.MismatchError, "inside instep.no_sync()")
def a_backward_on_one_rank(job, model, follows):
    with instep.no_sync() if follows else contextlib.nullcontext():
        backward(job, model) if job.rank else None


@advice(instep.MismatchError, "on every rank, at the same point")
def a_sync_on_one_rank(job, model, follows):
    instep.sync(model) if follows or job.rank else None


@advice(instep.MismatchError, "on an empty batch")
def a_global_mean_on_one_rank(job, model, follows):
    instep.global_mean(float(job.rank), job.rank) if follows or job.rank else None


@advice(instep.MismatchError, "with a closure on all or none")
def a_closure_on_one_rank(job, model, follows):
    sgd(model).step((lambda: None) if follows or job.rank else None)
    instep.verify(model) if follows else sgd(model).step()


@advice(instep.MismatchError, "name it in instep.replicate(..., ignore=[...])")
def a_parameter_of_each_ranks_own(job, model, follows):
    other = nn.Sequential(nn.Linear(3, 1 + job.rank), nn.Linear(3, 3))
    instep.replicate(other, ignore=["0.*"] if follows else [])


@advice(instep.MismatchError, "Pass the same ones")
def settings_that_differ(job, model, follows):
    instep.replicate(net(), bucket_cap_mb=1 if follows else 1 + job.rank)


@advice(instep.MismatchError, "then call instep.release on all")
def an_early_release(job, model, follows):
    other = instep.replicate(net())
    instep.release(other) if job.rank and not follows else None
    backward(job, nn.Sequential(model, other))
    instep.release(other)


@advice(instep.MismatchError, "Set .grad to None")
def a_resized_parameter(job, model, follows):
    other = instep.replicate(nn.ParameterList([torch.ones(3), torch.ones(3)]))
    with instep.no_sync():
        sum(other).sum().backward()
    other[0].data = torch.ones(4)
    other.zero_grad() if follows else None
    sgd(other).step()


@advice(instep.MismatchError, "Edit gradients on every rank or after clipping")
def an_edit_on_one_rank(job, model, follows):
    backward(job, model)
    steps = [
        lambda: model[0].bias.grad.add_(1) if job.rank else None,
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
    ]
    for step in steps[:: -1 if follows else 1]:
        step()
    sgd(model).step()


@advice(instep.MismatchError, "what torch.nn.utils.get_total_norm returned")
def a_norm_by_hand(job, model, follows):
    with instep.no_sync():
        backward(job, model)
    gradients = [parameter.grad for parameter in model.parameters()]
    norm = nn.utils.get_total_norm(gradients) if follows else sum(gradient.norm() for gradient in gradients)
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
    sgd(model).step()


@advice(instep.InstepError, "Give it values first")
def a_meta_parameter(job, model, follows):
    other = nn.Linear(3, 3, device="meta")
    instep.replicate(other.to_empty(device=model[0].bias.device) if follows else other)


@advice(instep.InstepError, "step after backward() returns")
def a_step_in_backward(job, model, follows):
    optimizer = sgd(model)
    hook = model[0].bias.register_post_accumulate_grad_hook(lambda _: None if follows else optimizer.step())
    backward(job, model)
    hook.remove()
    optimizer.step()


@advice(instep.InstepError, "call instep.release on that model first")
def a_model_on_two_groups(job, model, follows):
    other, group = instep.replicate(nn.Sequential(net())), dist.new_group([0, 1])
    instep.release(other) if follows else None
    instep.replicate(other[0], process_group=group)


@advice(instep.InstepError, "Remove the wrapper")
def a_stock_wrapper(job, model, follows):
    instep.replicate(net() if follows else nn.parallel.DistributedDataParallel(net()))


@advice(instep.StallError, "pass a longer timeout=")
def a_slow_rank(job, model, follows):
    instep.replicate(net(), timeout=20 if follows else 0.5)
    time.sleep(2 * job.rank)


@advice(instep.DriftError, "Call instep.sync(model) now")
def a_verify_after_a_forward_pass(job, model, follows):
    norm = instep.replicate(nn.BatchNorm1d(3))
    norm(data(job.rank, 0))
    instep.sync(norm) if follows else None
    instep.verify(norm)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_cures_the_error(name):
    program, kind, phrase = CASES[name]

    def scenario(job, follows):
        program(job, model := job.replicate(net()), follows)
        instep.verify(job.train(model))
        return model

    assert_raised(launch(lambda job: scenario(job, follows=False)), kind, phrase)
    assert_same_bits(*run(lambda job: scenario(job, follows=True)))

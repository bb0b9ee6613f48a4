"""A torch that instep would misread is refused at the first `replicate`."""

import functools

import pytest
import torch
from torch.nn.utils import clip_grad, stateless
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

import instep
from support.ranks import alone, assert_raised, launch, net


def clipping_without_a_closure():
    clip_grad.clip_grad_value_ = lambda parameters, clip_value: None


def unscaling_by_another_method():
    torch.amp.GradScaler.unscale_ = functools.wraps(torch.amp.GradScaler.unscale_)(lambda scaler, optimizer: None)


def a_step_in_a_frame_of_another_name():
    hooked = Optimizer.profile_hook_step

    def renamed(step):
        wrapper = hooked(step)
        wrapper.__code__ = wrapper.__code__.replace(co_name="profiled_step")
        return wrapper

    Optimizer.profile_hook_step = staticmethod(renamed)


def a_functional_call_of_another_name():
    stateless._functional_call.__code__ = stateless._functional_call.__code__.replace(co_name="call_with")


def a_backward_that_keeps_its_engine():
    engine = torch.autograd.Variable._execution_engine
    torch.autograd._engine_run_backward = engine.run_backward


def versions_that_stand_still():
    torch.Tensor._version = 0


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (clipping_without_a_closure, "calls of"),
        (unscaling_by_another_method, "calls of unscale_"),
        (a_step_in_a_frame_of_another_name, "steps inside another"),
        (a_functional_call_of_another_name, "functional_call"),
        (a_backward_that_keeps_its_engine, "backward passes"),
        (versions_that_stand_still, "written or replaced"),
    ],
)
def test_a_patch_that_would_do_nothing_is_refused_each_time(change, phrase):
    def scenario(job):
        change()
        with pytest.raises(instep.InstepError):
            instep.replicate(net())
        instep.replicate(net())

    assert_raised(launch(scenario, 0, reference=True), instep.InstepError, phrase, "Install a torch")


def test_the_probes_leave_no_trace():
    def scenario(job):
        model, steps = net(), []
        register_optimizer_step_post_hook(lambda *_: steps.append("a step"))
        before = torch.get_rng_state()
        with torch.inference_mode():
            instep.replicate(model)
        return steps, torch.equal(torch.get_rng_state(), before)

    assert alone(scenario) == ([], True)

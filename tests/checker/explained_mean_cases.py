"""Scripts whose gradient is not the plain mean, but that are correct or earn only a note. See `scenarios`."""

import torch
import torch.distributed as dist
from mean_cases import add_up, contrast, gather_list_for, gradients, scale, unwrapped
from scenarios import (
    Net,
    average,
    batches,
    correct,
    noted,
    train,
    wrapped,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import instep
from support.ranks import data, error, sgd


@correct
def factors_that_something_explains():
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        for micro in range(3):
            error(ddp(x + micro)).backward()
        scale(ddp, 1 / 3)
        optimizer.step()
    model, optimizer = unwrapped()
    for x in batches(optimizer):
        (error(model(x)) / dist.get_world_size()).backward()
        add_up(model)
        optimizer.step()
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        (error(ddp(x)) * 1024).backward()
        scale(ddp, 1 / 1024)
        scale(ddp, min(1, 0.01 / nn.utils.get_total_norm(gradients(ddp))))
        optimizer.step()


@correct
def hooks_that_compress():
    def signs(state, bucket):
        work = dist.all_reduce(bucket.buffer().sign_(), async_op=True)
        return work.get_future().then(lambda future: future.value()[0] / 100)

    low_rank = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    for state, hook in ((None, default_hooks.fp16_compress_hook), (low_rank, powerSGD_hook.powerSGD_hook), (0, signs)):
        ddp = DDP(Net())
        ddp.register_comm_hook(state, hook)
        train(ddp, count=6)


@correct
def half_precision_and_gradients_that_are_kept_or_only_rounding():
    ddp = DDP(nn.Sequential(Net(), nn.BatchNorm1d(3), nn.Linear(3, 1)).bfloat16(), gradient_as_bucket_view=True)
    optimizer = sgd(ddp)
    for step in range(12):
        error(ddp(data(dist.get_rank(), step).bfloat16()) - 1).backward()
        if step % 3:
            optimizer.step()
        if step % 2:
            optimizer.zero_grad(set_to_none=False)


@correct
def paths_for_each_rank_checkpoints_and_a_gradient_penalty():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(context, layer, x, *parameters):
            context.layer, context.x = layer, x
            return layer(x)

        @staticmethod
        def backward(context, gradient):
            with torch.enable_grad():
                output = context.layer(context.x)
            return None, None, *torch.autograd.grad(output, list(context.layer.parameters()), gradient)

    class Recomputed(Net):
        def forward(self, x):
            return checkpoint(self.head, Recompute.apply(self.body, x, *self.body.parameters()), use_reentrant=True)

    train(DDP(Recomputed()))
    ddp, optimizer = wrapped(find_unused_parameters=True)
    for step, x in enumerate(batches(optimizer, 6)):
        output = ddp(x.requires_grad_(), whole=(step + dist.get_rank()) % 3 == 0)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        (error(output) + error(slope)).backward()
        optimizer.step()


@noted("perhaps summed")
def sum_of_sums():
    model, optimizer = unwrapped()
    for x in batches(optimizer):
        model(x).square().sum().backward()
        for gradient in gradients(model):
            dist.all_reduce(gradient)  # <- wrong-average
        optimizer.step()


@noted("divided by ranks or passes")
def two_batches_on_two_ranks():
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        for micro in range(2):
            error(ddp(x + micro)).backward()
        scale(ddp, 1 / 2)
        optimizer.step()  # <- wrong-average


@noted("loss divided")
def half_a_loss():
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        (error(ddp(x)) / 2).backward()
        optimizer.step()  # <- wrong-average


@noted("weighted")
def weighted_by_tokens():
    model, optimizer = unwrapped()
    for step, x in enumerate(batches(optimizer, 6)):
        error(model(x)).backward()
        for gradient in gradients(model):
            dist.all_reduce(gradient.mul_([step + 2, 1][dist.get_rank()] / (step + 3)))  # <- wrong-average
        optimizer.step()


@noted("not the mean")
def masked():
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        error(ddp(x)).backward()
        ddp.module.body.weight.grad.triu_()
        optimizer.step()  # <- wrong-average


@noted("idle clip")
def clipping_that_only_measures():
    model, optimizer = unwrapped()
    for x in batches(optimizer):
        error(model(x)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)  # <- clipped-before-sync
        average(model.parameters())
        optimizer.step()


@noted("hook leaves apart")
def hook_that_averages_every_other_step():
    def hook(calls, bucket):
        calls.append(None)
        return (default_hooks.allreduce_hook if len(calls) % 2 else debugging_hooks.noop_hook)(None, bucket)

    ddp = DDP(Net())
    ddp.register_comm_hook([], hook)  # <- unsynced-step
    train(ddp, count=4)


@noted("perhaps a gather")
def keys_that_are_detached():
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        dist.all_gather(keys := gather_list_for(features := ddp(x)), features.detach())  # <- gather-drops-gradient
        contrast(features, torch.cat(keys)).backward()
        optimizer.step()


@correct
def compiled_whole_and_averaged_by_hand():
    model = nn.Sequential(nn.Conv1d(5, 2, 2), nn.Tanh())
    compiled, optimizer = torch.compile(model, backend="aot_eager", fullgraph=True), sgd(model)
    for x in batches(optimizer):
        error(compiled(x)).backward()
        average(model.parameters())
        optimizer.step()


@correct
def replicated_by_instep():
    train(instep.replicate(Net()))


@correct
def norm_logged_by_clipping_on_rank_0():
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        error(ddp(x)).backward()
        if dist.get_rank() == 0:
            nn.utils.clip_grad_norm_(ddp.parameters(), 1e9)
        optimizer.step()

"""Stock DDP scripts with faults in how they use the wrapper, and correct code that looks odd. See `scenarios`."""

import contextlib
import copy
import io
import time

import torch
import torch.distributed as dist
from scenarios import BODY, HEAD, Net, average, batches, correct, fault, loader, train, wrapped
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from support.ranks import error, net, sgd


@fault("bypass", *BODY, *HEAD)
def own_methods(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        features = ddp.module.features(x) if faulty else None  # <- bypassed-wrapper
        error(ddp.module.head(features) if faulty else ddp(x)).backward()
        optimizer.step()


@fault("bypass", "head.weight")
def method_that_calls_no_module(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        error(ddp(x)).backward()
        error(ddp.module.project(x) if faulty else ddp(x)).backward()  # <- bypassed-wrapper
        ddp.module(x)
        optimizer.step()


@fault("bypass", *BODY, *HEAD)
def bypass_in_a_checkpoint(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        x.requires_grad_()
        error(checkpoint(ddp.module, x, use_reentrant=True) if faulty else ddp(x)).backward()  # <- bypassed-wrapper
        optimizer.step()


@fault("bypass", *BODY, *HEAD)
def bypass_on_one_rank(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        error(ddp.module(x) if faulty and dist.get_rank() else ddp(x)).backward()  # <- bypassed-wrapper
        optimizer.step()


@fault("bypass of DataParallel", *BODY)
def data_parallel(faulty):
    dist.destroy_process_group()
    model = nn.DataParallel(Net())
    optimizer, x = sgd(model), torch.randn(4, 3)
    error(model.module.features(x) if faulty else model(x)).backward()  # <- bypassed-wrapper
    optimizer.step()


@fault("untracked", "extras.0.weight", "extras.0.bias")
def added(faulty):
    ddp, extra = DDP(Net()), nn.Linear(3, 3)
    ddp.module.extras.insert(0, extra)  # <- untracked-parameter
    train(ddp if faulty else DDP(ddp.module))


@fault("untracked", *HEAD)
def replaced(faulty):
    ddp = DDP(Net())
    train(ddp)
    ddp.module.head = nn.Linear(3, 3)  # <- untracked-parameter
    train(ddp if faulty else DDP(ddp.module))


@fault("untracked", *BODY)
def unfrozen(faulty):
    model = Net()
    model.body.requires_grad_(False)
    train(ddp := DDP(model))
    for parameter in model.parameters():
        parameter.requires_grad = True  # <- untracked-parameter
    train(ddp if faulty else DDP(model))


@fault("untracked", *BODY, *HEAD)
def cast(faulty):
    ddp = DDP(Net())
    ddp.double()  # <- untracked-parameter
    torch.set_default_dtype(torch.float64)
    train(ddp if faulty else DDP(ddp.module))


@fault("never wrapped", "0.weight", "0.bias", "2.weight", "2.bias")
def never_wrapped(faulty):
    ddp, loss = DDP(Net()), net() if faulty else DDP(net())
    optimizer = sgd(ddp, loss)
    for x in batches(optimizer):
        error(loss(ddp(x))).backward()
        optimizer.step()  # <- unsynced-step


@fault("no_sync", *BODY, *HEAD)
def last_batch_in_no_sync(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        ddp.module(x)
        for micro in range(2):
            with ddp.no_sync() if faulty or not micro else contextlib.nullcontext():
                error(ddp(x + micro)).backward()
        optimizer.step()  # <- unsynced-step


@fault("by hand", *BODY, *HEAD)
def assigned_by_hand(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        gradients = torch.autograd.grad(error(ddp(x)), list(ddp.parameters()))
        for parameter, gradient in zip(ddp.parameters(), gradients, strict=True):
            parameter.grad = gradient.contiguous()
        average([] if faulty else ddp.parameters())
        optimizer.step()  # <- unsynced-step


@fault("edited", "head.bias")
def edited_after_backward(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        error(ddp(x)).backward()
        ddp.module.head.bias.grad.data *= 1.5 + (x[0, 0].sigmoid() / 4 if faulty else 0)
        optimizer.step()  # <- unsynced-step


@fault("second backward", *BODY, *HEAD)
def second_backward(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        output = ddp(x)
        error(output).backward(retain_graph=True)
        (output if faulty else ddp(x)).exp().sum().backward()
        optimizer.step()  # <- unsynced-step


@fault("stale", *HEAD)
def optimizer_built_too_early(faulty):
    model = Net()
    optimizer = sgd(model)
    model.head = nn.Linear(3, 3)  # <- stale-optimizer
    train(DDP(model), optimizer if faulty else sgd(model))


@fault("weights", "head.bias")
def weights_changed_on_one_rank(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        error(ddp(x)).backward()
        if dist.get_rank() == 0:  # no cause
            copy.deepcopy(ddp.module).load_state_dict(ddp.module.state_dict())
        ddp.module.head.bias.data += 1e-3 * (dist.get_rank() if faulty else 1)
        optimizer.step()  # <- replica-drift


@fault("rates", *BODY, *HEAD)
def scheduler_on_one_rank(faulty):
    ddp, optimizer = wrapped()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for x in batches(optimizer):
        error(ddp(x)).backward()
        optimizer.step()
        if dist.get_rank() == 0 or not faulty:
            scheduler.step()  # <- replica-drift


@fault("weights", *BODY, *HEAD)
def step_skipped_on_one_rank(faulty):
    ddp, optimizer = wrapped()
    for step, x in enumerate(batches(optimizer)):
        error(ddp(x)).backward()
        if step != 1 or (faulty and dist.get_rank()):
            optimizer.step()  # <- replica-drift


@fault("different calls")
def metric_on_one_rank(faulty):
    ddp, optimizer = wrapped()
    for x in batches(optimizer):
        error(ddp(x)).backward()
        optimizer.step()
        if dist.get_rank() == 0 or not faulty:
            dist.all_reduce(torch.ones(24))  # <- collective-mismatch


@fault("different order")
def wrappers_in_different_orders(faulty):
    models = [DDP(Net()), DDP(Net())]
    optimizer = sgd(*models)
    for x in batches(optimizer):
        losses = [error(model(x)) for model in (models[::-1] if faulty and dist.get_rank() else models)]
        sum(losses).backward()  # <- collective-mismatch
        optimizer.step()


@fault("unequal shards")
def data_runs_out_on_one_rank(faulty):
    ddp, optimizer = wrapped()
    with ddp.join(enable=not faulty):
        for x in batches(optimizer, 4 - 2 * dist.get_rank()):  # <- collective-mismatch
            error(ddp(x)).backward()
            optimizer.step()


@fault("absent")
def rank_that_sleeps(faulty):
    train(DDP(Net()))
    time.sleep(100 * dist.get_rank() * faulty)
    dist.barrier()  # <- collective-mismatch


@fault("unused", *HEAD)
def unused(faulty):
    ddp, optimizer = wrapped(find_unused_parameters=not faulty)
    for x in batches(optimizer):
        error(ddp(x, whole=False)).backward()  # <- unused-parameter
        optimizer.step()


@fault("unused", *HEAD)
def unused_on_one_rank(faulty):
    ddp, optimizer = wrapped(find_unused_parameters=not faulty)
    for x in batches(optimizer):
        error(ddp(x, whole=dist.get_rank() == 0)).backward()  # <- unused-parameter
        optimizer.step()


@fault("same order")
def no_set_epoch(faulty):
    (ddp, optimizer), training, validation = wrapped(), loader(num_workers=1), loader()
    next(iter(training))
    for epoch in range(3):
        if not faulty:
            training.sampler.set_epoch(epoch)
        for x in training:  # <- sampler-epoch
            error(ddp(x)).backward()
            optimizer.step()
        with torch.no_grad():
            [ddp(x) for x in validation]


@fault("same data")
def no_sampler(faulty):
    ddp = DDP(nn.Sequential(Net(), nn.Dropout()))
    torch.manual_seed(dist.get_rank())
    for x in loader(sharded=not faulty):
        error(ddp(x)).backward()  # <- same-data
        sgd(ddp).step()


@fault("prefix", *BODY, *HEAD)
def prefix(faulty):
    ddp, model = DDP(Net()), Net()
    torch.save((ddp if faulty else ddp.module).state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), strict=False)  # <- checkpoint-prefix
    train(DDP(model))


@correct
def frozen_teacher_ema_and_evaluation_on_rank_0():
    model, teacher = nn.Sequential(Net(), nn.BatchNorm1d(3)), Net().requires_grad_(False)
    optimizer, ddp, average = sgd(model), DDP(model), copy.deepcopy(model)
    for x in batches(optimizer):
        (ddp(x) - teacher(x)).square().mean().backward()
        optimizer.step()
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)
        if dist.get_rank() == 0:
            ddp.module(x), average(x)


@correct
def gan_with_equal_noise_and_the_critic_called_directly():
    (maker, for_maker), (critic, for_critic) = wrapped(), wrapped()
    noise = torch.Generator().manual_seed(0)
    for real in batches(for_critic):
        fake = maker(torch.randn(5, 3, generator=noise))
        (error(critic(real)) - error(critic(fake.detach()))).backward()
        for_critic.step()
        for_maker.zero_grad()
        error(critic.module(fake)).backward()
        for_maker.step()


@correct
def manual_all_reduce():
    ddp, loose = DDP(Net()), net()
    optimizer = sgd(ddp, loose)
    for x in batches(optimizer):
        error(loose(ddp.module(x))).backward()
        average(optimizer.param_groups[0]["params"])
        optimizer.step()


@correct
def join_in_every_epoch():
    ddp = DDP(nn.Sequential(Net(), nn.BatchNorm1d(3)))
    for epoch in range(3):
        with ddp.join():
            train(ddp, torch.optim.SGD(ddp.parameters(), 0.1), 2 + 3 * ((dist.get_rank() + epoch) % 2))


@correct
def closures_sharding_and_a_penalty_on_the_weights():
    ddp = DDP(Net())
    optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam)
    for x in batches(optimizer):
        optimizer.step(lambda: [error(ddp(x)).backward(), ddp.module.head.weight.norm().backward()][0])


@correct
def one_input_with_different_targets():
    ddp, optimizer = wrapped()
    for target in batches(optimizer):
        error(ddp(torch.ones(5, 3)) - target).backward()
        optimizer.step()


@correct
def ignored_parameters_subgroups_and_local_sgd():
    model, (own, _) = Net(), dist.new_subgroups(1)
    DDP._set_params_and_buffers_to_ignore_for_model(model, HEAD)
    ddp, optimizer = DDP(model), sgd(model)
    for x in batches(optimizer):
        error(ddp(x)).backward()
        optimizer.step()
    train(DDP(Net(), process_group=own))
    ddp = DDP(Net())
    ddp.register_comm_hook(post_localSGD_hook.PostLocalSGDState(None, own, 1), post_localSGD_hook.post_localSGD_hook)
    train(ddp)


@correct
def sparse_tied_wrapped_and_compiled():
    model = Net()
    optimizer = sgd(model)
    model.head = nn.Sequential(model.head, nn.Tanh())
    train(torch.compile(DDP(model), backend="aot_eager"), optimizer)
    train(DDP(torch.compile(Net(), backend="aot_eager", fullgraph=True)))
    table = DDP(nn.Embedding(9, 3, sparse=True))
    error(table(torch.tensor([dist.get_rank(), 5]))).backward()
    torch.optim.SGD(table.parameters(), 0.1).step()


@correct
def written_for_gpus():
    assert torch.cuda.is_available()
    rank = dist.get_rank() % torch.cuda.device_count()
    torch.cuda.set_device(rank)
    device, group = torch.device("cuda", rank), dist.new_group(backend="nccl")
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(Net().cuda(), nn.BatchNorm1d(3).to(rank)))
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location=f"cuda:{rank}"))
    ddp, optimizer = DDP(model.to(device), [rank], rank, process_group=group), sgd(model)
    scaler, start, end = torch.amp.GradScaler("cuda"), torch.cuda.Event(True), torch.cuda.Event(True)
    start.record()
    for x in batches(optimizer):
        x = x.pin_memory().cuda(non_blocking=True).to(rank).to(device="cuda") + torch.zeros(3, device=rank)
        with torch.autocast("cuda"), torch.cuda.device(rank), torch.cuda.stream(torch.cuda.Stream()):
            loss = error(checkpoint(lambda y: y * torch.ones(3, device="cuda"), ddp(x), use_reentrant=False))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    end.record()
    torch.cuda.synchronize()
    dist.barrier(device_ids=[torch.cuda.current_device()])
    assert start.elapsed_time(end) > 0

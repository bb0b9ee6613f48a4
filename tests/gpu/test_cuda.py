"""What only a real GPU has: fused kernels, cuDNN, Triton, graphs and NCCL's options.

The simulator runs what it can of these, with the CPU's kernels, which keeps the scenarios themselves right.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from support import platforms
from support.in_parts import batches_of, first_batch_of, fit_loss
from support.models import linear_and_norm
from support.ranks import assert_matches_one_process, assert_raised, data, error, launch, net, run, sgd

SMALL_BUCKETS = {"bucket_cap_mb": 1e-4}


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_with_a_scaler_that_overflows_on_one_rank(fused):
    def scenario(job):
        torch.set_default_dtype(torch.float32)
        model, kind = job.replicate(net(), **SMALL_BUCKETS), torch.get_default_device().type
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=fused)
        scaler = torch.amp.GradScaler(kind, init_scale=256.0)
        for step in range(6):
            optimizer.zero_grad()
            with torch.autocast(kind, torch.float16):
                losses = {rank: error(model(data(rank, step)).float()) for rank in job.ranks}
            scaler.scale(job.mean(lambda r: losses[r] * (torch.inf if (r, step) == (1, 3) else 1))).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
        return model

    assert_matches_one_process(scenario, tolerance=5e-3)


def test_fused_optimizers():
    def scenario(job):
        models = nn.ModuleList(job.replicate(net(), **SMALL_BUCKETS) for _ in range(2))
        for model, kind in zip(models, (torch.optim.Adam, torch.optim.AdamW), strict=True):
            job.train(model, steps=6, optimizer=kind(model.parameters(), 0.01, fused=True))
        return models

    assert_matches_one_process(scenario, tolerance=1e-7)


@pytest.mark.devices("cuda")
def test_torch_compile():
    def scenario(job):
        torch._inductor.config.compile_threads = 1
        model = job.replicate(net(), **SMALL_BUCKETS)
        job.train(model if job.is_reference else torch.compile(model), steps=6)
        return model

    assert_matches_one_process(scenario, tolerance=1e-8)


def test_cudnn_benchmark_sees_new_shapes_while_paths_differ():
    def scenario(job):
        torch.set_default_dtype(torch.float32)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        model = job.replicate(nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(4)), **SMALL_BUCKETS)

        def loss_of(rank, step):
            x = data(rank, step, 4, 8, 8 + step, 8)
            for layer in model[: 3 if rank and step >= 4 else 4]:
                x = layer(x).tanh()
            return error(x)

        return job.train(model, loss_of, 8)

    assert_matches_one_process(scenario, tolerance=1e-4)


@pytest.mark.parametrize(("half", "layout"), [(False, torch.contiguous_format), (True, torch.channels_last)])
def test_the_fused_kernels_of_sync_batch_norm(half, layout):
    def scenario(job):
        torch.set_default_dtype(torch.float32 if half else torch.float64)
        model = nn.Sequential(nn.Conv2d(3, 4, 2, bias=False), nn.BatchNorm2d(4)).to(memory_format=layout)
        model = model if job.is_reference else job.replicate(instep.SyncBatchNorm.convert_sync_batchnorm(model))
        optimizer = sgd(model)
        for step in range(5):
            optimizer.zero_grad()
            images = torch.cat([data(r, step, 0 if (r, step) == (1, 3) else 2 + r, 3, 4, 4) for r in job.ranks])
            with torch.autocast(images.device.type, torch.float16, enabled=half):
                output = model(images.contiguous(memory_format=layout))
            total = output.to(images.dtype).sin().sum()
            (total / len(images) if job.is_reference else instep.global_mean(total, len(images))).div(10).backward()
            optimizer.step()
        return dict(model.state_dict())

    assert_matches_one_process(scenario, tolerance=2e-2 if half else 1e-8)


@pytest.mark.devices("cuda")
def test_the_capture_of_a_whole_step_is_refused():
    def scenario(job):
        model, x = job.train(job.replicate(net())), data(0, 0)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            (model[0].bias * x).sum().backward()

    assert_raised(launch(scenario), instep.InstepError, "captured in a CUDA graph")


@pytest.mark.devices("cuda")
def test_a_captured_model_trains():
    def scenario(job):
        model = net()
        call = model if job.is_reference else torch.cuda.make_graphed_callables(model, (data(0, 0),))
        if not job.is_reference:
            instep.replicate(model, **SMALL_BUCKETS)
        job.train(call, steps=6)
        return model

    assert_matches_one_process(scenario)


def with_norm():
    return linear_and_norm(nn.Tanh(), nn.Linear(3, 3))


def captured(model, how):
    """Capture the model in a CUDA graph. That runs the model, which must not count."""
    if how == "reduce-overhead":
        torch._inductor.config.compile_threads = 1
        return torch.compile(model, mode=how)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    torch.cuda.make_graphed_callables(model, (data(0, 0, 3, 3),))
    model.load_state_dict(state)
    return model


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("how", ["make_graphed_callables", "reduce-overhead"])
def test_a_captured_model_trains_on_several_parts_and_batches_for_a_step(how):
    def scenario(job):
        model = with_norm()
        call, optimizer = model if job.is_reference else captured(model, how), sgd(model)
        if not job.is_reference:
            instep.replicate(model, **SMALL_BUCKETS)
        for index, batch in enumerate(batches_of(job, rows=12 * 14)):
            batch.backward(lambda x: error(call(x)))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    assert_matches_one_process(scenario, tolerance=1e-8)


@pytest.mark.devices("cuda")
def test_a_captured_model_is_refused_in_a_map_that_needs_gradients():
    def scenario(job):
        first_batch_of(job).map(instep.replicate(captured(with_norm(), "make_graphed_callables")))

    assert_raised(launch(scenario), instep.InstepError, "each replay overwrites")


@pytest.mark.devices("cuda")
def test_inductor_gives_the_same_dropout_masks_on_any_number_of_ranks_and_with_no_purity_check():
    def scenario(job, check_purity):
        torch._inductor.config.compile_threads = 1
        layers = [each for _ in range(2) for each in (nn.Linear(400, 400), nn.Dropout(0.3))]
        model = job.replicate(nn.Sequential(nn.Linear(3, 400), *layers), bucket_cap_mb=1)
        loss_of = torch.compile(lambda x: error(model(x)))
        fit_loss(model, batches_of(job, rows=36, check_purity=check_purity), loss_of)
        return model

    torch.testing.assert_close(run(lambda job: scenario(job, True))[0], run(lambda job: scenario(job, False), 1)[0])


@pytest.mark.devices("cuda")
def test_the_private_communicator_has_the_users_options():
    if platforms.current.backend == "gloo":
        pytest.skip("NCCL refused")

    def scenario(job):
        options, made, real = dist.ProcessGroupNCCL.Options(), [], dist.ProcessGroupNCCL
        options.is_high_priority_stream, options.config.max_ctas = True, 2
        group = dist.new_group([0, 1], backend="nccl", pg_options=options)

        def watched(*arguments):
            made.append(real(*arguments))
            return made[-1]

        watched.Options, dist.ProcessGroupNCCL = real.Options, watched
        instep.verify(job.train(instep.replicate(net(), process_group=group)))
        return [(each.options.is_high_priority_stream, each.options.config.max_ctas) for each in made]

    assert run(scenario) == [[(True, 2)]] * 2

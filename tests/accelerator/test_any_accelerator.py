"""Whatever library the user chose, models that span devices, and the demo."""

import gc
import importlib.util
import os
import re
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from support import platforms, scripts, sim
from support.ranks import assert_matches_one_process, assert_raised, data, error, launch, net, run, sgd


@pytest.mark.devices("sim")
def test_a_registered_backend_gets_the_users_options():
    def scenario(job):
        calls, kept = [], []

        def create(common, options):
            calls.append([common.group_rank, common.global_ranks_in_group, options])
            kept.append(backend := sim.communicator(common.store, common.group_rank, common.group_size, None))
            return backend

        dist.Backend.register_backend("mine", create, extended_api=True, devices=["sim"])
        group = dist.new_group([0, 1], backend="sim:mine", pg_options="urgent")
        type(kept[0]).options = "urgent"  # where torch's own backends show theirs
        instep.verify(job.train(instep.replicate(net(), process_group=group)))
        return calls

    assert run(scenario) == [[[rank, [0, 1], "urgent"]] * 2 for rank in range(2)]


@pytest.mark.devices("sim")
def test_a_group_without_a_backend_for_the_device_is_refused():
    results = launch(lambda job: instep.replicate(net(), process_group=dist.new_group([0, 1], backend="gloo")))
    assert_raised(results, instep.InstepError, "no backend for tensors on sim:0")


@pytest.mark.devices("sim")
@pytest.mark.parametrize("doing", ["backward", "optimizer.step", "instep.global_mean"])
def test_the_capture_of_a_graph_is_refused(doing):
    def scenario(job):
        model = job.train(job.replicate(net()))
        loss = error(model(data(0, 0)))
        torch.sim.is_current_stream_capturing = lambda: True
        {"backward": loss.backward, "optimizer.step": sgd(model).step}.get(doing, lambda: instep.global_mean(loss, 1))()

    assert_raised(launch(scenario), instep.InstepError, doing, "captured in a SIM graph", "make_graphed_callables")


def test_a_model_on_the_cpu_and_the_device(transport):
    def scenario(job):
        model = job.replicate(nn.ModuleList([net(), net().cpu(), net()]), bucket_cap_mb=1e-5)
        device = torch.get_default_device()
        return job.train(model, lambda r, i: error(model[2](model[1](model[0](data(r, i)).cpu()).to(device))), 6)

    assert_matches_one_process(scenario)


@pytest.mark.parametrize("hook", [None, "allreduce_hook"])
def test_the_drop_in_moves_its_inputs_and_runs_a_hook(hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    def scenario(job):
        model = net()
        if job.is_reference:
            return job.train(model)
        wrapper = instep.DistributedDataParallel(job.scramble(model), [torch.get_default_device().index])
        if hook:
            wrapper.register_comm_hook(None, getattr(default_hooks, hook))
        return job.train(model, lambda r, i: error(wrapper(data(r, i).cpu())))

    assert_matches_one_process(scenario)


def test_data_parallel_splits_own_methods():
    def scenario(job):
        model, device = job.replicate(net()), torch.get_default_device()
        if job.is_reference:
            return job.train(model)
        other = torch.device(device.type, (device.index + 1) % torch.accelerator.device_count())
        job.train(instep.DataParallel(model, [device, other]))
        return model

    assert_matches_one_process(scenario)


def test_the_devices_rng_follows_the_parts_and_a_checkpoint(tmp_path):
    def scenario(_):
        module = torch.get_device_module(instep.init(seed=0).device)

        def state():
            return hash(tuple(module.get_rng_state().tolist()))

        outside = state()
        in_parts = [each for batch in instep.Batches(range(4), 2, parts=2) for each in batch.map(lambda _: state())]
        assert state() == outside
        instep.save(tmp_path / "run.pt")
        module.manual_seed_all(1)
        instep.load(tmp_path / "run.pt")
        assert state() == outside
        return in_parts

    (one,), (first, second) = run(scenario, 1), run(scenario, 2)
    assert len(set(one)) == 4 and one == first == second


@pytest.mark.timeout(300)
def test_the_demo_learns_on_two_ranks(tmp_path):
    if not importlib.util.find_spec("sklearn"):
        pytest.skip("the demo needs scikit-learn")
    source = f"""
        import os, sys, torch
        from support import platforms
        platform = platforms.ALL[sys.argv[1]]()
        platform.enter(int(os.environ["RANK"]), 2)
        sys.path.insert(0, "{scripts.ROOT}/examples")
        if platform.backend == "gloo":
            torch.distributed.init_process_group("gloo")
        import convnet
        convnet.main(epochs=3)
        assert torch.accelerator.max_memory_allocated() if platform.name == "cuda" else platform.launches()
    """
    output = scripts.finish([*scripts.torchrun(), scripts.write(tmp_path, source), platforms.current.name], limit=280)
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) >= 95
    assert "the weights are identical on all 2 ranks" in output


@pytest.mark.devices("sim")
def test_a_plugin_for_nccl_gets_options_of_its_own_the_models_device_and_no_watchdog():
    """From torch 2.16 on, NCCL is a plugin that writes into the options that it is given."""

    def scenario(job):
        calls, kept, users = [], [], types.SimpleNamespace(is_high_priority_stream=True)

        def create(common, options):
            options.group_name = common.group_id
            device = getattr(getattr(common, "process_group", None), "bound_device_id", "not offered")
            calls.append([options.is_high_priority_stream, os.getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING"), str(device)])
            kept.append(backend := sim.communicator(common.store, common.group_rank, common.group_size, None))
            return backend

        dist.Backend.register_backend("nccl9", create, extended_api=True, devices=["sim"])
        group = dist.new_group([0, 1], backend="sim:nccl9", pg_options=users)
        type(kept[0]).options, before = users, dict(vars(users))
        instep.verify(job.train(instep.replicate(net(), process_group=group)))
        assert vars(users) == before and "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ
        return calls[1]

    for is_urgent, watchdog, device in run(scenario):
        assert (is_urgent, watchdog) == (True, "0") and device in ("sim:0", "not offered")


@pytest.mark.slow
def test_a_load_before_replicate_starts_a_group_for_the_device(tmp_path):
    source = """
        import os, sys, torch, instep
        from support import platforms
        from support.ranks import net
        device = platforms.ALL[sys.argv[1]]().enter(int(os.environ["RANK"]), 2)
        model = net().to(device)
        instep.load("run.pt", missing_ok=True, model=model)
        instep.replicate(model)
        print(torch.distributed.get_backend_config())
    """
    command = [*scripts.torchrun(), scripts.write(tmp_path, source), platforms.current.name]
    library = {"sim": "sim:simccl", "cuda": "cuda:nccl"}[platforms.current.name]
    assert scripts.finish(command, cwd=tmp_path).count(library) == 2


def test_a_forked_worker_frees_no_event_of_the_device():
    def scenario(job):
        job.train(job.replicate(net()), steps=5)
        torch.set_default_device(None)
        loader = torch.utils.data.DataLoader([1, 2], num_workers=1, worker_init_fn=lambda _: gc.collect())
        return [batch.item() for batch in loader]

    assert run(scenario) == [[1, 2]] * 2

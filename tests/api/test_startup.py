"""`replicate` at start-up: its arguments, the first broadcast, launchers, and forked workers."""

import gc
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from support import scripts
from support.ranks import Job, alone, assert_raised, data, error, launch, net, run, sgd

pytestmark = pytest.mark.devices("cpu")
SCRIPT = """
    import os, sys, torch, instep
    from support.ranks import Job, net

    def main(rank, size, store=None):
        if store:
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
        torch.manual_seed(rank)
        model = Job(rank, size).train(instep.replicate(net()))
        torch.save(model.state_dict(), f"{rank}.pt")

    if __name__ == "__main__" and sys.argv[1:]:
        torch.multiprocessing.spawn(main, (2, f"file://{os.getcwd()}/store"), 2)
    elif __name__ == "__main__":
        main(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
"""


@pytest.mark.parametrize(
    ("launcher", "choice"),
    [("python", ""), ("torchrun", "group"), pytest.param("spawn", "auto", marks=pytest.mark.slow)],
)
@pytest.mark.quick(1)
def test_one_script_under_each_launcher_exits_cleanly(launcher, choice, tmp_path):
    script = scripts.write(tmp_path, SCRIPT)
    command = [*scripts.torchrun(), script] if launcher == "torchrun" else [sys.executable, script]
    output = scripts.finish(command + ["spawn"] * (launcher == "spawn"), cwd=tmp_path, INSTEP_TRANSPORT=choice)
    assert output == ""
    size = 1 if launcher == "python" else 2

    def reference(_):
        torch.set_default_dtype(torch.float32)
        return Job(None, size).train(net()).state_dict()

    expected = alone(reference)
    for rank in range(size):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


def test_iterators_that_a_script_keeps_are_closed_quietly_at_exit(tmp_path):
    source = """
        import itertools, torch, instep

        model, kept = instep.replicate(torch.nn.Linear(2, 2)), []
        for rows in (lambda *_: itertools.repeat(torch.ones(2)), torch.ones(40, 2)):
            batches = iter(instep.Batches(rows, 8))
            (batch := next(batches)).backward(lambda x: model(x).sum())
            kept += [batches, batch]
    """
    assert scripts.finish([sys.executable, scripts.write(tmp_path, source)]) == ""


def test_a_forked_worker_leaves_a_discarded_process_group_to_its_rank():
    def scenario(job):
        model = job.replicate(net())
        gc.disable()
        garbage = [dist.ProcessGroupGloo(dist.HashStore(), 0, 1)]
        garbage.append(garbage)
        del garbage
        batches = instep.Batches(range(4), 4, num_workers=1, worker_init_fn=lambda _: gc.collect(), timeout=10)
        assert job.train(model) is model
        return [batch.map(lambda part: [part.tolist()]) for batch in batches]

    assert run(scenario) == [[[[0, 1], [2, 3]]]] * 2


def on_meta():
    return nn.Sequential(net(), nn.Linear(3, 3, device="meta"))


@pytest.mark.parametrize(
    ("call", "kind", "phrase"),
    [
        (lambda: instep.replicate(net().parameters()), TypeError, "takes a torch.nn.Module, but got a generator"),
        (lambda: instep.replicate(nn.Linear), TypeError, "the class Linear"),
        (lambda: instep.replicate(on_meta()), RuntimeError, "1.bias of Sequential is on the meta device"),
        (lambda: instep.replicate(net(), ignore=["0.wieght"]), ValueError, "Did you mean '0.weight'"),
        (lambda: instep.replicate(net(), ignore="2"), ValueError, "Did you mean '2.*'"),
        (lambda: instep.replicate(net(), ignore=[torch.ones(1)]), TypeError, "ignore holds a Tensor"),
        (lambda: instep.replicate(net(), on_drift="fix"), ValueError, "'heal'"),
        (lambda: instep.replicate(net(), timeout=0), ValueError, "timeout is 0"),
        (lambda: instep.replicate(net(), timeout="5"), TypeError, "seconds"),
        (lambda: instep.replicate(net(), bucket_cap_mb=float("nan")), ValueError, "bucket_cap_mb is nan"),
        (lambda: instep.replicate(nn.BatchNorm1d(3), buffers=["running_mean"]), TypeError, "Pass a dict"),
        (lambda: instep.replicate(nn.BatchNorm1d(3), buffers={"running_man": "sum"}), ValueError, "'running_mean'"),
        (lambda: instep.replicate(nn.BatchNorm1d(3), buffers={"weight": "sum"}), ValueError, "matches no buffer"),
        (lambda: instep.replicate(nn.BatchNorm1d(3), buffers={"*": "add"}), ValueError, "'sum', 'mean'"),
        (lambda: instep.sync(instep.replicate(net()), 3), TypeError, "a int, which has no state"),
        (lambda: instep.sync(sgd(net())), ValueError, "Call instep.replicate on its model"),
        (lambda: instep.replicate(net(), overlap="no"), TypeError, "True or False"),
        (lambda: os.environ.update(INSTEP_OVERLAP="off") or instep.replicate(net()), ValueError, "0 or 1"),
        (lambda: instep.replicate(net(), process_group=[0]), TypeError, "new_group"),
        (lambda: instep.replicate(net(), process_group=dist.GroupMember.NON_GROUP_MEMBER), ValueError, "not in"),
        (lambda: os.environ.update(INSTEP_TRANSPORT="tcp") or instep.replicate(net()), ValueError, "'tcp'"),
        (lambda: instep.sync(instep.replicate(net())[0]), ValueError, "not a submodule"),
        (lambda: instep.verify(net()), ValueError, "not replicated"),
        (lambda: instep.release(net()), ValueError, "not replicated"),
        (lambda: instep.no_sync(net()).__enter__(), ValueError, "not replicated"),
        (lambda: delattr(torch._C, "_current_graph_task_id") or instep.replicate(net()), RuntimeError, "Install a"),
    ],
)
def test_wrong_use_names_its_cause(call, kind, phrase):
    results = launch(lambda job: call(), 0, reference=True)
    assert_raised(results, kind, phrase)
    assert_raised(results, instep.InstepError)


def test_stock_wrapper_is_refused():
    results = launch(lambda job: instep.replicate(nn.Sequential(nn.parallel.DistributedDataParallel(net()))))
    assert_raised(results, instep.InstepError, "DistributedDataParallel", "Remove the wrapper")


def test_meta_and_dtensor_parameters_may_be_ignored():
    def scenario(job):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        model = on_meta()
        model.shard = nn.Parameter(distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)]))
        with pytest.raises(instep.InstepError, match="shard of Sequential is a DTensor"):
            instep.replicate(model, ignore=["1.*"])
        instep.replicate(model, ignore=["1.*", "shard"])
        job.train(model[0])
        instep.verify(model)

    run(scenario)


def test_ignored_parameters_stay_local(transport):
    def scenario(job):
        model = job.replicate(net(), ignore=["2.*"])
        optimizer = sgd(model)
        for step in range(100):
            optimizer.zero_grad()
            error(model(data(job.rank, step))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
        instep.verify(model)
        return model

    first, second = run(scenario)
    assert torch.equal(first["0.weight"], second["0.weight"]) and not torch.equal(first["2.bias"], second["2.bias"])


def test_compiled_autograd_is_refused():
    def scenario(job):
        model = job.replicate(net())
        torch._dynamo.config.compiled_autograd = True
        torch.compile(lambda x: error(model(x)).backward(), backend="eager")(data(job.rank, 0))

    assert_raised(launch(scenario), instep.InstepError, "compiled autograd")


def test_optimizer_in_backward_is_refused_before_it_steps():
    def scenario(job):
        model = job.replicate(net())
        optimizer, before = sgd(model), model[2].bias.clone()
        model[2].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        with pytest.raises(instep.InstepError, match=r"SGD\.step\(\) ran inside backward"):
            error(model(data(job.rank, 0))).backward()
        assert torch.equal(model[2].bias, before)

    run(scenario)


def test_replicate_before_the_group_exists_is_refused(tmp_path):
    def scenario(job):
        dist.destroy_process_group()
        model = instep.replicate(net())
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=job.rank, world_size=2)
        job.train(model)

    assert_raised(launch(scenario), instep.InstepError, "before the process group existed")


def test_group_destroyed_and_started_again(transport):
    ports = [scripts.reserve_port(), scripts.reserve_port()]

    def scenario(job):
        for port in ports:
            dist.barrier()
            dist.destroy_process_group()
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=job.rank, world_size=2)
            model = job.train(job.replicate(net()))
            instep.verify(model)
        dist.destroy_process_group()
        with pytest.warns(instep.InstepWarning, match="local now"):
            job.train(model, steps=1 + job.rank)

    run(scenario)


def test_a_forked_worker_trains_locally_and_leaves_the_rank_working(transport):
    def scenario(job):
        model = job.train(job.replicate(net()))
        if (child := os.fork()) == 0:
            job.train(model, steps=1 + job.rank)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        instep.verify(job.train(model))

    run(scenario)


def test_nothing_is_left_in_dev_shm_after_kill(tmp_path):
    def scenario(job):
        job.train(job.replicate(net()))
        (mapping,) = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/" in line]
        (tmp_path / str(job.rank)).write_text(mapping)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    launch(scenario)
    for rank in range(2):
        *_, path, note = (tmp_path / str(rank)).read_text().split()
        assert path.startswith("/dev/shm/instep-") and note == "(deleted)" and not Path(path).exists()

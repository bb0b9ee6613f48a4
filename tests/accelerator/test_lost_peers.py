"""A peer that dies or stalls must not leave the device spinning, nor let its garbage into a step or a checkpoint."""

import copy
import io
import os
import time

import pytest
import torch
import torch.distributed as dist

import instep
from support import platforms, scripts, sim
from support.failures import freeze_self
from support.in_parts import batches_of, fit_loss
from support.models import linear_and_norm
from support.ranks import assert_raised, assert_same_bits, data, error, launch, net, sgd


def die():
    os._exit(0)


def until_rank_1_leaves_after_the_header(job, leave, delay_ms=20_000, **options):
    """Rank 1's host has finished a backward whose collectives its device has not begun."""
    model = job.replicate(net(), **options)
    optimizer, x = sgd(model), data(job.rank, 0)
    job.train(model, optimizer=optimizer)
    platforms.synchronise()
    optimizer.zero_grad()
    platforms.dawdle(delay_ms * (job.rank == 1))
    error(model(x)).backward()
    return model, optimizer, leave if job.rank == 1 else lambda: None


@pytest.mark.quick(1)
@pytest.mark.parametrize("size", [2, 3])
def test_a_peer_that_dies_after_the_header_ends_the_wait_for_a_value(size):
    def scenario(job):
        model, optimizer, maybe_leave = until_rank_1_leaves_after_the_header(job, die)
        maybe_leave()
        with pytest.raises(instep.PeerError, match="rank 1 left"):
            model[0].weight.grad.sum().item()
        torch.save(model.state_dict(), io.BytesIO())  # no step has used the aborted gradient
        optimizer.step()

    results = launch(scenario, size, timeout=600, absent=[1], limit=40)
    assert_raised(results[::2], instep.PeerError, "rank 1 left", "died without a word")


@pytest.mark.devices("sim")  # a real GPU goes on working for a frozen process
def test_a_peer_that_freezes_after_the_header_is_named_at_the_timeout():
    def scenario(job):
        model, _, maybe_leave = until_rank_1_leaves_after_the_header(job, freeze_self, timeout=2)
        maybe_leave()
        model[0].weight.grad.sum().item()

    assert_raised(launch(scenario, absent=[1], limit=15)[:1], instep.StallError, "rank 1", "gives no answer")


def test_weights_that_took_an_aborted_gradient_cannot_be_saved():
    def scenario(job):
        model, optimizer, maybe_leave = until_rank_1_leaves_after_the_header(job, die)
        optimizer.step()
        maybe_leave()
        state = model.state_dict()
        with pytest.raises(instep.PeerError, match="rank 1 left"):
            torch.save(state, io.BytesIO())  # this has begun before anybody knows
        saves = [model.state_dict, model[0].state_dict, optimizer.state_dict, lambda: copy.deepcopy(model)]
        for save in [*saves, lambda: torch.save(model, io.BytesIO()), lambda: torch.save(state, io.BytesIO())]:
            with pytest.raises(instep.PeerError, match=r"cannot be saved(.|\n)*rank 1 left"):
                save()
        instep.release(model)
        return list(model.state_dict())

    assert launch(scenario, absent=[1], limit=15)[0] == list(net().state_dict())


@pytest.mark.quick(1)
@pytest.mark.parametrize("case", ["plain", "bitwise", "norm layer"])
def test_after_a_peer_dies_in_batch_backward_the_weights_can_be_saved_unless_buffers_came_from_it(case):
    def scenario(job):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(case == "bitwise")
        model = job.replicate(linear_and_norm() if case == "norm layer" else net())
        *earlier, last = batches_of(job, rows=48, parts=2, bitwise=case == "bitwise")
        before = copy.deepcopy(fit_loss(model, earlier, lambda x: error(model(x))))
        model.zero_grad()
        platforms.synchronise()
        platforms.dawdle(20_000 * job.rank)  # rank 1's host ends the batch, and its device never begins it
        loss = last.backward(lambda x: error(model(x)))
        die() if job.rank == 1 else None
        with pytest.raises(instep.PeerError, match="rank 1 left"):
            loss.item()
        torch.save(model.state_dict(), io.BytesIO())
        return model.state_dict(), before

    result, _ = launch(scenario, timeout=600, absent=[1], limit=40)
    if case == "norm layer":
        assert_raised([result], instep.PeerError, "cannot be saved")
    else:
        assert isinstance(result, tuple), result.trace
        assert_same_bits(*result)


@pytest.mark.parametrize(("leave", "kind"), [(die, instep.PeerError), (lambda: time.sleep(60), instep.StallError)])
def test_a_handler_can_save_the_last_good_weights(leave, kind):
    def scenario(job):
        model = job.train(job.replicate(net(), bucket_cap_mb=1e-5))
        if job.is_reference:
            return model
        job.replicate(net(), timeout=2)
        platforms.synchronise()
        leave() if job.rank == 1 else None
        with pytest.raises(kind, match="rank 1"):
            job.train(model)
        platforms.synchronise()
        return model.state_dict()

    saved, _, expected = launch(scenario, reference=True, absent=[1], limit=15)
    torch.testing.assert_close(dict(saved), expected)


def test_a_peer_that_has_finished_its_collectives_may_leave():
    def scenario(job):
        model = job.train(job.replicate(net()))
        platforms.synchronise()
        die() if job.rank == 1 else None
        time.sleep(2.5)
        return list(model.state_dict())

    assert launch(scenario, absent=[1])[0] == list(net().state_dict())


def test_a_rank_that_ends_by_an_exception_waits_for_nobody(tmp_path):
    source = """
        import os, sys, time, torch, instep
        from support import platforms
        from support.ranks import Job, net
        job = Job(int(os.environ["RANK"]), 2)
        platforms.current = platforms.ALL[sys.argv[1]]()
        torch.set_default_device(platforms.current.enter(job.rank, 2))
        if platforms.current.backend == "gloo":
            torch.distributed.init_process_group("gloo")
        job.train(instep.replicate(net()))
        if job.rank == 1:
            raise ValueError("a bad batch")
        time.sleep(600)
    """
    command = [*scripts.torchrun(), scripts.write(tmp_path, source), platforms.current.name]
    output = scripts.finish(command, status=1, limit=90)
    assert "ValueError: a bad batch" in output and "SIGABRT" not in output and "SIGSEGV" not in output


@pytest.mark.parametrize("group_of_loss", [lambda: None, dist.new_group], ids=["default", "another"])
@pytest.mark.parametrize("after_the_header", [False, True])
@pytest.mark.quick(2)
def test_a_peer_that_dies_in_the_scripts_own_collective_ends_the_wait_for_the_loss(group_of_loss, after_the_header):
    def scenario(job):
        group, total = group_of_loss(), torch.ones(())
        dist.all_reduce(total, group=group)
        model, _, maybe_leave = until_rank_1_leaves_after_the_header(job, die, delay_ms=20_000 * after_the_header)
        if not after_the_header:
            platforms.synchronise()
            time.sleep(0.5)  # for the peer's last bytes
        maybe_leave()
        dist.all_reduce(total, group=group)
        total.item()
        return model

    assert_raised(launch(scenario, timeout=600, absent=[1], limit=25)[:1], instep.PeerError, "rank 1 left")


@pytest.mark.devices("sim")
@pytest.mark.parametrize(("leave", "phrase"), [(die, "rank 1 left"), (lambda: time.sleep(60), "gave up after 2 s")])
def test_the_wait_for_a_library_to_connect_ends(leave, phrase):
    def scenario(job):
        def connect(*arguments):
            leave() if job.rank == 1 else None
            return sim.communicator(*arguments)

        plugins = dist.Backend._plugins
        plugins["SIMCCL"] = plugins["SIMCCL"]._replace(creator_fn=connect)
        job.train(job.replicate(net(), timeout=2))

    assert_raised(launch(scenario, timeout=600, absent=[1], limit=20)[:1], instep.InstepError, phrase)

"""One short job on the device for each feature whose own tests stay on the CPU, or make up what a GPU would do.

The GPU suite runs the slow tests of this folder too.
"""

import logging
import logging.handlers
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import instep
from instep._parts.balance import Balancer
from support import platforms
from support.in_parts import PlainBatch, batches_of, fit, fit_loss
from support.job import Augmented, descend, dropping_net
from support.ranks import assert_matches_one_process, data, error, net
from support.surviving import Training, assert_survives, rows


@pytest.mark.parametrize("way", ["backward", pytest.param("recompute", marks=pytest.mark.slow)])
def test_a_part_that_runs_out_of_memory_is_cut_again(way):
    copies = 2**19 if platforms.current.name == "cuda" else 2**14  # CUDA's allocator takes segments of up to 20 MB
    bytes_for_a_sample = 3 * copies * 8  # in each of the four tensors that a backward pass has at its peak

    def scenario(job):
        error(net()(data(0, 0))).backward()  # cuBLAS takes a workspace from the allocator for each thread
        model = job.replicate(net())
        batches = batches_of(job, rows=48, parts=1 if job.is_reference else "auto")

        def widened(x):
            return model(x)[..., None].repeat(1, 1, copies).tanh().sin().mean(2)

        def step(batch):
            if way == "backward":
                return batch.backward(lambda x: error(widened(x)))
            error(batch.map(widened, **{} if job.is_reference else {"recompute": True})).backward()

        if job.rank == 1:
            platforms.current.limit_memory(16 * bytes_for_a_sample)  # its first part has six samples
        fit(model, batches, step)
        assert job.is_reference or batches.parts > 2
        return model

    assert_matches_one_process(scenario)


@pytest.mark.slow
def test_an_embedding_table_of_which_few_rows_are_read():
    size = 50_000 if platforms.current.name == "cuda" else 5_000

    def scenario(job):
        model, device = job.replicate(nn.Sequential(nn.Embedding(size, 32), nn.Linear(32, 3))), data(0, 0).device
        ids = torch.randint(size, (10 * 16, 4), generator=torch.Generator().manual_seed(0), device="cpu")
        if job.is_reference:
            batches = [PlainBatch(whole, 4) for whole in ids.to(device).split(16)]
        else:
            batches = instep.Batches(ids, 16, parts=4, device=device)

        def step(batch):
            return batch.backward(lambda x: error(model(x)))

        return fit(model, batches, step, torch.optim.AdamW(model.parameters(), 0.01)), model.state_dict()

    assert_matches_one_process(scenario, tolerance=1e-8)


@pytest.mark.parametrize("is_mixed", [False, pytest.param(True, marks=pytest.mark.devices("sim"))])
def test_balance_moves_parts_and_changes_no_result(is_mixed):
    """The device's events time the parts. Other tests may share the GPU, so made-up times replace what they say."""

    def scenario(job):
        model, counts, record_time = job.replicate(net()), [], Balancer._record_time
        logging.getLogger("instep").addHandler(log := logging.handlers.BufferingHandler(9))
        if is_mixed and not job.is_reference:
            torch.sim.get_device_name = lambda: f"model {job.rank}"

        def record_made_up_time(balancer, parts, seconds):
            assert 0 <= seconds < math.inf
            record_time(balancer, parts, parts * (1 + 2 * job.rank))

        def step(batch):
            seen = []
            loss = batch.backward(lambda x: seen.append(1) or error(model(x)))
            counts.append(len(seen))
            platforms.synchronise()  # so that the times have come
            return loss

        Balancer._record_time = record_made_up_time
        losses = fit(model, batches_of(job, rows=12 * 18, balance=True), step)
        assert job.is_reference or (counts[0], counts[-1]) == (2, 1 if job.rank else 3)
        if job.rank == 0 and torch.accelerator.device_count() == 1:  # several GPUs may really differ
            (line,) = (record.getMessage() for record in log.buffer)
            assert ("devices differ (model 0, model 1)" in line) == is_mixed
        return losses, model.state_dict()

    assert_matches_one_process(scenario)


def test_a_stream_that_workers_read():
    def scenario(job):
        instep.init(seed=0)
        model, device = instep.replicate(dropping_net()), data(0, 0).device
        torch.set_default_device(None)  # a forked worker cannot use the device
        batches = instep.Batches(rows, 12, parts=4, device=device, num_workers=0 if job.is_reference else 1)
        return fit_loss(model, batches, lambda x, y: F.cross_entropy(model(x), y))

    assert_matches_one_process(scenario)


def test_a_run_with_a_sharded_optimizer_resumes_from_a_checkpoint(tmp_path):
    """The reference is not interrupted. The ranks save in the background, and load into new objects."""

    def made(job):
        model = instep.replicate(dropping_net())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        batches = instep.Batches(Augmented(), 10, parts=4, shuffle=True, seed=0, device=data(0, 0).device)
        return {
            "model": model,
            "optimizer": optimizer if job.is_reference else instep.shard(optimizer),
            "batches": batches,
        }

    def train(model, optimizer, batches, last_step=None):
        for batch in batches:
            descend(model, optimizer, batch)
            if batch.step == last_step:
                break
        return model

    def scenario(job):
        instep.init(seed=0)
        things = made(job)
        if not job.is_reference:
            train(**things, last_step=1)
            instep.save(tmp_path / "run.pt", wait=False, **things)
            instep.load(tmp_path / "run.pt", **(things := made(job)))
        return train(**things)

    assert_matches_one_process(scenario, tolerance=1e-8)


@pytest.mark.slow
def test_a_job_survives_a_kill_and_takes_the_rank_back(tmp_path):
    class Killed(Training):
        def loss(self, x, y):
            self.die_at(2, 1, "in a part")
            return super().loss(x, y)

    def train():
        return Killed(steps=8, ranks=2, parts=4).run()

    assert_survives(train, tmp_path, ["in a part"], ranks=2, ends_with=2)

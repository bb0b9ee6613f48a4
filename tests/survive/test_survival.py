"""A job that loses ranks ends with the weights of one process, and with no checkpoint file."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import instep
from instep._checkpoint import checkpoint_file
from instep._engine.collectives.transfer import TreeTransfer
from instep._engine.gradients.sync import GradientSync
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import runtime
from instep._survive import lease
from instep._survive.membership import Membership
from instep._survive.parts_loop import RetryingPartsLoop
from instep._transport.shm.segment import Segment
from support import platforms, scripts, surviving
from support.job import Augmented, dropping_net
from support.surviving import (
    Training,
    assert_survives,
    die,
    die_in,
    is_rank,
    rows,
    survive,
)

pytestmark = pytest.mark.devices("cpu", "sim")


@pytest.mark.quick(1)
def test_kills_in_a_part_a_commit_and_a_barrier(transport, tmp_path):
    def train():
        run = Training(steps=16)
        die_in(GradientSync, "_average_all", "average", lambda *_: run.is_at(1, rank=0))
        die_in(GradientSync, "_commit", "commit", lambda *_: run.is_at(4, rank=2))
        die_in(RetryingPartsLoop, "_final_barrier", "final barrier", lambda *_: run.is_at(7, rank=1))
        run.optimizer.register_step_post_hook(lambda *_: run.die_at(10, 0, "step"))
        run.after_step = lambda: 1 / (not (run.is_at(13, rank=1) and surviving.once("error")))
        result = run.run()
        total = torch.ones(1, device="cpu")
        if dist.is_initialized():
            dist.all_reduce(total)
            assert (run.job.rank, run.job.size, total.item()) == (dist.get_rank(), dist.get_world_size(), run.job.size)
        return result

    outcome = assert_survives(train, tmp_path, ["average", "commit", "final barrier", "step", "error"])
    assert len(outcome.results) == 3 and not (tmp_path / "run.pt").exists()
    assert outcome.log.count("instep: lost rank") == 5 and "lost rank 0 of 3, and went on with 2 after" in outcome.log


@pytest.mark.quick(1)
def test_kills_in_backward_and_in_map(transport, tmp_path):
    def train():
        run = Training(steps=8)

        def loss_of(x, y):
            run.die_at(2, 0, "backward")
            return run.loss(x, y)

        def descend(batch):
            run.optimizer.zero_grad()
            with torch.no_grad():
                scores = batch.map(lambda x, y: run.die_at(5, 1, "map") or run.loss(x, y))
            loss = batch.backward(loss_of)
            run.optimizer.param_groups[0]["weight_decay"] = (loss + scores.std(correction=0)).item()
            run.optimizer.step()

        run.descend = descend
        return run.run()

    assert_survives(train, tmp_path, ["backward", "map"])


@pytest.mark.devices("cpu")
def test_kills_in_an_evaluation_with_gradients_on_and_in_a_part_that_skips(tmp_path):
    def train():
        run = Training(steps=7, ranks=2, parts=2)

        def descend(batch):
            run.optimizer.zero_grad()
            batch.backward(lambda x, y: run.die_at(4, 0, "beside a skip") or (None if batch.part else run.loss(x, y)))
            run.optimizer.step()

        def evaluate():
            held_out = instep.Batches(Augmented(12), 6, parts=3, seed=0)
            losses = [each.map(lambda x, y: run.die_at(2, 1, "evaluation") or run.loss(x, y)) for each in held_out]
            run.optimizer.param_groups[0]["weight_decay"] = torch.cat(losses).mean().item()

        run.descend, run.after_step = descend, evaluate
        return run.run()

    assert_survives(train, tmp_path, ["evaluation", "beside a skip"], ranks=2)


@pytest.mark.devices("cpu")
def test_a_kill_in_zipped_batches_whose_gradient_goes_to_an_unreplicated_input_too(tmp_path):
    def train():
        run, shift = Training(steps=6, ranks=2, drop_last=True), torch.zeros(3, requires_grad=True)
        die_in(RetryingPartsLoop, "_final_barrier", "final barrier", lambda *_: run.is_at(4, rank=1))

        def descend(batch):
            run.optimizer.zero_grad()
            shift.grad = None
            batch.zip(batch).backward(
                lambda a, b: run.die_at(2, 0, "zipped") or run.loss(a[0] + shift, b[1]),
                inputs=[shift, *run.model.parameters()],
            )
            run.optimizer.param_groups[0]["weight_decay"] = shift.grad.norm().item()
            run.optimizer.step()

        run.descend = descend
        return run.run()

    assert_survives(train, tmp_path, ["zipped", "final barrier"], ranks=2)


@pytest.mark.quick(1)
def test_two_at_once_during_a_regroup_and_during_the_copy(transport, tmp_path):
    def train():
        run = Training(steps=18, ranks=4)
        run.after_step = lambda: run.step == 2 and run.job.rank < 2 and die(f"both-{run.job.rank}")
        run.optimizer.register_step_pre_hook(lambda *_: run.die_at(5, 3, "first"))
        die_in(Membership, "_form_group", "forming", lambda *_: Path("once-first").exists() and run.job.rank == 0)
        die_in(Membership, "_add_models", "agreeing", lambda *_: run.step >= 8 and run.job.rank == 1)
        die_in(
            TreeTransfer,
            "_copy_data",
            "source",
            lambda transfer, *_: run.step > 8 and is_copy_to_a_joining_rank(transfer, True),
        )
        die_in(TreeTransfer, "_copy_data", "target", lambda transfer, *_: is_copy_to_a_joining_rank(transfer, False))
        run.optimizer.register_step_pre_hook(lambda *_: run.die_at(9, 2, "later"))
        return run.run()

    def is_copy_to_a_joining_rank(transfer, is_source):
        tree = transfer._tree if transfer._route.is_source else transfer.meta_tree
        return transfer._route.is_source == is_source and isinstance(tree, dict) and "content" in tree

    faults = ["both-0", "both-1", "first", "forming", "agreeing", "source", "target", "later"]
    assert_survives(train, tmp_path, faults, ranks=4, ends_with=4)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("where", ["the end of the loop", "the parts", "optimizer.step", "job.stop_requested"])
def test_one_survivor_is_a_header_exchange_ahead_of_the_other(where, tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_TRANSPORT", "shm")

    def train():
        run, exchange, arrive = Training(steps=5), ReplicaGroup.exchange_headers, Segment.arrive

        def reach_one_peer_and_die(segment):
            segment._post(segment._others[-1])
            die("halfway")

        def exchange_halfway(group, build, doing, *others, **options):
            doing = (
                "the parts" if doing == "the end of a batch's parts" else doing
            )  # the exchange before the final barrier
            is_due = run.step == 2 and doing.startswith(where) and run.job.size == 3
            Segment.arrive = reach_one_peer_and_die if is_due and run.job.rank == 0 else arrive
            result = exchange(group, build, doing, *others, **options)
            if is_due:  # its token for the next barrier would let the other rank through this one
                scripts.eventually(lambda: group.link.waiter.monitor.failure)
            return result

        def regroup_and_compare_counts(membership, *arguments):
            reports = regroup(membership, *arguments)
            if len({finished for finished, *_ in reports}) > 1:
                surviving.once("apart")
            return reports

        regroup, Membership.regroup = Membership.regroup, regroup_and_compare_counts
        ReplicaGroup.exchange_headers = exchange_halfway
        return run.run(), runtime.steps

    assert_survives(train, tmp_path, ["halfway", *["apart"] * (where != "the parts")], max_restarts=0)


@pytest.mark.devices("cpu")
def test_a_joining_rank_keeps_its_state_when_only_the_others_pass_the_end_of_the_copy(tmp_path):
    def train():
        run, barrier = Training(steps=6), ReplicaGroup.barrier

        def failing_on_the_joining_rank(group, reason, doing, *others, **options):
            exchange = barrier(group, reason, doing, *others, **options)
            if doing.startswith("the end of the copy") and run.step == 0 and surviving.once("missed"):
                scripts.eventually(lambda: not runtime.fault_tolerance.lease.read_roster().in_state("receiving"))
                raise instep.PeerError("a connection broke.")
            return exchange

        ReplicaGroup.barrier, run.after_step = failing_on_the_joining_rank, lambda: run.die_at(2, 1, "first")
        return run.run()

    assert_survives(train, tmp_path, ["first", "missed"], ends_with=3)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("syncs", [True, False])
@pytest.mark.quick(1)
def test_gradients_that_add_up_over_batches_meet_a_loss_and_a_joining_rank(syncs, tmp_path):
    def train():
        run = Training(steps=10)
        run.accumulates, descend = 4, run.descend

        def accumulate(batch):
            run.die_at(2 if syncs else 1, 0, "adding up")
            with contextlib.nullcontext() if syncs or run.step % 4 == 0 else instep.no_sync():
                descend(batch)

        run.descend = accumulate
        return run.run()

    assert_survives(train, tmp_path, ["adding up"], ends_with=3)


@pytest.mark.devices("cpu")
def test_the_drop_in_on_the_scripts_own_group_and_an_evaluation_before_the_first_batch(tmp_path):
    class Wrapped(Training):
        def make_model(self):
            model = nn.Sequential(*dropping_net(), nn.BatchNorm1d(3))
            model[3].bias = None  # its gradient would be rounding alone, which Adam magnifies
            self.wrapper = instep.DistributedDataParallel(model) if dist.is_initialized() else model
            return model

        def loss(self, x, y):
            self.die_at(2, 0, "forward")
            return F.cross_entropy(self.wrapper(x), y)

        def after_load(self):
            rows = [row for batch in instep.Batches(range(7), 4) for row in batch.map(torch.Tensor.tolist)]
            assert rows == list(range(7))
            if self.step:
                torch.rand(5)

    def train():
        if is_rank():
            dist.init_process_group("gloo")
        run = Wrapped(steps=6, drop_last=True)
        run.run()
        return [parameter.data for parameter in run.model.parameters()]

    assert_survives(train, tmp_path, ["forward"], ends_with=3)


@pytest.mark.devices("sim")
def test_the_garbage_of_an_aborted_collective_reaches_no_weight(tmp_path):
    class Late(Training):
        def loss(self, x, y):
            loss = super().loss(x, y)
            if self.is_at(2, rank=1) and surviving.once("late"):  # its host goes on, and its device never comes
                loss.register_hook(lambda _: platforms.dawdle(20_000))
                threading.Timer(0.5, die, ["killed"]).start()
            return loss

    assert_survives(lambda: Late(steps=5, parts=3).run(), tmp_path, ["late", "killed"], max_restarts=0)


class Gan(Training):
    """It has two steps for each batch, buffers, a count of tokens, and sums for a log."""

    def make_model(self):
        model = dropping_net()
        model.register_buffer("seen", torch.zeros(()))
        self.critic = instep.replicate(nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1)))
        self.critics = torch.optim.Adam(self.critic.parameters(), 0.01)
        self.log = nn.Module()
        self.log.register_buffer("sums", torch.zeros(2))
        return instep.replicate(model, buffers={"seen": "sum"})

    def descend(self, batch):
        device = self.model.seen.device

        def judged(x, _):
            fake = self.model(torch.randn(x.shape, device="cpu").to(device)).detach()
            self.die_at(1, 0, "critic")
            return (self.critic(fake) - self.critic(x.to(device))).tanh().mean()

        def forged(x, _):
            self.model.seen += len(x)
            loss = -self.critic(self.model(torch.randn(x.shape, device="cpu").to(device))).mean()
            self.die_at(6, 1, "generator")
            loss.item()
            return loss, len(x)

        self.critics.zero_grad(set_to_none=False)
        batch.backward(judged)
        self.critics.step()
        self.optimizer.zero_grad()
        loss, rows = batch.backward(forged)
        self.optimizer.step()
        self.log.sums += torch.tensor([loss.item(), sum(rows)])

    def after_step(self):
        self.die_at(10, 2, "between batches")


@pytest.mark.parametrize(
    "source", [{"dataset": rows}, pytest.param({"num_workers": 1, "parts": None}, marks=pytest.mark.devices("cpu"))]
)
@pytest.mark.quick(1)
def test_a_gan_with_buffers_and_sums(source, tmp_path):
    def train():
        parts = {} if is_rank() else {"parts": source.get("parts", 5) or 3}
        run = Gan(count=lambda part: part[1].sum() + 1, **source | parts)
        run.state |= {"critic": run.critic, "critics": run.critics, "log": run.log}
        result = run.run()
        del result["average"]["module.seen"]
        return result

    assert_survives(train, tmp_path, ["critic", "generator", "between batches"])


@pytest.mark.devices("cpu")
def test_a_frozen_rank_is_dropped_after_its_lease_and_never_saves(tmp_path):
    def train():
        run = Training(steps=8)

        def freeze_before_renaming(content, file):
            dump(content, file)
            if run.step == 3 and surviving.once("frozen"):
                # Its supervisor would end it, so that is frozen too. Both wake when the others have saved again.
                Path("frozen").write_text(f"{os.getpid()} {os.getppid()}")
                os.kill(os.getppid(), signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)

        dump, checkpoint_file._dump = checkpoint_file._dump, freeze_before_renaming
        run.after_step = lambda: run.save(wait=False)
        return run.run()

    def wake_at_the_end(roster_store, _):
        time.sleep(0.05)
        if roster_store.read().is_finished and (frozen := tmp_path / "frozen").exists():
            for process in map(int, frozen.read_text().split()):
                os.kill(process, signal.SIGCONT)
                time.sleep(0.5)
            frozen.unlink()

    assert_survives(train, tmp_path, ["frozen"], max_restarts=0, lease_s=2, meanwhile=wake_at_the_end)
    assert torch.load(tmp_path / "run.pt")["schedule"]["last_epoch"] == 8


@pytest.mark.devices("cpu")
def test_on_sigterm_the_others_save_without_waiting_a_whole_lease_for_a_frozen_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_MAX_HEARTBEAT_INTERVAL_S", 0.2)
    monkeypatch.setattr(lease, "_LEASE_WHEN_STOPPING_S", 2.0)

    def train():
        run = Training(steps=99, ranks=0)

        def after_step():
            if run.is_at(3, rank=0):
                die("frozen", signal.SIGSTOP)
            if run.job.stop_requested():
                run.steps = run.step

        run.after_step = after_step
        run.run()
        run.save()

    def stop_once_frozen(_, supervisors):
        time.sleep(0.05)
        if (tmp_path / "once-frozen").exists() and not signalled:
            signalled.extend(psutil.Process(each.pid) for each in supervisors)
            for process in [*signalled, *(rank for each in signalled for rank in each.children())]:
                process.terminate()

    signalled = []
    outcome = survive(train, tmp_path, ranks=2, lease_s=600, limit=30, meanwhile=stop_once_frozen)
    assert torch.load(tmp_path / "run.pt", map_location="cpu")["schedule"]["last_epoch"] in (3, 4), outcome.log

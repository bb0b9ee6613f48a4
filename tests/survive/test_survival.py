"""A job that loses ranks ends with the weights of one process, and with no checkpoint file."""

import contextlib
import itertools
import os
import random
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
from instep._survive.parts_loop import PartsLoop
from instep._transport.shm.segment import Segment
from support import platforms, scripts, surviving
from support.job import Augmented, descend, dropping_net
from support.surviving import Training, assert_ends_like_one_process, check, die, die_in, rows, survive

pytestmark = pytest.mark.devices("cpu", "sim")


@pytest.mark.quick(1)
def test_kills_in_a_part_a_commit_and_a_meeting(transport, tmp_path):
    def train():
        run = Training(steps=16)
        die_in(GradientSync, "_average_all", "average", lambda *_: run.is_at(1, rank=0))
        die_in(GradientSync, "_commit", "commit", lambda *_: run.is_at(4, rank=2))
        die_in(PartsLoop, "_close", "closing", lambda *_: run.is_at(7, rank=1))
        run.optimizer.register_step_post_hook(lambda *_: run.die_at(10, 0, "step"))
        run.after_step = lambda: 1 / (not (run.is_at(13, rank=1) and surviving.once("error")))
        result = run.run()
        total = torch.ones(1, device="cpu")
        if dist.is_initialized():
            dist.all_reduce(total)
            assert (run.job.rank, run.job.size, total.item()) == (dist.get_rank(), dist.get_world_size(), run.job.size)
        return result

    outcome = check(train, tmp_path, ["average", "commit", "closing", "step", "error"])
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

    check(train, tmp_path, ["backward", "map"])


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

    check(train, tmp_path, ["evaluation", "beside a skip"], ranks=2)


@pytest.mark.devices("cpu")
def test_a_kill_in_zipped_batches_whose_gradient_goes_to_a_loose_input_too(tmp_path):
    def train():
        run, shift = Training(steps=6, ranks=2, drop_last=True), torch.zeros(3, requires_grad=True)
        die_in(PartsLoop, "_close", "closing", lambda *_: run.is_at(4, rank=1))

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

    check(train, tmp_path, ["zipped", "closing"], ranks=2)


@pytest.mark.quick(1)
def test_two_at_once_during_a_regroup_and_during_the_copy(transport, tmp_path):
    def train():
        run = Training(steps=18, ranks=4)
        run.after_step = lambda: run.step == 2 and run.job.rank < 2 and die(f"both-{run.job.rank}")
        run.optimizer.register_step_pre_hook(lambda *_: run.die_at(5, 3, "first"))
        die_in(Membership, "_form", "forming", lambda *_: Path("once-first").exists() and run.job.rank == 0)
        die_in(Membership, "_add_models", "agreeing", lambda *_: run.step >= 8 and run.job.rank == 1)
        die_in(
            TreeTransfer,
            "_copy_data",
            "source",
            lambda transfer, *_: run.step > 8 and is_copy_to_a_newcomer(transfer, True),
        )
        die_in(TreeTransfer, "_copy_data", "target", lambda transfer, *_: is_copy_to_a_newcomer(transfer, False))
        run.optimizer.register_step_pre_hook(lambda *_: run.die_at(9, 2, "later"))
        return run.run()

    def is_copy_to_a_newcomer(transfer, is_source):
        tree = transfer._tree if transfer._route.is_source else transfer.meta_tree
        return transfer._route.is_source == is_source and isinstance(tree, dict) and "content" in tree

    faults = ["both-0", "both-1", "first", "forming", "agreeing", "source", "target", "later"]
    assert len(check(train, tmp_path, faults, ranks=4).results) == 4


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("meeting", ["the end of the loop", "the parts", "optimizer.step", "job.stop_requested"])
def test_one_survivor_is_a_meeting_ahead_of_the_other(meeting, tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_TRANSPORT", "shm")

    def train():
        run, meet, arrive = Training(steps=5), ReplicaGroup.exchange_headers, Segment.arrive

        def reach_one_peer_and_die(segment):
            segment._post(segment._others[-1])
            die("halfway")

        def meeting_halfway(group, vote, doing, *others, **options):
            doing = "the parts" if doing == "the end of a batch's parts" else doing  # the engine's, before the guard's
            is_due = run.step == 2 and doing.startswith(meeting) and run.job.size == 3
            Segment.arrive = reach_one_peer_and_die if is_due and run.job.rank == 0 else arrive
            result = meet(group, vote, doing, *others, **options)
            if is_due:  # its token for the next barrier would let the other rank through this one
                scripts.eventually(lambda: group.link.waiter.monitor.failure)
            return result

        def noting_who_is_ahead(ranks, *arguments):
            reports = regroup(ranks, *arguments)
            if len({done for done, *_ in reports}) > 1:
                surviving.once("apart")
            return reports

        regroup, Membership.regroup, ReplicaGroup.exchange_headers = (
            Membership.regroup,
            noting_who_is_ahead,
            meeting_halfway,
        )
        return run.run(), runtime.steps

    check(train, tmp_path, ["halfway", *["apart"] * (meeting != "the parts")], max_restarts=0)


@pytest.mark.devices("cpu")
def test_a_newcomer_keeps_its_state_when_only_the_others_pass_the_end_of_the_copy(tmp_path):
    def train():
        run, meet_at = Training(steps=6), ReplicaGroup.barrier

        def failing_on_the_newcomer(group, kind, doing, *others, **options):
            meeting = meet_at(group, kind, doing, *others, **options)
            if doing.startswith("the end of the copy") and run.step == 0 and surviving.once("missed"):
                scripts.eventually(lambda: not runtime.fault_tolerance._lease.change().having("guest"))
                raise instep.PeerError("a connection broke.")
            return meeting

        ReplicaGroup.barrier, run.after_step = failing_on_the_newcomer, lambda: run.die_at(2, 1, "first")
        return run.run()

    assert len(check(train, tmp_path, ["first", "missed"]).results) == 3


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("syncs", [True, False])
@pytest.mark.quick(1)
def test_gradients_that_add_up_over_batches_meet_a_loss_and_a_newcomer(syncs, tmp_path):
    def train():
        run = Training(steps=10)
        run.accumulates, descend = 4, run.descend

        def accumulate(batch):
            run.die_at(2 if syncs else 1, 0, "adding up")
            with contextlib.nullcontext() if syncs or run.step % 4 == 0 else instep.no_sync():
                descend(batch)

        run.descend = accumulate
        return run.run()

    assert len(check(train, tmp_path, ["adding up"]).results) == 3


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
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
        run = Wrapped(steps=6, drop_last=True)
        run.run()
        return [parameter.data for parameter in run.model.parameters()]

    assert len(check(train, tmp_path, ["forward"]).results) == 3


@pytest.mark.devices("sim")
def test_the_garbage_of_an_aborted_collective_reaches_no_weight(tmp_path):
    class Late(Training):
        def loss(self, x, y):
            loss = super().loss(x, y)
            if self.is_at(2, rank=1) and surviving.once("late"):  # its host goes on, and its device never comes
                loss.register_hook(lambda _: platforms.dawdle(20_000))
                threading.Timer(0.5, die, ["killed"]).start()
            return loss

    check(lambda: Late(steps=5, parts=3).run(), tmp_path, ["late", "killed"], max_restarts=0)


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
        parts = {} if "RANK" in os.environ else {"parts": source.get("parts", 5) or 3}
        run = Gan(count=lambda part: part[1].sum() + 1, **source | parts)
        run.state |= {"critic": run.critic, "critics": run.critics, "log": run.log}
        result = run.run()
        del result["average"]["module.seen"]
        return result

    check(train, tmp_path, ["critic", "generator", "between batches"])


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
        run.after_step = lambda: instep.save("run.pt", wait=False, **run.state)
        return run.run()

    def wake_at_the_end(board, _):
        time.sleep(0.05)
        if board.read().is_finished and (frozen := tmp_path / "frozen").exists():
            for process in map(int, frozen.read_text().split()):
                os.kill(process, signal.SIGCONT)
                time.sleep(0.5)
            frozen.unlink()

    check(train, tmp_path, ["frozen"], max_restarts=0, lease_s=2, meanwhile=wake_at_the_end)
    assert torch.load(tmp_path / "run.pt")["schedule"]["last_epoch"] == 8


@pytest.mark.devices("cpu")
def test_on_sigterm_the_others_save_without_waiting_a_whole_lease_for_a_frozen_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_LONGEST_BEAT_S", 0.2)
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
        instep.save("run.pt", **run.state)

    def stop_once_frozen(_, supervisors):
        time.sleep(0.05)
        if (tmp_path / "once-frozen").exists() and not signalled:
            signalled.extend(psutil.Process(each.pid) for each in supervisors)
            for process in [*signalled, *(rank for each in signalled for rank in each.children())]:
                process.terminate()

    signalled = []
    outcome = survive(train, tmp_path, ranks=2, lease_s=600, limit=30, meanwhile=stop_once_frozen)
    assert torch.load(tmp_path / "run.pt", map_location="cpu")["schedule"]["last_epoch"] in (3, 4), outcome.log


class Unrepeatable(Training):
    """It saves after each step, and loses rank 1 in something that cannot be done again."""

    def after_step(self):
        instep.save("run.pt", **self.state)

    def maybe_die(self):
        self.die_at(3, 1, "there")

    def backward_outside_the_parts(self, batch):
        self.optimizer.zero_grad()
        loss = batch.map(self.loss).sum()
        self.maybe_die()
        loss.backward()
        self.optimizer.step()

    def local_gradients(self, batch):
        self.optimizer.zero_grad()
        with instep.no_sync():
            batch.backward(self.loss)
        self.maybe_die()
        self.optimizer.step()

    def graph_of_other_ranks(self, batch):
        self.optimizer.zero_grad()
        losses = batch.map(lambda x, y: self.loss(x, y))
        self.maybe_die()
        self.job.barrier()
        losses.square().sum().backward()
        self.optimizer.step()

    def stuck_rank(self, batch):
        if self.is_at(3, rank=1) and surviving.once("stuck"):
            time.sleep(600)
        if dist.is_initialized() and self.step == 3 and self.job.size == 2 and surviving.once("impatient"):
            runtime.groups[0].link.waiter.set_timeout(0.5)
        descend(self.model, self.optimizer, batch)

    def own_collective(self, batch):
        descend(self.model, self.optimizer, batch)
        self.maybe_die()
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1, device="cpu"))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("backward_outside_the_parts", "a collective call that cannot be made again"),
        ("local_gradients", "gradients that were not averaged yet"),
        ("graph_of_other_ranks", "between batch.map and the backward pass"),
        ("stuck_rank", "a rank is stuck"),
        ("own_collective", "collective call"),
    ],
)
@pytest.mark.quick(3)
def test_what_cannot_be_done_again_restarts_all_from_the_checkpoint(body, why, tmp_path):
    def train():
        run = Unrepeatable(steps=6, ranks=2, drop_last=True)
        run.descend = getattr(run, body)
        return run.run()

    outcome = survive(train, tmp_path, ranks=2)
    assert_ends_like_one_process(outcome, train, tmp_path, restarts=True)
    assert len(outcome.results) == 2 and "goes on from the checkpoint run.pt" in outcome.log, outcome.log
    assert why in next(line for line in outcome.log.splitlines() if "all ranks restart" in line), outcome.log


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("accumulates", [1, 3])
def test_a_newcomer_that_lacks_a_counter_is_found_after_its_first_steps(accumulates, tmp_path):
    def train():
        run = Training(steps=14, ranks=2)
        run.accumulates, descend = accumulates, run.descend

        def start_counting():  # only the first newcomer starts from zero, so that the restart ends well
            run.counter = itertools.count(0 if run.step and surviving.once("forgotten") else run.step)

        def warm_up(batch):
            run.optimizer.param_groups[0]["lr"] = next(run.counter) / 1000
            with contextlib.nullcontext() if run.step % accumulates == 0 else instep.no_sync():
                descend(batch)

        run.descend, run.after_load, run.after_step = warm_up, start_counting, lambda: run.die_at(4, 1, "there")
        return run.run()

    outcome = survive(train, tmp_path, ranks=2)
    assert_ends_like_one_process(outcome, train, tmp_path, restarts=True)
    assert "something that instep.load did not get" in outcome.log, outcome.log


@pytest.mark.devices("cpu")
def test_the_file_is_read_when_nobody_has_survived_and_a_lost_last_line_is_run_again(tmp_path):
    def train():
        if os.environ.get("LOCAL_RANK") == "1":
            die("start")
        run = Unrepeatable(steps=6, ranks=2)
        run.optimizer.register_step_post_hook(lambda *_: run.step == 2 and die(f"all-{os.environ.get('LOCAL_RANK')}"))
        result = run.run()
        if run.job.rank == 0:
            die("last line")
        return result

    outcome = survive(train, tmp_path, ranks=2)
    assert_ends_like_one_process(outcome, train, tmp_path, restarts=True)
    assert len(outcome.results) == 3 and outcome.faults == {"start", "all-0", "all-1", "last line"}


def keeping_a_value_for_the_next_pass(run):
    def descend(batch, kept={}):  # noqa: B006
        batch.map(lambda x, _: kept.update({batch.part: 2 * x}))
        batch.backward(lambda _, y: run.loss(kept[batch.part], y))

    run.descend = descend


def with_body(run, body):
    def descend(batch):
        batch.backward(lambda x, _: (body(), run.model(x).sum())[1])
        run.optimizer.step()

    run.descend = descend


REFUSED = {
    "is a plain value": lambda run: run.state.update(step=0),
    "reads a plain value": lambda run: instep.load("run.pt", missing_ok=True, **run.state).get("step", 0),
    "a process group of its own": lambda run: dist.new_group([0, 1]),
    "came to its end while this rank": lambda run: setattr(run, "steps", 2 + run.job.rank),
    "optimizer is sharded": lambda run: instep.shard(run.optimizer),
    "comes before instep.load": lambda run: run.state.pop("batches"),
    "did not get its AdamW": lambda run: run.state.pop("optimizer"),
    "did not get the Sequential": lambda run: run.state.pop("model"),
    "its own state of the global generators": lambda run: run.job.seed_each_rank(),
    "gather_objects at test_survival.py": lambda run: instep.gather_objects([run.job.rank]),
    "job.any at test_survival.py": lambda run: run.job.any(run.job.rank == 0),
    "a collective call at test_survival.py": lambda run: dist.broadcast_object_list([f"folder-{os.getpid()}"]),
    "its own state of noise": lambda run: run.state.update(noise=random.Random(run.job.rank)),
    "ran inside one of a batch's parts": lambda run: with_body(run, run.optimizer.step),
    "runs inside one of a batch's parts": lambda run: with_body(run, lambda: instep.average_metrics({"loss": 1})),
    "another part wrote": keeping_a_value_for_the_next_pass,
    "wrote to .grad": lambda run: with_body(run, run.optimizer.zero_grad),
}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("text", REFUSED)
def test_what_a_loss_would_make_wrong_is_refused_at_the_start(text, tmp_path):
    def train():
        run = Training(steps=3, ranks=2, parts=4)
        REFUSED[text](run)
        return run.run()

    outcome = survive(train, tmp_path, ranks=2)
    assert "starts again" not in outcome.log, outcome.log
    assert not outcome.is_finished and text in outcome.log, outcome.log
    assert "cannot run under --survive" in outcome.log or "inside" in text or "wrote" in text

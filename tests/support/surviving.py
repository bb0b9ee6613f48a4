"""Runs a job under the supervisors of `instep run --survive`, and kills its ranks at chosen points.

The supervisors are forks of the test, which spares each the import of torch.
"""

import contextlib
import logging
import multiprocessing
import os
import random
import re
import signal
import sys
import time
import traceback

import psutil
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import instep
from instep._engine.runtime import runtime
from instep._survive.rank_main import run_rank
from instep._survive.roster import HostSettings, RosterStore
from instep._survive.supervisor import Supervisor
from support import platforms
from support.job import Augmented, dropping_net
from support.ranks import alone

MAIN = "from support import surviving\nsurviving.scenario()"
scenario = None  # which each rank inherits


def once(label):
    """Return whether this is the first time that any process of the job has asked."""
    with contextlib.suppress(FileExistsError), open(f"once-{label}", "x"):
        return True
    return False


def is_rank():
    """Return whether this is a rank of the job, and not the one-process reference."""
    return "RANK" in os.environ


def die(label, number=signal.SIGKILL):
    """Kill this process, unless one has already died with this label."""
    if once(label):
        os.kill(os.getpid(), number)


def die_in(owner, method, label, is_due):
    """Die at the first call of the method for which `is_due`, given the same arguments, is true."""
    original = getattr(owner, method)

    def dying(*arguments, **options):
        if is_due(*arguments):
            die(label)
        return original(*arguments, **options)

    setattr(owner, method, dying)


def rows(index, count):
    """Return one shard of a stream. The shards differ in length."""
    numbers = list(range(index, 43 + 5 * index, count))
    random.shuffle(numbers)
    return (Augmented(80)[number] for number in numbers)


class Training:
    """A job with dropout, augmentation, draws outside the parts, a scheduler and a moving average."""

    accumulates = 1  # batches for a step

    def __init__(self, steps=12, ranks=3, dataset=None, **options):
        self.steps, self.ranks = steps, ranks
        self.job = instep.init(seed=0)
        self.model = self.make_model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        options = {"batch_size": 14, "parts": 5} | ({} if dataset else {"shuffle": True}) | options
        self.batches = instep.Batches(dataset or Augmented(), **options)
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "schedule", "average", "batches")}

    def make_model(self):
        return instep.replicate(dropping_net())

    @property
    def step(self):
        return self.schedule.last_epoch

    def is_at(self, step, rank):
        return (self.step, self.job.rank) == (step, rank)

    def die_at(self, step, rank, label):
        if self.is_at(step, rank):
            die(label)

    def descend(self, batch):
        self.model[2].p = (random.random() + torch.rand((), device="cpu").item()) / 4
        batch.backward(self.loss)
        if self.step % self.accumulates == 0:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def loss(self, x, y):
        return F.cross_entropy(self.model(x.to(self.job.device)), y.to(self.job.device))

    def after_load(self):
        pass

    def after_step(self):
        pass

    def load(self, **more):
        return instep.load("run.pt", missing_ok=True, **self.state, **more)

    def save(self, **options):
        instep.save("run.pt", **self.state, **options)

    def run(self):
        self.load()
        self.after_load()
        while self.step < self.steps:
            for batch in self.batches:
                self.descend(batch)
                self.schedule.step()
                self.average.update_parameters(self.model)
                self.after_step()
                if self.job.stop_requested() or self.step == self.steps:
                    break
                self.wait_for_joining_ranks()
        return self.result()

    def result(self):
        result = {name: thing.state_dict() for name, thing in self.state.items() if name != "batches"}
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

    def wait_for_joining_ranks(self):
        """Wait for a lost rank's replacement, since these jobs are too short for it to be in time by itself."""
        if (lease := getattr(runtime.fault_tolerance, "lease", None)) and lease.settings.max_restarts != 0:
            deadline = time.monotonic() + 5
            while len(lease.read_roster().in_state("member", "waiting")) < self.ranks and time.monotonic() < deadline:
                time.sleep(0.02)


def _supervise(settings, local_rank, ranks, folder):
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115

    logging.getLogger("instep").propagate = False  # to pytest's handlers
    os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(ranks), TORCHELASTIC_RESTART_COUNT="0")
    os.environ["RANK"] = str(local_rank)
    if (name := (supervisor := Supervisor(settings)).fork_ranks()) is not None:
        try:
            run_rank(settings, name, supervisor.restart_policy, ["main.py"])
        except SystemExit as end:
            os._exit(end.code)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        finally:
            runtime.close_at_exit()
        os._exit(0)


class Outcome:
    """What a job has left: its log, the result of each rank that finished, and the labels of the faults it met."""

    def __init__(self, folder, roster):
        self.log, self.is_finished = (folder / "log").read_text(), roster.is_finished
        self.results = [torch.load(path, weights_only=False) for path in sorted(folder.glob("result-*"))]
        self.faults = {path.name.removeprefix("once-") for path in folder.glob("once-*")}


def survive(train, folder, ranks=3, max_restarts=None, lease_s=30, limit=80, meanwhile=None):
    """Run `train()` in each rank, and return the `Outcome`. `meanwhile` is called repeatedly while the job runs."""
    global scenario

    def scenario():
        device = platforms.current.enter(int(os.environ["LOCAL_RANK"]), ranks)
        torch.set_default_dtype(torch.float64)
        if device.type != "cpu":
            torch.set_default_device(device)
        torch.save(train(), f"result-{os.getpid()}")

    (folder / "main.py").write_text(MAIN)
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe()

    def host_store():  # in a process of its own, since the others are forked
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        writer.send(store.port)
        time.sleep(limit + 10)

    (host := context.Process(target=host_store)).start()
    processes = [host]
    try:
        settings = HostSettings("127.0.0.1", reader.recv(), "test", "host", 1, lease_s, max_restarts)
        roster_store = RosterStore(settings)
        roster_store.update(lambda roster: roster.initial_hosts.update(host=ranks))
        processes += [context.Process(target=_supervise, args=(settings, rank, ranks, folder)) for rank in range(ranks)]
        for process in processes[1:]:
            process.start()
        deadline = time.monotonic() + limit
        while any(process.is_alive() for process in processes[1:]):
            assert time.monotonic() < deadline, f"the job hung:\n{(folder / 'log').read_text()[-6000:]}"
            meanwhile(roster_store, processes[1:]) if meanwhile else time.sleep(0.05)
        return Outcome(folder, roster_store.read())
    finally:
        for process in filter(multiprocessing.Process.is_alive, processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    member.kill()
            process.join()


def assert_ends_like_one_process(outcome, train, folder, restarts=False):
    """Compare with `train()` in one process, without faults. `restarts` is whether all ranks must have restarted."""
    assert outcome.is_finished and outcome.results, outcome.log
    assert restarts == ("no rank has survived" in outcome.log), outcome.log
    # A restart would hide a fault of instep's own.
    assert not re.search(r"^(Assertion|Attribute|Index|Key|Type|Value|.*Mismatch)Error", outcome.log, re.M), outcome.log

    def reference(_):
        (folder / "reference").mkdir()
        os.chdir(folder / "reference")
        global once
        once = lambda label: False  # noqa: E731
        return train()

    expected = alone(reference)
    for result in outcome.results:
        assert_close(result, expected)


def assert_survives(train, folder, faults, ends_with=None, **options):
    """Run a job that must meet these faults without a restart, and finish on `ends_with` ranks if that is given."""
    outcome = survive(train, folder, **options)
    assert_ends_like_one_process(outcome, train, folder)
    assert outcome.faults == set(faults), outcome.log
    assert ends_with in (None, len(outcome.results)), outcome.log
    return outcome


def assert_restarts(train, folder, **options):
    """Run a job in which all ranks must restart, and which must still end like one process."""
    outcome = survive(train, folder, **options)
    assert_ends_like_one_process(outcome, train, folder, restarts=True)
    return outcome


def assert_close(actual, expected):
    """Like `torch.testing.assert_close`, for states that hold strings and None too."""
    (ours, our_tree), (theirs, their_tree) = map(torch.utils._pytree.tree_flatten, (actual, expected))
    assert our_tree.num_leaves == their_tree.num_leaves
    for one, other in zip(ours, theirs, strict=True):
        if isinstance(other, torch.Tensor | float):
            torch.testing.assert_close(one, other, rtol=1e-9, atol=1e-9)
        else:
            assert one == other

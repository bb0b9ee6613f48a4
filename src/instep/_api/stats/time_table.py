"""`stats`: where each rank's time went, and which rank the others wait for."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch.distributed as dist

from instep._api.stats import straggler
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import group_of, runtime
from instep._protocol.sync_points import SyncReason
from instep._torch.autograd import disable_compile
from instep._torch.timings import MAX_TIME_ROWS, Activity, TimeRecord
from instep._utils.errors import pluralise

_MAX_ROWS = 4
_HEADINGS = ("data+forward", "backward", "waiting", "transfer", "optimizer")  # one for each activity


@dataclasses.dataclass(frozen=True)
class RankStats:
    """One rank's entry in `Stats.ranks`. Times are in seconds, and they and the bytes are totals over all the steps.

    Attributes:
        rank: The rank's number.
        forward: The time in the forward pass, and in all else that the script does, such as loading data.
        backward: The time in the backward pass.
        waiting: The time spent waiting for another rank to arrive.
        transfer: The time spent sending gradients and sharded weights, as far as backward did not hide it.
        optimizer: The time in the optimizer's step.
        bytes_sent: The bytes of gradients and weights that this rank has put in.
        overlapped: The fraction of those bytes that were sent during backward, from 0 to 1.
        parts: How many parts of each batch `Batches(balance=True)` has given this rank, or else `None`.

    Examples:
        ```python
        import instep

        job = instep.init()
        ranks: tuple[instep.RankStats, ...] = instep.stats().ranks
        seconds_waited = {each.rank: each.waiting for each in ranks}
        job.print(list(seconds_waited))  # prints: [0, 1]
        ```
    """

    rank: int
    forward: float
    backward: float
    waiting: float
    transfer: float
    optimizer: float
    bytes_sent: int
    overlapped: float
    parts: int | None = None

    def _table_row(self, steps: int) -> tuple[str, ...]:
        seconds = self.forward, self.backward, self.waiting, self.transfer, self.optimizer
        times = (f"{each / steps * 1e3:.1f}" for each in seconds)
        megabytes = f"{self.bytes_sent / steps / 2**20:.1f}"
        return str(self.rank), *times, megabytes, f"{self.overlapped:.0%}", str(self.parts)


@dataclasses.dataclass(frozen=True)
class Stats:
    """Where the ranks' time has gone. `instep.stats` returns this frozen dataclass, which prints as a table.

    Attributes:
        steps: The optimizer steps that it covers.
        transport: How gradients were sent. It is `"shared memory"`, a backend's name, or `"none"` on one rank.
        ranks: Each rank's own figures.
        straggler: The rank that the others wait for, or `None` if no rank is late.
        late_in: Where that rank is late. It is `"forward"`, `"backward"`, `"optimizer"` or `None`.
        late_by: The seconds that it has lost there, over all the steps.

    Examples:
        ```python
        import instep

        job = instep.init()
        report: instep.Stats = instep.stats()
        if report.straggler is not None:
            job.print(f"rank {report.straggler} has lost {report.late_by:.1f} s in {report.late_in}")
        job.print(len(report.ranks))  # prints: 2
        ```
    """

    steps: int
    transport: str
    ranks: tuple[RankStats, ...]
    straggler: int | None
    late_in: str | None
    late_by: float

    def __str__(self) -> str:
        steps = max(1, self.steps)
        rows: list[tuple[str, ...]] = [("rank", *_HEADINGS, "MB sent", "overlapped", "parts")]
        rows += [each._table_row(steps) for each in self._shown()]
        rows = rows if any(each.parts for each in self.ranks) else [row[:-1] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        title = f"{pluralise(self.steps, 'step')} on {pluralise(len(self.ranks), 'rank')}. Transport: {self.transport}."
        verdict = "No rank is late."
        if self.straggler is not None:
            where = "data and forward" if self.late_in == "forward" else self.late_in
            verdict = f"Rank {self.straggler} is late in {where}, by {self.late_by / steps * 1e3:.1f} ms a step."
        return "\n".join([f"{title} Times are ms {'a step' if self.steps else 'in all'}.", *table, verdict])

    def _shown(self) -> list[RankStats]:
        """Choose the table's ranks. Of many, those are the two slowest, the median one and the fastest."""
        if len(self.ranks) <= _MAX_ROWS:
            return list(self.ranks)
        by_work = sorted(self.ranks, key=lambda r: (r.rank == self.straggler, r.forward + r.backward + r.optimizer))
        return sorted([by_work[0], by_work[len(by_work) // 2], *by_work[-2:]], key=lambda each: each.rank)


@disable_compile
def stats(*, process_group: dist.ProcessGroup | None = None) -> Stats:
    """Return where each rank's time has gone, and which rank the others wait for. Collective.

    It covers the time since its last call, or since training began. See [making a job faster](../how-to/speed.md).

    Args:
        process_group: The ranks to report on. By default it is the default group.

    Returns:
        The same figures on all ranks. They print as a table.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Linear(4, 1).to(job.device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        instep.stats()  # start counting here
        for batch in instep.Batches(torch.randn(24, 4), batch_size=8, device=job.device):
            optimizer.zero_grad()
            batch.backward(lambda x: model(x).square().mean())
            optimizer.step()
        job.print(instep.stats().steps)  # prints: 3
        ```
    """
    with runtime.outside_backward("stats"):
        group = group_of(process_group)
        with group.collective_scope():
            group.barrier(SyncReason.JOB, "instep.stats", "instep.stats")
            records = _gather_records(group, runtime.clock.take())
            return summarise(records, group.control.global_ranks, _transport_names(group))


def _gather_records(group: ReplicaGroup, own: TimeRecord) -> list[TimeRecord]:
    """Gather the ranks' records. The times are sent as raw bytes, since JSON would be large at hundreds of ranks."""
    control, padded = group.control, np.zeros((MAX_TIME_ROWS, len(Activity)), np.float32)
    padded[: len(own.iterations)] = own.iterations
    counts = control.gather([len(own.iterations), own.steps, own.sent_bytes, own.overlapped_bytes, own.assigned_parts])
    longest = max(length for length, *_ in counts)
    joined = np.frombuffer(control.gather_bytes(padded[:longest].tobytes()), np.float32)
    pairs = zip(joined.reshape(control.world_size, longest, -1), counts, strict=True)
    return [TimeRecord(theirs[:length].tolist(), *rest) for theirs, (length, *rest) in pairs]


def _transport_names(group: ReplicaGroup) -> str:
    device_types = sorted({device.type for device in group.devices()} or {"cpu"})
    return " and ".join(dict.fromkeys(map(group.transport_name, device_types)))


def summarise(records: list[TimeRecord], global_ranks: list[int], transport: str) -> Stats:
    """Add up each rank's record, and look for a straggler."""
    if len({len(record.iterations) for record in records}) == 1:
        seconds = np.array([record.iterations for record in records])
    else:  # some ranks are in other groups too, so only the totals compare
        seconds = np.array([np.sum(record.iterations, 0, keepdims=True) for record in records])
    # A collective ends for all ranks at once, so whoever spends longer in it than the quickest has waited.
    waited = seconds[..., Activity.TRANSFER] - seconds[..., Activity.TRANSFER].min(0)
    seconds[..., Activity.WAITING] += waited
    seconds[..., Activity.TRANSFER] -= waited
    ranks = []
    for rank, record, totals in zip(global_ranks, records, seconds.sum(1).tolist(), strict=True):
        by_activity = {activity.name.lower(): totals[activity] for activity in Activity}
        fraction = record.overlapped_bytes / max(1, record.sent_bytes)
        sent = record.sent_bytes if len(records) > 1 else 0
        ranks.append(
            RankStats(rank, **by_activity, bytes_sent=sent, overlapped=fraction, parts=record.assigned_parts or None)
        )
    steps = max(record.steps for record in records)
    if (late := straggler.find(seconds)) is None:
        return Stats(steps, transport, tuple(ranks), None, None, 0.0)
    return Stats(steps, transport, tuple(ranks), global_ranks[late.rank], late.activity.name.lower(), late.seconds)

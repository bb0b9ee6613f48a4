"""Serves all models on one process group, so that their collectives have one order."""

from __future__ import annotations

import contextlib
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from instep._base.errors import InstepError, warn
from instep._base.source import user_line
from instep._engine import agreement, disputes, header, optimizers
from instep._engine.drift import RollingCheck
from instep._engine.header import Header, Kind, Layout, Point, Vote
from instep._engine.model import Model
from instep._engine.overlap import Overlap
from instep._engine.spoiled import Refusal
from instep._tensors import packing
from instep._torch.graphs import refuse_capture
from instep._transport.base import Transport

_CPU = torch.device("cpu")
# Headers have room for the largest row that came with one of the last few, up to so much for all ranks together.
_RIDES_REMEMBERED, _MOST_RIDING_BYTES = 8, 128 << 10


class Coordinator:
    def __init__(self, transport: Transport, launch_owed: Callable[[], None]) -> None:
        """`launch_owed` launches, in all groups, the buckets for which another rank's device waits."""
        self._launch_owed = launch_owed
        self.transport = transport
        self.models: list[Model] = []
        self.steps = 0
        self.overlap = Overlap(transport, lambda: self.before_early_launch())
        self.drift = RollingCheck()
        self.closed = False
        self.disputes = 0  # exchanges that ended in an error on all ranks
        self.warnings: list[str] = []
        # A backward that reaches this leaf takes part in a round, as if it had reached a parameter.
        self.stand_in = torch.zeros((), device="cpu", requires_grad=True)
        # For an adapter whose idle ranks must be woken for each operation.
        self.before_operation: Callable[[], None] = lambda: None
        self.before_early_launch: Callable[[], None] = lambda: None
        self.idle_ranks_count = True  # in the divisor of the mean
        self._numbers = 0
        self._rides: deque[int] = deque([0], maxlen=_RIDES_REMEMBERED)  # the bytes of each recent header's row
        transport.on_spoiled_weights(self._refuse_checkpoints)

    def refresh(self, thoroughly: bool = False) -> None:
        """Catch up with whatever the user has done to the models. This is local."""
        if any([model.tree.refresh(thoroughly) for model in self.models]):  # noqa: C419 - all must run
            self.follow_trees()

    def follow_trees(self) -> None:
        first_holders: dict[int, str] = {}
        for model in self.models:
            model.follow_tree(first_holders)

    def add(self, model: Model) -> None:
        model.number, self._numbers = self._numbers, self._numbers + 1
        self.models.append(model)
        self.follow_trees()

    def remove(self, models: Sequence[Model]) -> None:
        """Only together with all ranks, since it changes the size of the header."""
        for model in models:
            model.release()
            self.models.remove(model)
        self.follow_trees()
        self.overlap.reset(self.models)

    def is_needed(self, model: Model) -> bool:
        """A dropped model lasts while a parameter of it lives that no whole model holds."""
        if model.released or model.tree.root() is not None:
            return not model.released
        whole = (other.tree.ids for other in self.models if other.tree.root() is not None)
        return bool(model.tree.ids.difference(*whole))

    def retire_unneeded(self, votes: Sequence[Vote]) -> None:
        if unneeded := [model for model, vote in zip(self.models, votes, strict=True) if not vote.needed]:
            self.remove(unneeded)

    @contextlib.contextmanager
    def operation(self) -> Iterator[None]:
        """Surrounds everything collective. Warnings come afterwards, since a filter may make them raise."""
        self.before_operation()
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except InstepError:
            raise  # all ranks raise these together
        except BaseException as error:
            self.transport.abandon(error)
            raise
        while self.warnings:
            warn(self.warnings.pop(0))

    def meet(self, kind: Kind, doing: str, votes: Sequence[Vote] = (), subject: str = "") -> Header:
        own = Header(Point(kind, self.steps, zlib.crc32(subject.encode())), votes=list(votes))
        return self.exchange(own, doing)[0]

    def exchange(self, own: Header, doing: str, failure: str = "", row: bytes = b"") -> tuple[Header, int]:
        """Combine the ranks' headers, and raise on all of them unless they are at the same point."""
        transport = self.transport
        layout = Layout([len(model.agreed) for model in self.models], len(self.overlap.plan))
        own.launched, own.failed = self.overlap.launched, bool(failure)
        width, row_width = layout.width, 8 * max(self._rides)
        bits = header.encode(own, layout) | int.from_bytes(row, "little") << width + transport.rank * row_width
        bits = transport.combine(bits, width + transport.size * row_width, self._launch_owed)
        self._rides.append(0)
        tally = header.decode(bits & (1 << width) - 1, layout)
        # Before any other collective, since an accelerator's pair in the order of their launch.
        self.overlap.catch_up(tally.launched)
        can_be_shadowed = tally.point is None or tally.point.kind in (Kind.BACKWARD, Kind.STEP, Kind.PASS)
        if tally.failed or tally.points_differ or (tally.idle and not can_be_shadowed):
            self.overlap.discard()
            kind = own.point.kind if own.point else 0
            report = disputes.Report(
                kind=kind, doing=doing, steps=self.steps, line=user_line(), failure=failure, idle=own.idle
            )
            reports = dict(zip(transport.names, transport.gather(report), strict=True))
            self.steps = max(report["steps"] for report in reports.values())
            self.disputes += 1
            raise disputes.failure(reports) if tally.failed else disputes.different_points(reports)
        if tally.point is None or tally.point.kind not in (Kind.BACKWARD, Kind.ROWS):
            self.overlap.discard()
        return tally, bits >> width

    def agree(self, model: Model, source: int = 0, with_buffers: bool = False) -> agreement.Agreement:
        result = agreement.agree(self.transport, model, source, with_buffers)
        if result.voids_plans:
            self.overlap.reset(self.models)
        return result

    def gather_rows(self, row: Tensor, doing: str) -> Tensor:
        """Every rank's `row`, stacked. Over Gloo it rides on the header, and so takes one collective."""
        if self.transport.size > 1:
            refuse_capture(doing, [row.device])
        with self.operation():
            row = row.detach()
            identity = f"{doing} {list(row.shape)} {row.dtype} {row.device.type}"
            own = Header(Point(Kind.ROWS, self.steps, zlib.crc32(identity.encode())))
            size, room = self.transport.size, max(self._rides)
            may_ride = row.is_cpu and self.transport.overlaps(_CPU) and 0 < row.nbytes * size <= _MOST_RIDING_BYTES
            rides = may_ride and row.nbytes <= room
            _, bits = self.exchange(own, doing, row=packing.to_bytes(row) if rides else b"")
            self._rides[-1] = row.nbytes if may_ride else 0
            if not rides:
                return self.transport.all_gather(row)
            data = bits.to_bytes(size * room, "little")
            return packing.stacked(b"".join(data[rank * room :][: row.nbytes] for rank in range(size)), like=row)

    def refuse_capture(self, doing: str) -> None:
        if self.transport.size > 1:
            refuse_capture(doing, {device for model in self.models for device in model.tree.devices})

    def _refuse_checkpoints(self, error: InstepError) -> None:
        for model in self.models:
            weights = model.named_parameters().values()
            model.refusal = Refusal(error, model.tree.modules(), optimizers.known_holders(model), weights)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.transport.close()

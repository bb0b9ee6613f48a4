"""Checksums of a model's weights, taken a slice at a time, by which the ranks notice that their copies differ.

A checksum of all weights at every step would cost too much. So the weights are cut into slices, which are spread over
`PERIOD` checksums. There is usually a *check* at each optimizer step, and every third starts a checksum, since that
costs the host about as much whatever its size. Three additions find the usual faults sooner:

- Every checksum covers the first bytes of one weight of each optimizer, the *sentinel*. A fault that affects all
  weights, such as another learning rate, shows there at once.
- Each of the first checks starts a checksum, and a few of those cover all weights.
- The caller can add whole weights, such as those that were written outside an optimizer step.

The host never waits for a checksum. The device computes it in the background, and it goes into the header of the first
later check at which every rank's device has finished it. The last checksums of a run would never be compared that way,
so they go into a `FinalReport`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from instep._engine.model.replica import Replica
from instep._protocol.agreed import ParameterSpec
from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.must_match import MustMatch, digest
from instep._tensors import checksum, packing
from instep._tensors.kinds import has_values, is_plain_dense
from instep._tensors.tolerance import has_rounding_tolerance, rounding_tolerances
from instep._torch.device_events import DeviceEvent
from instep._torch.tensors import dense_components

PERIOD = 27  # in so many checksums, every byte is covered once
_SLICE_BYTES, _SENTINEL_BYTES = 256 << 10, 4 << 10
_FULL_CHECKS = (1, 2, 4, 8)  # these cover all weights. At check 0 the ranks compare all weights directly

# A parameter's position, the index of one of its slices, and the number of its slices.
Slice = tuple[int, int, int]


def schedule(specs: Sequence[ParameterSpec]) -> list[list[Slice]]:
    """Return the slices for each checksum of a period.

    A slice's turn follows from its parameter's name, so a change elsewhere in the model does not move it.
    """
    checks: list[list[Slice]] = [[] for _ in range(PERIOD)]
    for position, spec in enumerate(specs):
        count = min(PERIOD, -(-spec.nbytes // _SLICE_BYTES))
        for index in range(count):
            checks[(digest(spec.name) + index) % PERIOD].append((position, index, count))
    return checks


class FinalReport(TypedDict):
    """What a rank says about a model's weights at the end of the program, so that no tensor has to be sent."""

    weights: dict[str, tuple[int, float, float]]  # each one's checksum, its sum, and how far rounding can move the sum
    pending: list[int]  # the rolling checksums that have not been compared
    sentinel: str  # the name of the last check's


class _PendingChecksum(NamedTuple):
    """The checksum of one check, until the ranks have compared it."""

    by_device: list[tuple[Tensor | int, DeviceEvent | None]]  # a tensor is valid once its event has completed
    whole_weights: ModelMask  # those that it covers in full, beside the check's slices


class RollingChecksums:
    """One model's pending checksums, and what is known to have happened to its weights since they were last equal."""

    def __init__(self) -> None:
        self.checks = 0  # so far
        self._checksums = 0  # that they have started
        self._is_watching = False  # the last check has found no difference, and expects none
        self.silenced = False  # the user has been warned, which is enough until the weights are broadcast
        self.rounding_repairs = 0  # how often the weights differed by rounding alone
        # Possible causes of a difference. Each weight is cleared once a checksum of all of it has been found equal.
        self.written = NOTHING  # outside an optimizer step, on any rank
        self.stepped_by_some = NOTHING  # of the ranks, and not by all
        self._pending: deque[_PendingChecksum] = deque()
        self._sentinel = ""  # its name, at the last check
        self._next_sentinels: set[int] = set()  # one for each optimizer that has stepped since the last checksum
        self._specs: Sequence[ParameterSpec] = ()
        self._schedule, self._block_bytes = schedule(()), _SLICE_BYTES

    def count_check(self, specs: Sequence[ParameterSpec], stepped: ModelMask, is_due: bool) -> bool:
        """Count a check that has found no difference, and say whether it must start a checksum."""
        if specs is not self._specs:
            self._specs, self._schedule, self._next_sentinels = specs, schedule(specs), set()
            # A device needs three times a block's memory to sum it, which must not raise a step's peak.
            self._block_bytes = max(_SLICE_BYTES, sum(spec.nbytes for spec in specs) // 16)
        if stepped:
            self._next_sentinels.add(last := stepped.bit_length() - 1)
            self._sentinel = specs[last].name
        self.checks, self._is_watching = self.checks + 1, True
        return is_due or self.checks - 1 <= _FULL_CHECKS[-1]

    def start_checksum(self, parameters: Sequence[Tensor | None], checked: ModelMask, whole_weights: ModelMask) -> None:
        """Start computing the next checksum.

        It covers the scheduled slices, the `whole_weights`, and the sentinels. Parameters that are not in `checked` are
        left out.
        """
        specs = self._specs
        if self.checks - 1 in _FULL_CHECKS:
            whole_weights = checked
        slices = self._schedule[self._checksums % PERIOD] + [(position, 0, 1) for position in whole_weights.positions()]
        slices += [(last, 0, specs[last].nbytes // _SENTINEL_BYTES) for last in sorted(self._next_sentinels)]
        self._next_sentinels.clear()
        self._checksums += 1

        bytes_by_device: dict[str, list[Tensor]] = {}
        for position, index, count in slices:
            parameter, spec = parameters[position], specs[position]
            if parameter is None or position not in checked:
                continue
            if spec.order is not None and len(spec.order) == parameter.dim():
                parameter = parameter.permute(spec.order)  # so that all ranks read it in rank 0's order
            for tensor in [parameter] if is_plain_dense(parameter) else dense_components(parameter):
                if not tensor.untyped_storage().nbytes():
                    continue  # offloaded just now
                data = packing.as_bytes(tensor)
                if count > 1:
                    data = data[data.numel() * index // count : data.numel() * (index + 1) // count]
                bytes_by_device.setdefault(spec.place, []).append(data)
        by_device = [_start_checksum(tensors, self._block_bytes) for tensors in bytes_by_device.values()]
        self._pending.append(_PendingChecksum(by_device, whole_weights))

    def oldest_pending(self) -> MustMatch | None:
        """Return the oldest pending checksum, for the header, or None if a device has not finished it."""
        if not self._pending:
            return MustMatch()
        by_device = self._pending[0].by_device
        if any(copied is not None and not copied.event.query() for _, copied in by_device):
            return None
        return MustMatch.of(checksum.combine(int(value) for value, _ in by_device))

    def after_match(self, written_since: ModelMask) -> None:
        """Drop the oldest checksum, which was equal on all ranks. That clears the weights that it covered in full."""
        cleared = self._pending.popleft().whole_weights - written_since if self._pending else NOTHING
        self.written -= cleared
        self.stepped_by_some -= cleared

    def record_possible_causes(self, written: ModelMask, stepped_by_some: ModelMask) -> None:
        """Record what could explain a difference that a later check finds."""
        self.written |= written
        self.stepped_by_some |= stepped_by_some

    def drop_pending(self) -> None:
        self._pending.clear()
        self._is_watching = False

    def after_broadcast(self) -> None:
        """Forget all that concerns the old weights, now that all ranks have the same ones."""
        self.silenced, self.written, self.stepped_by_some = False, NOTHING, NOTHING
        self.drop_pending()

    def final_report(self, replica: Replica) -> FinalReport | None:
        """Describe the weights that have not been written since the last step. This waits for the device.

        Return None if the weights may differ on purpose.
        """
        if replica.released or replica.trains_locally or self.silenced or not self._is_watching:
            return None
        replica.weight_writes.observe(replica.scan.parameters())
        parameters = replica.named_parameters()
        weights = {
            name: parameters[name].detach()
            for name in (replica.owned - replica.weight_writes.written).select(replica.names)
            if name in parameters and has_rounding_tolerance(parameters[name]) and has_values(parameters[name])
        }
        checksums = checksum.of_groups(([weight] for weight in weights.values()), same_nans=True)
        rows = zip(weights.items(), checksums, rounding_tolerances(list(weights.values())), strict=True)
        summaries = {
            name: (value, float(weight.sum(dtype=torch.float64)), tolerance * math.sqrt(weight.numel()))
            for (name, weight), value, tolerance in rows
        }
        return FinalReport(weights=summaries, pending=self._wait_for_pending(), sentinel=self._sentinel)

    def _wait_for_pending(self) -> list[int]:
        values = []
        for pending in self._pending:
            for value, copied in pending.by_device:
                if copied is not None:
                    copied.event.synchronize()
                values.append(int(value))
        return values


def _start_checksum(tensors: list[Tensor], block_bytes: int) -> tuple[Tensor | int, DeviceEvent | None]:
    """Return a checksum of tensors on one device. For an accelerator, also return the event of its copy to the host."""
    value = checksum.of_bytes(tensors, block_bytes)
    if isinstance(value, int):
        return value, None
    on_host = value.to("cpu", non_blocking=True)
    return on_host, DeviceEvent(value.device)

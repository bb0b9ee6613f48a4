"""What `.grad` holds while a rank runs its parts of a batch.

Outside the loop, the true gradient is the *mean* of the ranks' `.grad`. Inside, it is their *sum*, so that each part's
backward pass has the numbers that it has in one process. So gradients that the loop finds are divided by the number of
ranks, and those that it leaves unreduced, as under `no_sync`, are multiplied by it. Neither takes any memory.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from instep._engine.model.gradient_state import GradientSnapshot, TensorVersions
from instep._engine.model.replica import Replica
from instep._engine.runtime import runtime
from instep._protocol.masks import NOTHING, ModelMask
from instep._tensors.kinds import is_plain_dense
from instep._torch.autograd import PlainTensorMode
from instep._torch.tensors import foreach_div_, foreach_mul_, may_share_memory, set_gradients
from instep._utils.errors import RefusalError, format_list


def write_refusal(what: str) -> RefusalError:
    return RefusalError(
        f"the function of a part wrote to .grad of {what}, as zero_grad() does, so the gradient would depend on which "
        "parts a rank has.\nCall zero_grad() before batch.backward, and edit gradients after it. For a gradient that "
        "does not train, use torch.autograd.grad."
    )


class PartGradients:
    """Rescales and guards `.grad` for one loop. Models that hold none of `input_ids` are left alone."""

    def __init__(self, input_ids: frozenset[int] | None, ranks: int) -> None:
        self._input_ids, self._ranks = input_ids, ranks
        self._before_part: dict[Replica, ModelMask] = {}
        self.summed: Mapping[Replica, ModelMask] = {}  # over the ranks, by the end of the loop
        self._found: dict[Replica, ModelMask] = {}
        for replica in self._trained():
            if (now := replica.read_gradients()).present:
                self._found[replica] = now.present
                borrowed = replica.gradient_state.maybe_borrowed - replica.gradient_state.assigned
                self._rescale(replica, now, now.present, borrowed, foreach_div_)

    def _trained(self) -> list[Replica]:
        return [each for each in runtime.replicas() if self._input_ids is None or each.mask_of_ids(self._input_ids)]

    def _rescale(
        self, replica: Replica, now: GradientSnapshot, mask: ModelMask, borrowed: ModelMask, by: Callable[..., None]
    ) -> None:
        with PlainTensorMode():
            _own_memory(now, mask & borrowed)
            if self._ranks > 1 and mask & replica.owned:
                by(now.select(mask & replica.owned), self._ranks)
        replica.gradient_state.record_versions(now)

    @contextlib.contextmanager
    def unchanged(self, with_placeholders: bool) -> Iterator[list[Tensor]]:
        """Surround the function of a part, and raise if it writes to `.grad`. The context's value lists the gradients.

        A rank's first part finds none, so `zero_grad()` would show only on ranks that have a second. Placeholders
        show it on all.
        """
        snapshots = {replica: GradientSnapshot(replica.scan.parameters()) for replica in runtime.replicas()}
        self._before_part = {replica: now.present for replica, now in snapshots.items()}
        filled = [each for now in snapshots.values() for each in _add_placeholders(now)] if with_placeholders else []
        versions_before = {
            replica: TensorVersions.of(now.gradients) for replica, now in snapshots.items() if now.present
        }
        try:
            yield [each for now in snapshots.values() for each in now.select(now.present)] if with_placeholders else []
            for replica, before in snapshots.items():
                now = GradientSnapshot(before.parameters)
                written, everything = now.present, ModelMask.full(len(now.gradients))
                if replica in versions_before:
                    written = versions_before[replica].changed_in(TensorVersions.of(now.gradients), everything)
                if written:
                    raise write_refusal(f"{format_list(written.select(replica.names))} of {replica.title}")
        finally:
            set_gradients(filled, [None] * len(filled))

    def own_new_memory(self) -> None:
        """Make the gradients that a part has made safe from the next part's forward and backward passes."""
        with torch.no_grad():
            for replica, before in self._before_part.items():
                now = GradientSnapshot(replica.scan.parameters())
                _own_memory(now, now.present - before)

    def close(self) -> None:
        """Scale back the gradients that have not been summed over the ranks."""
        for replica in self._trained():
            now, summed = GradientSnapshot(replica.scan.parameters()), self.summed.get(replica, NOTHING)
            new = now.present - self._before_part.get(replica, now.present) - self._found.get(replica, NOTHING)
            # Most are dropped before another batch could harm them.
            replica.gradient_state.maybe_borrowed = new & summed
            if unreduced := now.present - summed:
                replica.gradient_state.observe(now)
                self._rescale(replica, now, unreduced, new, foreach_mul_)


def _own_memory(now: GradientSnapshot, mask: ModelMask) -> None:
    """Copy any of these gradients that lies in a CUDA graph's own memory, which the next replay would overwrite."""
    if mask:
        for position in mask.where(may_share_memory(now.select(mask))).positions():
            gradient = now.gradients[position]
            assert gradient is not None
            now.replace(position, gradient.clone())


def _add_placeholders(now: GradientSnapshot) -> list[Tensor]:
    """Give each trained parameter without a gradient one of zeros, which takes no memory. Return those parameters."""
    zero, filled = functools.cache(lambda dtype, device: torch.zeros((), dtype=dtype, device=device)), []
    with torch.inference_mode(False):
        for position, (parameter, gradient) in enumerate(zip(now.parameters, now.gradients, strict=True)):
            if gradient is None and parameter is not None and parameter.requires_grad and is_plain_dense(parameter):
                placeholder = zero(parameter.grad_dtype or parameter.dtype, parameter.device).expand(parameter.shape)
                now.replace(position, placeholder)
                filled.append(parameter)
    return filled

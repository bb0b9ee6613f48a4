"""Tells a difference between the ranks' weights that is as small as rounding from one that is not."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from instep._engine.broadcast import new_models
from instep._engine.managed_model import ManagedModel
from instep._tensors.tolerance import is_rounded, tolerances
from instep._transport.connect import Transport
from instep._utils.errors import name_some


def is_all(transport: Transport, weights: Sequence[Tensor]) -> bool:
    """Say whether rounding is all by which these differ from the first rank's. Collective."""
    if not all(transport.control.gather(all(map(is_rounded, weights)))):
        return False
    is_close = True
    for weight, tolerance in zip(weights, tolerances(weights), strict=True):
        first = weight.detach().clone(memory_format=torch.contiguous_format)
        transport.data.broadcast([first], 0)
        is_close &= torch.allclose(weight.detach(), first, rtol=0, atol=tolerance, equal_nan=True)
    return all(transport.control.gather(is_close))


def heal(transport: Transport, model: ManagedModel, names: list[str]) -> None:
    new_models.copy_parameters(transport, model.replica, names, {}, 0)
    if (count := model.checksums.note_healed()).bit_count() == 1 and transport.control.rank == 0:
        logging.getLogger("instep").warning(
            "instep: the ranks' copies of %s differed by rounding in %s. All now have rank %d's.%s",
            *(model.replica.title, name_some(names), transport.control.global_ranks[0]),
            f" That has happened {count} times." if count > 1 else "",
        )

"""Tells which gradients of DTensor parameters still wait for a step. The engine tracks only replicated ones.

A gradient counts as waiting unless a step is known to have left it as it is now. So a doubt costs only space.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from instep._torch.autograd import disable_compile
from instep._torch.dtensors import dtensor_versions
from instep._torch.optim import parameters_of
from instep._torch.tensors import get_gradients, identity_tokens, is_dtensor

# For each watched optimizer, the identities and versions of the gradients that its last step left behind.
_stepped: weakref.WeakKeyDictionary[Optimizer, list[tuple[object, object]]] = weakref.WeakKeyDictionary()


def watch_steps(things: Iterable[Any]) -> None:
    """From now on, record the steps of those things that are optimizers of DTensors."""
    for thing in things:
        if isinstance(thing, Optimizer) and any(map(is_dtensor, parameters_of(thing))) and thing not in _stepped:
            _stepped[thing] = []
            thing.register_step_post_hook(disable_compile(_record_step))


def _record_step(optimizer: Optimizer, *_: object) -> None:
    found: list[Any] = get_gradients(parameters_of(optimizer))
    gradients = list(itertools.compress(found, map(hasattr, found, itertools.repeat("placements"))))
    _stepped[optimizer] = list(zip(identity_tokens(gradients), dtensor_versions(gradients), strict=True))


def any_unstepped(gradients: list[Tensor]) -> bool:
    """Say whether any of these DTensors has been made or written since a step last used it."""
    stepped = {(id(identity), version) for record in _stepped.values() for identity, version in record}
    return not stepped.issuperset(zip(map(id, identity_tokens(gradients)), dtensor_versions(gradients), strict=True))

"""Notices an optimizer whose step draws from the global generators, as stochastic rounding and Langevin noise do."""

from __future__ import annotations

import weakref

from torch.optim import Optimizer

from instep._torch import rng

_STEPS_WATCHED = 8
# The generators' states before and after each of an optimizer's first steps.
_states: weakref.WeakKeyDictionary[Optimizer, list[list[int]]] = weakref.WeakKeyDictionary()


def before_update(optimizer: Optimizer) -> None:
    if len(steps := _states.setdefault(optimizer, [])) < _STEPS_WATCHED:
        steps.append([rng.fingerprint()])


def after_update(optimizer: Optimizer) -> None:
    if (steps := _states.get(optimizer)) and len(steps[-1]) == 1:
        steps[-1].append(rng.fingerprint())


def draws_of(optimizer: Optimizer) -> list[int]:
    """Give the states from which its steps have drawn."""
    return [step[0] for step in _states.get(optimizer, ()) if len(set(step)) > 1]

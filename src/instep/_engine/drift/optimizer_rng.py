"""Detects an optimizer whose step draws from the global RNGs, as for stochastic rounding or Langevin noise.

If the ranks' RNGs differ, that is the cause of a drift, and the error message names it.
"""

from __future__ import annotations

import weakref

from torch.optim import Optimizer

from instep._torch import rng

_STEPS_RECORDED = 8
# For each of an optimizer's first steps, the RNGs' fingerprint before it, and after it once it has ended.
_fingerprints: weakref.WeakKeyDictionary[Optimizer, list[list[int]]] = weakref.WeakKeyDictionary()


def before_update(optimizer: Optimizer) -> None:
    if len(steps := _fingerprints.setdefault(optimizer, [])) < _STEPS_RECORDED:
        steps.append([rng.fingerprint()])


def after_update(optimizer: Optimizer) -> None:
    if (steps := _fingerprints.get(optimizer)) and len(steps[-1]) == 1:
        steps[-1].append(rng.fingerprint())


def states_drawn_from(optimizer: Optimizer) -> list[int]:
    """Return the RNGs' fingerprint before each recorded step that drew random numbers."""
    return [step[0] for step in _fingerprints.get(optimizer, ()) if len(set(step)) > 1]

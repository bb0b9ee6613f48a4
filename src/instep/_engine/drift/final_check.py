"""Compares all weights once more when the process, or its process group, ends.

One rank may by then have loaded other weights on purpose, for an evaluation or an export. So what a version counter
shows to be written after the last step is left out, and so is a model whose witness was equal at that step and is not.
"""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

from instep._engine.drift import diagnosis
from instep._engine.group import ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._utils.errors import DriftError, InstepError, warn
from instep._utils.exit_status import end_with_status

_PATIENCE_S = 10.0  # a rank with more to do is not waited for, since it may be waiting for this one


def take(group: ReplicaGroup) -> None:
    """No caller could catch an error here, so this prints it and sets the exit status."""
    link, models = group.link, [model for model in group.models if model.checksums.turns]
    is_failing = hasattr(sys, "last_value") or isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt)
    if link is None or group.closed or link.waiter.neighbours.verdict or is_failing:
        return
    if not models and not group.diagnostics.unreplicated.have_news_for(group.control):
        return
    link.waiter.set_timeout(min(link.waiter.timeout, _PATIENCE_S))
    with contextlib.suppress(InstepError):
        try:
            with group.collective_scope():
                own = [model.last_word() for model in models]
                if group.optional_barrier("the end of the program"):
                    for model, *words in zip(models, *group.control.gather(own), strict=True):
                        _judge(model, dict(zip(group.control.global_ranks, words, strict=True)))
        except DriftError as error:
            sys.stderr.write(f"instep.DriftError: {error}\n")
            end_with_status(1)


def _judge(model: ManagedModel, words: dict[int, Any]) -> None:
    if len(words := {rank: word for rank, word in words.items() if word}) < 2:
        return
    first, differing = next(iter(words.values())), {}
    common = set(first["weights"]).intersection(*(word["weights"] for word in words.values()))
    for name in sorted(common):
        sums, totals, tolerances = zip(*(word["weights"][name] for word in words.values()), strict=True)
        if len(set(sums)) > 1 and not all(math.isclose(t, totals[0], abs_tol=tolerances[0]) for t in totals):
            differing[name] = sums
    was_equal = all(word["samples"] == first["samples"] for word in words.values())
    if not differing or (was_equal and first["witness"] in differing):
        return
    text = (
        f"at the end of the program, the ranks' copies of {model.replica.title} have drifted apart.\n"
        f"{diagnosis.odd_table(list(words), differing)}\n"
        "Something changed a weight's or a gradient's .data on some ranks only, late in the run. Do that on every "
        "rank. If it is done on purpose after training, first call instep.release(model)."
    )
    if model.replica.options.on_drift == "raise":
        raise DriftError(text)
    warn(text)

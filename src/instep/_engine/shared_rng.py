"""Keeps the ranks' global generators alike between two passes over a batch's parts.

If some ranks drew and the others drew nothing, those get the new state. If ranks drew different numbers, the script
may have used them, so that is an error.
"""

from __future__ import annotations

from typing import Any

import torch

from instep._protocol.must_match import MustMatch, digest
from instep._torch import rng
from instep._torch.rng import RngSnapshot
from instep._transport.control import Control
from instep._utils.errors import MismatchError, rank_table
from instep._utils.user_code import user_line

_FIX = (
    "This happens after one rank alone has drawn some, for a sample in the log or by going through a plain "
    "DataLoader. Put that code inside `with torch.random.fork_rng():`, or give it a generator of its own. If each "
    "rank is meant to have its own random numbers, call job.seed_each_rank()."
)


class SharedRng:
    """It begins at the first batch after `instep.init` or `instep.load`, so a script may set up each rank its way."""

    def __init__(self) -> None:
        self._shared_seed: int | None = None  # torch's, when the ranks last drew alike. None before `init`.
        self._own_seed: int | None = None  # while each rank has one
        self._before: RngSnapshot | None = None  # the generators at the end of the last pass

    def start(self, seed: int) -> None:
        self._shared_seed, self._own_seed, self._before = seed, None, None

    def note_loaded(self) -> None:
        self._before = None

    def note_batch(self) -> None:
        if self._before is None and self._shared_seed is not None:
            self._before = RngSnapshot()

    def claim(self, now: RngSnapshot) -> MustMatch:
        """Say on the header what has been drawn."""
        if self._before is None or now.seed == self._own_seed:
            return MustMatch()
        return MustMatch.of(digest(repr([(name, now.checksum(name)) for name in now.changed_since(self._before)])))

    def settle(self, control: Control, now: RngSnapshot, is_disputed: bool) -> None:
        """End a pass, with the generators put back as they are in `now`. Collective."""
        before, self._before = self._before, now if self._shared_seed is not None else None
        if not is_disputed:
            return
        before = before or now
        states = {name: [before.checksum(name), now.checksum(name)] for name in now.names if name in before.names}
        reports = control.gather([torch.initial_seed(), user_line(), states])
        seeds = [seed for seed, _, _ in reports]
        if len(set(seeds)) > 1 and any(seed != self._shared_seed for seed in seeds[1:]):
            self._own_seed = now.seed  # as by seed_each_rank, or by torch.manual_seed(rank)
            return
        self._shared_seed = seeds[0]
        for name in sorted(set.intersection(*(set(states) for _, _, states in reports))):
            self._make_alike(control, name, reports)

    def _make_alike(self, control: Control, name: str, reports: list[Any]) -> None:
        pairs = [states[name] for _, _, states in reports]
        drawn = {rank: after for rank, (before, after) in enumerate(pairs) if before != after}
        if len(set(drawn.values())) > 1:
            rows = {
                control.global_ranks[rank]: [f"state {after:08x}", reports[rank][1]] for rank, after in drawn.items()
            }
            raise MismatchError(
                f"the ranks have drawn different random numbers from the global generator of {name}, outside the "
                f"parts and before this call, so what was chosen by them differs too.\n{rank_table(rows)}\n{_FIX}"
            )
        if 0 < len(drawn) < len(pairs) and len({before for before, _ in pairs}) == 1:
            own = rng.state()
            rng.set_state(own | {name: control.broadcast(own[name], min(drawn))})
            self._before = RngSnapshot()

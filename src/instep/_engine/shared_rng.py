"""Keeps the global RNGs in the same state on all ranks, outside the parts of a batch.

There the script should behave as in one process, so a random choice must be the same on every rank. Each loop over a
batch's parts therefore ends by comparing what the ranks have drawn since the loop before it. If some ranks drew the
same numbers and the others drew nothing, the others get the new state. If ranks drew different numbers, the script may
have used them, so that is an error.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from instep._protocol.must_match import MustMatch, digest
from instep._torch import rng
from instep._torch.rng import RngSnapshot
from instep._transport.control import ControlPlane
from instep._utils.errors import MismatchError, rank_table
from instep._utils.user_code import user_line

_FIX = (
    "This happens after one rank alone has drawn some, for a sample in the log or by iterating over a plain "
    "DataLoader. Put that code inside `with torch.random.fork_rng():`, or give it a generator of its own. If each "
    "rank is meant to have its own random numbers, call job.seed_each_rank()."
)


class SharedRng:
    """Compares the ranks' draws from the global RNGs.

    It begins at the first batch after `instep.init` or `instep.load`, so until then each rank may draw what it likes.
    """

    def __init__(self) -> None:
        self._shared_seed: int | None = None  # torch's seed when the ranks last had the same one. None before `init`
        self._per_rank_seed: int | None = None  # nothing is compared while torch has this seed
        self._baseline: RngSnapshot | None = None  # the state from which draws are counted

    def start(self, seed: int) -> None:
        self._shared_seed, self._per_rank_seed, self._baseline = seed, None, None

    def after_load(self) -> None:
        self._baseline = None

    def before_batch(self) -> None:
        if self._baseline is None and self._shared_seed is not None:
            self._baseline = RngSnapshot()

    def digest_of_draws(self, now: RngSnapshot) -> MustMatch:
        """Return a digest, for the header, of the RNGs from which this rank has drawn since the last loop."""
        if self._baseline is None or now.seed == self._per_rank_seed:
            return MustMatch()
        return MustMatch.of(digest(repr([(name, now.checksum(name)) for name in now.changed_since(self._baseline)])))

    def reconcile(self, control: ControlPlane, now: RngSnapshot, digests_differ: bool) -> None:
        """Make the ranks' RNGs equal again, or raise, at the end of a loop over parts. Collective.

        `now` is their state from before the loop, which the caller has restored.
        """
        before = self._baseline or now
        self._baseline = now if self._shared_seed is not None else None
        if not digests_differ:
            return
        own = {name: [before.checksum(name), now.checksum(name)] for name in now.names if name in before.names}
        seeds, lines, checksums = zip(*control.gather([torch.initial_seed(), user_line(), own]), strict=True)
        # The ranks have been seeded apart on purpose, as by `seed_each_rank`, or by `torch.manual_seed(rank)`.
        if len(set(seeds)) > 1 and any(seed != self._shared_seed for seed in seeds[1:]):
            self._per_rank_seed = now.seed
            return
        self._shared_seed = seeds[0]
        for name in sorted(set.intersection(*map(set, checksums))):
            self._make_equal(control, name, [of_rank[name] for of_rank in checksums], lines)

    def _make_equal(
        self, control: ControlPlane, name: str, checksums: Sequence[list[int]], lines: Sequence[str]
    ) -> None:
        """Give one RNG's new state to the ranks that drew nothing. `checksums` has each rank's, before and after."""
        drawn = {rank: after for rank, (before, after) in enumerate(checksums) if before != after}
        if len(set(drawn.values())) > 1:
            rows = {control.global_ranks[rank]: [f"state {after:08x}", lines[rank]] for rank, after in drawn.items()}
            raise MismatchError(
                f"the ranks have drawn different random numbers from the global generator of {name}, outside the "
                f"parts and before this call, so what was chosen by them differs too.\n{rank_table(rows)}\n{_FIX}"
            )
        began_equal = len({before for before, _ in checksums}) == 1
        if began_equal and 0 < len(drawn) < len(checksums):
            own = rng.get_state()
            rng.set_state(own | {name: control.broadcast(own[name], min(drawn))})
            self._baseline = RngSnapshot()

"""The state of a run that `instep.init` sets up, and `instep.load` restores."""

from __future__ import annotations

from collections import Counter

from instep._engine.shared_rng import SharedRng
from instep._torch.loaders import call_after_worker_signal_setup, import_in_forkserver
from instep._utils.stop_signals import StopListener

Ranks = tuple[int, ...]  # the global ranks of a process group, or () for the default group


class RunState:
    """The run's seed, what else the default seeds of `Batches` depend on, and the listener for requests to stop."""

    def __init__(self) -> None:
        self.seed: int | None = None  # None until `instep.init` or `instep.load` sets it
        self.stopping: StopListener | None = None
        self.uses_batches = False  # the script has made an `instep.Batches`
        self.shared_rng = SharedRng()
        # How many `Batches` with a default seed have been made, by optimizer step and process group.
        self._batches_made: Counter[tuple[int, Ranks]] = Counter()

    def begin(self, seed: int) -> StopListener:
        """Start a run, for `instep.init`. One process may have several, one after the other."""
        self.seed = seed
        self.shared_rng.start(seed)
        if self.stopping is not None:  # so this is not the first
            self._batches_made.clear()
        else:
            self.stopping = StopListener()
            import_in_forkserver("instep._torch.forkserver_preload")
        self.stopping.reset()
        return self.stopping

    def resume(self, seed: int | None, steps: int, batches_made: int) -> None:
        """Continue from what a checkpoint has recorded."""
        if seed is not None:
            self.seed = seed
        self.shared_rng.after_load()
        step, _ = key = self._default_group_key(steps)
        if step == 0:
            # The script makes its first `Batches` before it loads, and a file of weights alone has not counted them.
            batches_made = max(batches_made, self._batches_made[key])
        self._batches_made[key] = batches_made

    def count_batches(self, steps: int, ranks: Ranks) -> int:
        """Count one more `Batches`, and return how many were made before it at this step on these ranks."""
        for step, others in list(self._batches_made):
            if step not in (0, steps):
                del self._batches_made[step, others]
        self._batches_made[steps, ranks] += 1
        return self._batches_made[steps, ranks] - 1

    def batches_made(self, steps: int) -> int:
        """Return how many `Batches` were made at this step on the default group, for a checkpoint to record."""
        return self._batches_made[self._default_group_key(steps)]

    def _default_group_key(self, steps: int) -> tuple[int, Ranks]:
        return steps if self.seed is not None else 0, ()  # in a run with no seed, all count as made at step 0

    def forget_in_child(self) -> None:
        """Stop listening for requests to stop in a forked process, and let a DataLoader's worker outlive SIGTERM."""
        if self.stopping is not None:
            self.stopping.stop_listening()
            call_after_worker_signal_setup(self.stopping.worker_guard.install_in_worker)

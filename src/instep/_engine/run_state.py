"""What `instep.init` and a checkpoint have settled about this run."""

from __future__ import annotations

from collections import Counter

from instep._engine.shared_rng import SharedRng
from instep._torch.loaders import after_worker_signals, import_in_forkserver
from instep._utils.stop_signals import Stopping

Ranks = tuple[int, ...]  # of a process group, and none for the default one


class RunState:
    def __init__(self) -> None:
        self.seed: int | None = None
        self.stopping: Stopping | None = None
        self.uses_batches = False  # the script has made an `instep.Batches`
        self.draws = SharedRng()
        self._batches: Counter[tuple[int, Ranks]] = Counter()  # those with a default seed, by step and process group

    def count_batches(self, steps: int, ranks: Ranks) -> int:
        """Count one more `Batches`, and say how many were made before it at this step."""
        self._batches = Counter({key: count for key, count in self._batches.items() if key[0] in (0, steps)})
        self._batches[steps, ranks] += 1
        return self._batches[steps, ranks] - 1

    def batches_made(self, steps: int) -> int:
        return self._batches[steps if self.seed is not None else 0, ()]

    def resume(self, seed: int | None, steps: int, batches_made: int) -> None:
        self.seed = self.seed if seed is None else seed
        self.draws.note_loaded()
        key = steps if self.seed is not None else 0, ()
        # The script's first ones are made before it loads, and a file of weights alone has not counted them.
        self._batches[key] = batches_made if key[0] else max(batches_made, self._batches[key])

    def begin(self, seed: int) -> Stopping:
        self.seed = seed
        self.draws.start(seed)
        if self.stopping is not None:
            self._batches.clear()
        else:
            self.stopping = Stopping()
            import_in_forkserver("instep._torch.in_forkserver")
        self.stopping.start_afresh()
        return self.stopping

    def forget_in_child(self) -> None:
        if self.stopping is not None:
            self.stopping.stop_listening()
            after_worker_signals(self.stopping.shield.raise_in_worker)

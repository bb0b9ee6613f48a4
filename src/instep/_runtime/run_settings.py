"""What `instep.init` and a checkpoint have settled about this run."""

from __future__ import annotations

from instep._base.stop_signals import Stopping
from instep._torch.loaders import after_worker_signals, import_in_forkserver


class Run:
    def __init__(self) -> None:
        self.seed: int | None = None
        self.stopping: Stopping | None = None

    def begin(self, seed: int) -> Stopping:
        self.seed = seed
        if self.stopping is None:
            self.stopping = Stopping()
            import_in_forkserver("instep._torch.in_forkserver")
        self.stopping.start_afresh()
        return self.stopping

    def forget_in_child(self) -> None:
        if self.stopping is not None:
            self.stopping.stop_listening()
            after_worker_signals(self.stopping.shield.raise_in_worker)

"""Whether a model's next backward or step involves the other ranks."""

from __future__ import annotations

from collections.abc import Callable


class SyncPolicy:
    def __init__(self) -> None:
        self.enabled = True  # the drop-in's `require_backward_grad_sync`
        self.has_had_forward = False  # through the drop-in, with gradients on
        self._pauses = 0  # depth of no_sync
        self._syncs_next_backward: bool | None = None  # overrides `enabled` once
        self._on_unannounced: Callable[[], None] | None = None

    @property
    def backward_is_local(self) -> bool:
        syncs = self.enabled if self._syncs_next_backward is None else self._syncs_next_backward
        return bool(self._pauses) or not syncs

    @property
    def step_is_local(self) -> bool:
        return bool(self._pauses) or not self.enabled

    def pause(self) -> None:
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1

    def enable(self, enabled: bool) -> None:
        self.enabled = enabled

    def begin_forward(self) -> None:
        """Let a forward decide whether its backward syncs, as stock DDP does.

        One that syncs outweighs one that does not.
        """
        self._syncs_next_backward = self._syncs_next_backward or None

    def expect_backward(self, syncs: bool) -> None:
        self._syncs_next_backward, self.has_had_forward = self._syncs_next_backward or syncs, True

    def tell_of_unannounced(self, callback: Callable[[], None]) -> None:
        """Ask to be told of the first backward that is averaged though no forward has asked for that."""
        self._on_unannounced = callback

    def end_backward(self, was_averaged: bool = False) -> None:
        if was_averaged and self._syncs_next_backward is None and self._on_unannounced is not None:
            self._on_unannounced()
            self._on_unannounced = None
        self._syncs_next_backward = None

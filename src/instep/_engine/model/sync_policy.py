"""Whether a model's next backward pass or optimizer step involves the other ranks."""

from __future__ import annotations

from collections.abc import Callable


class SyncPolicy:
    """The state of `no_sync` and of the drop-in's `require_backward_grad_sync`, for one model or for all.

    In stock DDP, the forward pass decides whether its backward pass syncs. The drop-in does the same, by calling
    `begin_forward` and `expect_backward`.
    """

    def __init__(self) -> None:
        self.enabled = True  # the drop-in's `require_backward_grad_sync`
        self.has_had_forward = False  # through the drop-in, with gradients on
        self._no_sync_depth = 0
        self._syncs_next_backward: bool | None = None  # as a forward pass has decided. It overrides `enabled` once
        self._on_unexpected_sync: Callable[[], None] | None = None

    @property
    def backward_is_local(self) -> bool:
        syncs = self.enabled if self._syncs_next_backward is None else self._syncs_next_backward
        return bool(self._no_sync_depth) or not syncs

    @property
    def step_is_local(self) -> bool:
        return bool(self._no_sync_depth) or not self.enabled

    def enter_no_sync(self) -> None:
        self._no_sync_depth += 1

    def exit_no_sync(self) -> None:
        self._no_sync_depth -= 1

    def set_enabled(self, enabled: bool) -> None:
        self.enabled = enabled

    def begin_forward(self) -> None:
        """Drop an earlier forward pass's decision not to sync."""
        if not self._syncs_next_backward:
            self._syncs_next_backward = None

    def expect_backward(self, syncs: bool) -> None:
        """Record a forward pass's decision. If several come before one backward pass, any one can make it sync."""
        self._syncs_next_backward = self._syncs_next_backward or syncs
        self.has_had_forward = True

    def on_unexpected_sync(self, callback: Callable[[], None]) -> None:
        """Have `callback` called once, at the first backward pass that syncs though no forward pass has expected it."""
        self._on_unexpected_sync = callback

    def end_backward(self, was_averaged: bool = False) -> None:
        if was_averaged and self._syncs_next_backward is None and self._on_unexpected_sync is not None:
            self._on_unexpected_sync()
            self._on_unexpected_sync = None
        self._syncs_next_backward = None

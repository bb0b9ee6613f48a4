"""Into how many parts a `Batches` cuts each batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from instep._engine.runtime import runtime
from instep._utils.argument_checks import check_whole_number
from instep._utils.errors import ArgumentError


class PartCount:
    """Holds the `parts` argument, or else the number that the script has set since, or that "auto" has chosen."""

    def __init__(self, parts: Any) -> None:
        if isinstance(parts, str) and parts != "auto":
            raise ArgumentError(f'parts is {parts!r}.\nPass a whole number, or "auto".')
        self.is_auto = isinstance(parts, str)
        self._count = None if parts is None or self.is_auto else check_whole_number("parts", parts, least=1)
        self.has_changed = False

    @property
    def is_fixed(self) -> bool:
        """Whether the number is independent of the ranks', so that a rank may have any number of parts."""
        return bool(self._count or self.is_auto or runtime.fault_tolerance.default_parts)

    def for_ranks(self, ranks: int) -> int:
        default = runtime.fault_tolerance.default_parts or ranks
        # Under "auto", no rank goes without a part, also after a resume on more ranks.
        return max(self._count or 0, default) if self.is_auto else self._count or default

    def check_fits(self, batch_size: int) -> None:
        if not self.is_auto:
            _check_fits(self._count or 0, batch_size)

    def set(self, parts: int, batch_size: int) -> None:
        _check_fits(parts, batch_size)
        self._count, self.has_changed = parts, True

    def choose(self, ranks: int, parts: int) -> None:
        if parts != self.for_ranks(ranks):
            self._count, self.has_changed = parts, True

    def state(self) -> dict[str, int]:
        """Return the entries for `Batches.state_dict()`. The argument has none, so that a resumed run may change it."""
        return {self._key: self._count} if self.has_changed and self._count else {}

    def load_state(self, state: Mapping[str, Any], batch_size: int) -> None:
        if self._key in state:
            self.set(min(state[self._key], batch_size), batch_size)

    @property
    def _key(self) -> str:
        return "auto_parts" if self.is_auto else "set_parts"


def _check_fits(parts: int, batch_size: int) -> None:
    if parts > batch_size:
        raise ArgumentError(f"parts is {parts}, but a batch has {batch_size} samples.\nPass fewer parts.")

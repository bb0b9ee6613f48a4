"""The control plane: collectives for headers and small values. They run on the hosts, and never wait for a device."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any

# Takes this rank's bits, their size in bytes, and a function to call often during a long wait.
# Returns the bitwise OR of all ranks' bits.
AllReduceOrFn = Callable[[int, int, Callable[[], None] | None], int]


class ControlPlane:
    """Builds all control collectives from one: the bitwise OR of integers of any width.

    All methods are collective, and return the same result on every rank.
    """

    def __init__(self, rank: int, global_ranks: list[int], all_reduce_or: AllReduceOrFn) -> None:
        self.rank = rank
        self.world_size = len(global_ranks)
        self.global_ranks = global_ranks  # each process's rank in the whole job, which is what messages show
        self._all_reduce_or = all_reduce_or

    def all_reduce_or(self, bits: int, width: int, while_waiting: Callable[[], None] | None = None) -> int:
        """Return the bitwise OR of all ranks' `width` bits. A long wait calls `while_waiting` often."""
        words = max(1, -(-width // 64))
        return self._all_reduce_or(bits, 8 * words, while_waiting)

    def gather_bytes(self, own: bytes) -> bytes:
        """Return all ranks' bytes, concatenated. Every rank must pass the same number."""
        return self._overlay(own, self.rank * len(own), self.world_size * len(own))

    def _overlay(self, own: bytes, offset: int, length: int) -> bytes:
        """Put this rank's bytes at `offset` among `length` zeros, and return the OR of that over the ranks."""
        return self.all_reduce_or(int.from_bytes(own, "little") << 8 * offset, 8 * length).to_bytes(length, "little")

    def gather(self, value: Any, is_known_to_differ: bool = False) -> list[Any]:
        """Return all ranks' values, sent as JSON. Equal values are sent once, so big ones are cheap to compare."""
        text = json.dumps(value).encode()
        own_key = hashlib.blake2b(text, digest_size=8).digest() + len(text).to_bytes(8, "little")
        # An OR leaves a key and its complement unchanged only if all ranks have the same key.
        with_complement = own_key + bytes(255 - byte for byte in own_key)
        if not is_known_to_differ and self._overlay(with_complement, 0, len(with_complement)) == with_complement:
            return [json.loads(text)] * self.world_size
        joined = self.gather_bytes(own_key)
        keys = [joined[start : start + len(own_key)] for start in range(0, len(joined), len(own_key))]
        spans, end = {}, 0
        for key in dict.fromkeys(keys):
            start, end = end, end + int.from_bytes(key[8:], "little")
            spans[key] = slice(start, end)
        texts = self._overlay(text, spans[own_key].start, end)
        values = {key: json.loads(texts[span]) for key, span in spans.items()}
        return [values[key] for key in keys]

    def gather_by_rank(self, value: Any) -> dict[int, Any]:
        """Like `gather`, but return the values by global rank."""
        return dict(zip(self.global_ranks, self.gather(value), strict=True))

    def broadcast(self, value: Any, source: int) -> Any:
        """Return the source rank's value, sent as JSON."""
        return self.gather(value if self.rank == source else None)[source]

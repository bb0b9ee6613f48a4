"""Control traffic: headers, and small values as JSON. It stays on the hosts, and never waits for a device."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any

# Takes this rank's number and its size in bytes, and gives the OR of all. A long wait calls the third argument often.
Combine = Callable[[int, int, Callable[[], None] | None], int]


class Control:
    """All methods are collective, and give every rank the same result."""

    def __init__(self, rank: int, names: list[int], combine: Combine) -> None:
        self.rank = rank
        self.size = len(names)
        self.global_ranks = names  # each member's rank in the whole job, which is what messages show
        self.exchanges = 0
        self.exchanged_bytes = 0
        self._combine = combine

    def all_reduce_or(self, bits: int, width: int, meanwhile: Callable[[], None] | None = None) -> int:
        """The bitwise OR of all ranks' numbers, which are `width` bits wide. A long wait calls `meanwhile` often."""
        size = max(1, -(-width // 64)) * 8
        self.exchanges += 1
        self.exchanged_bytes += size
        return self._combine(bits, size, meanwhile)

    def gather_bytes(self, own: bytes) -> bytes:
        """Gather all ranks' bytes, joined. Each brings as many."""
        return self._assemble(own, self.rank * len(own), self.size * len(own))

    def _assemble(self, own: bytes, offset: int, length: int) -> bytes:
        return self.all_reduce_or(int.from_bytes(own, "little") << 8 * offset, 8 * length).to_bytes(length, "little")

    def gather(self, value: Any) -> list[Any]:
        """Gather each rank's value, through JSON. Equal values travel once, so big ones are cheap to compare."""
        text = json.dumps(value).encode()
        own = hashlib.blake2b(text, digest_size=8).digest() + len(text).to_bytes(8, "little")
        both = own + bytes(255 - byte for byte in own)  # an OR leaves these as they are only if all ranks have them
        if self._assemble(both, 0, len(both)) == both:
            return [json.loads(text)] * self.size
        joined = self.gather_bytes(own)
        cards = [joined[start : start + len(own)] for start in range(0, len(joined), len(own))]
        places, length = {}, 0
        for card in dict.fromkeys(cards):
            start, length = length, length + int.from_bytes(card[8:], "little")
            places[card] = slice(start, length)
        texts = self._assemble(text, places[own].start, length)
        values = {card: json.loads(texts[place]) for card, place in places.items()}
        return [values[card] for card in cards]

    def gather_by_rank(self, value: Any) -> dict[int, Any]:
        return dict(zip(self.global_ranks, self.gather(value), strict=True))

    def broadcast(self, value: Any, source: int) -> Any:
        """Hand out the source rank's value, through JSON."""
        return self.gather(value if self.rank == source else None)[source]

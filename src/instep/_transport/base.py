"""What the engine needs from a way of moving tensors between ranks."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from instep._base.errors import InstepError

# Replaces each tensor, in place, by its mean over the ranks.
Averager = Callable[[Sequence[Tensor]], None]


class Bucket(Protocol):
    """An average that runs in the background, on copies."""

    def start(self, tensors: Sequence[Tensor | None]) -> None:
        """Copy the tensors, with None for zeros, and begin. This never waits for another rank."""

    def finish(self, tensors: Sequence[Tensor | None]) -> None:
        """Wait, and write each mean to the tensor in its place, where there is one."""


class Transport(ABC):
    """All methods are collective, and give every rank the same bits."""

    def __init__(self, rank: int, names: list[int]) -> None:
        self.rank = rank
        self.size = len(names)
        self.names = names  # each member's rank in the whole job, which is what messages show
        self.exchanges = 0
        self.exchanged_bytes = 0

    def combine(self, bits: int, width: int, meanwhile: Callable[[], None] | None = None) -> int:
        """The bitwise OR of all ranks' numbers, which are `width` bits wide. A long wait calls `meanwhile` often."""
        size = max(1, -(-width // 64)) * 8
        self.exchanges += 1
        self.exchanged_bytes += size
        return self._combine(bits, size, meanwhile)

    @abstractmethod
    def _combine(self, bits: int, size: int, meanwhile: Callable[[], None] | None) -> int: ...

    @abstractmethod
    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        """Prepare to average such tensors, any number of times. This call alone is local."""

    @abstractmethod
    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        """Overwrite dense tensors, of any dtypes, devices and strides, with the source rank's."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """All ranks' tensors, stacked."""

    def overlaps(self, device: torch.device) -> bool:
        """Whether `bucket` serves this device."""
        return False

    def bucket(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Bucket:
        raise NotImplementedError

    def count_bucket(self) -> None:  # noqa: B027
        """Let the other ranks see that this one is launching a planned bucket."""

    def buckets_owed(self) -> int:
        """How many more planned buckets another rank has launched. It answers even while its device is stuck."""
        return 0

    def wait_for(self, future: torch.futures.Future[Any], device: torch.device) -> Any:
        """The value of a future that depends on other ranks."""
        return future.wait()

    def use_users_group(self, device: torch.device) -> None:  # noqa: B027
        """Note that a hook or `Join` has collectives on the user's own group, which a failure must end too."""

    @property
    def broken(self) -> bool:
        return False

    def check(self) -> None:  # noqa: B027
        """Raise if a rank is known to be gone or stuck. This is local."""

    def wait_for_results(self) -> None:  # noqa: B027
        """Wait until the accelerator has the results of its collectives, or they are aborted."""

    def note_step(self) -> None:  # noqa: B027
        """Note that the weights now depend on every collective so far."""

    def on_spoiled_weights(self, callback: Callable[[InstepError], None]) -> None:  # noqa: B027
        """Have `callback` called, on any thread, when weights depend on a collective that was aborted."""

    def set_timeout(self, seconds: float) -> None:  # noqa: B027
        """Bound each later wait."""

    def abandon(self, cause: BaseException) -> None:  # noqa: B027
        """Tell the other ranks that this one will not finish what it has begun."""

    def close(self) -> None:  # noqa: B027
        """Free threads, sockets and memory. This does not wait for other ranks."""

    def disown(self) -> None:  # noqa: B027
        """In a forked child: let go, and leave everything working for the parent."""

    def gather_bytes(self, own: bytes) -> bytes:
        """All ranks' bytes, joined. Each brings as many."""
        return self._assemble(own, self.rank * len(own), self.size * len(own))

    def _assemble(self, own: bytes, offset: int, length: int) -> bytes:
        return self.combine(int.from_bytes(own, "little") << 8 * offset, 8 * length).to_bytes(length, "little")

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, through JSON. Equal values travel once, so big ones are cheap to compare."""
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

    def announce(self, value: Any, source: int) -> Any:
        """The source rank's value, through JSON."""
        return self.gather(value if self.rank == source else None)[source]


class Alone(Transport):
    """One rank, so that a script under plain `python` takes the same path as on many."""

    def __init__(self, name: int = 0) -> None:
        super().__init__(0, [name])

    def _combine(self, bits: int, size: int, meanwhile: Callable[[], None] | None) -> int:
        return bits

    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        return lambda tensors: None

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        pass

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor[None]

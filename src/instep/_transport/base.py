"""What the engine needs from a way of moving tensors between ranks."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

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

    def combine(self, bits: int, width: int) -> int:
        """The bitwise OR of all ranks' numbers, which are `width` bits wide."""
        size = max(1, -(-width // 64)) * 8
        self.exchanges += 1
        self.exchanged_bytes += size
        return self._combine(bits, size)

    @abstractmethod
    def _combine(self, bits: int, size: int) -> int: ...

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

    def wait_for(self, future: torch.futures.Future[Any]) -> Any:
        """The value of a future that depends on other ranks."""
        return future.wait()

    def set_timeout(self, seconds: float) -> None:  # noqa: B027
        """Bound each later wait."""

    def abandon(self, cause: BaseException) -> None:  # noqa: B027
        """Tell the other ranks that this one will not finish what it has begun."""

    def close(self) -> None:  # noqa: B027
        """Free threads, sockets and memory. This does not wait for other ranks."""

    def disown(self) -> None:  # noqa: B027
        """In a forked child: let go, and leave everything working for the parent."""

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, through JSON. Equal values travel once, so big ones are cheap to compare."""
        text = json.dumps(value).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)
        self.exchanges += 1
        card = torch.tensor([digest, len(text)], device="cpu")
        cards = [tuple(row) for row in self.all_gather(card).tolist()]
        sources = {card: rank for rank, card in reversed(list(enumerate(cards)))}
        if len(sources) == 1:
            return [json.loads(text)] * self.size
        if max(length for _, length in sources) * self.size <= 1 << 20:
            padded = _as_tensor(text.ljust(max(length for _, length in sources)))
            return [json.loads(row.numpy().tobytes()) for row in self.all_gather(padded)]
        values = {}
        for key, source in sources.items():
            received = _as_tensor(text if source == self.rank else bytes(key[1]))
            self.broadcast([received], source)
            values[key] = json.loads(received.numpy().tobytes())
        return [values[card] for card in cards]

    def announce(self, value: Any, source: int) -> Any:
        """The source rank's value, through JSON."""
        return self.gather(value if self.rank == source else None)[source]


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Alone(Transport):
    """One rank, so that a script under plain `python` takes the same path as on many."""

    def __init__(self, name: int = 0) -> None:
        super().__init__(0, [name])

    def _combine(self, bits: int, size: int) -> int:
        return bits

    def averager(self, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Averager:
        return lambda tensors: None

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        pass

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor[None]

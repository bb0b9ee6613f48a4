"""Seeds, saves and restores the global RNGs: torch's on the CPU and on the accelerator, NumPy's and Python's.

Their names here are "torch", "numpy", "python" and that of the accelerator's module, such as "torch.cuda".
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import random
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from instep._torch.distributed import accelerator_count

# One RNG's state as bytes and numbers, which can be compared, and whose checksum is the same in every process.
_PlainState = tuple[bytes, tuple[Any, ...]]


def derive_seed(*key: object) -> int:
    """Compute a 63-bit seed from a key of numbers and strings. Every process gets the same seed from the same key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def started_accelerator() -> Any:
    """Return the accelerator's module, such as `torch.cuda`, if it is initialised and has RNGs, or else None.

    A forked worker cannot use the accelerator, and gets None.
    """
    module = _module_with_rngs(torch.accelerator.current_accelerator())
    has_started = module is not None and getattr(module, "is_initialized", bool)()
    return module if has_started and accelerator_count() else None


@functools.cache
def _module_with_rngs(accelerator: torch.device | None) -> Any:
    module = None if accelerator is None else torch.get_device_module(accelerator)
    return module if hasattr(module, "get_rng_state") else None


def seed_all(seed: int) -> None:
    """Give all RNGs this seed, as users do by hand."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def seed_from(*key: object) -> None:
    """Seed all RNGs from a key. Each gets a seed of its own, since three of them are the same algorithm."""
    torch.default_generator.manual_seed(derive_seed("torch", *key))  # `torch.manual_seed` is far slower
    np.random.seed(derive_seed("numpy", *key) % 2**32)
    random.seed(derive_seed("python", *key))
    if accelerator := started_accelerator():
        accelerator.manual_seed_all(derive_seed("accelerator", *key))


class RngSnapshot:
    """The states of all RNGs at one moment. It restores every device's RNG, and compares only the current device's."""

    def __init__(self) -> None:
        self.seed = torch.initial_seed()
        self._accelerator = accelerator = started_accelerator()
        self._of_torch, self._of_python = torch.get_rng_state(), random.getstate()
        self._of_numpy: Any = np.random.get_state()
        devices = range(accelerator.device_count() if accelerator else 0)
        self._of_devices = [accelerator.get_rng_state(index) for index in devices]
        self._current_device = accelerator.current_device() if accelerator else 0

    @functools.cached_property
    def _states(self) -> dict[str, _PlainState]:
        tensors = {"torch": self._of_torch}
        if self._accelerator:
            tensors[self._accelerator.__name__] = self._of_devices[self._current_device]
        return _plain_states(tensors, self._of_numpy, self._of_python)

    @property
    def names(self) -> Collection[str]:
        return self._states.keys()

    def restore(self) -> None:
        torch.set_rng_state(self._of_torch)
        algorithm, key, *rest = self._of_numpy
        np.random.set_state((algorithm, key.tolist(), *rest))  # NumPy reads a list 20 times as fast as an array
        random.setstate(self._of_python)
        for index, of_device in enumerate(self._of_devices):
            self._accelerator.set_rng_state(of_device, index)

    def changed_since(self, earlier: RngSnapshot) -> list[str]:
        """Name the RNGs that are in both snapshots, and whose states differ."""
        return [name for name, now in self._states.items() if now != earlier._states.get(name, now)]

    def checksum(self, name: str) -> int:
        return _checksum(self._states[name])


def fingerprint() -> int:
    """Return a checksum of all RNGs, which any draw changes. This is quicker than taking a snapshot."""
    states = _plain_states(_torch_states(), np.random.get_state(), random.getstate())
    return hash(tuple(map(_checksum, states.values()))) % 2**32


def _torch_states() -> dict[str, torch.Tensor]:
    """Read torch's RNGs on the CPU and on the current device."""
    tensors = {"torch": torch.get_rng_state()}
    if accelerator := started_accelerator():
        tensors[accelerator.__name__] = accelerator.get_rng_state(accelerator.current_device())
    return tensors


def _plain_states(of_torch: dict[str, torch.Tensor], of_numpy: Any, of_python: Any) -> dict[str, _PlainState]:
    states: dict[str, _PlainState] = {name: (tensor.numpy().tobytes(), ()) for name, tensor in of_torch.items()}
    states["numpy"] = of_numpy[1].tobytes(), of_numpy[2:]
    _, words, next_gauss = of_python
    # The last word is the position. Seeding and refilling change all the others, so a sample of them is enough.
    sample = (*words[::16], words[-1])
    states["python"] = b"", sample if next_gauss is None else (*sample, next_gauss)  # `hash(None)` varies by process
    return states


def _checksum(plain: _PlainState) -> int:
    data, numbers = plain
    return zlib.crc32(data, hash(numbers) % 2**32)


def make_restorer() -> Callable[[], None]:
    """Return a function that restores the RNGs to their present states."""
    return RngSnapshot().restore


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Undo all draws and seeding in this block, like `torch.random.fork_rng` for all RNGs."""
    snapshot = RngSnapshot()
    try:
        yield
    finally:
        snapshot.restore()


def get_state() -> dict[str, Any]:
    """Return the RNGs' states by name, as hexadecimal text and numbers, which fit in JSON and in any checkpoint."""
    _, key, *numpy_rest = np.random.get_state()
    version, words, next_gauss = random.getstate()
    of_torch = {name: tensor.numpy().tobytes().hex() for name, tensor in _torch_states().items()}
    return {
        "torch": of_torch.pop("torch"),
        "numpy": [np.asarray(key, "<u4").tobytes().hex(), *numpy_rest],
        "python": [version, np.asarray(words, "<u4").tobytes().hex(), next_gauss],
        **of_torch,
    }


def set_state(saved: dict[str, Any]) -> None:
    """Load what `get_state` has returned. A state from another kind of accelerator is ignored."""
    (key, position, has_gauss, gauss), (version, words, next_gauss) = saved["numpy"], saved["python"]
    torch.set_rng_state(_tensor_from_hex(saved["torch"]))
    np.random.set_state(("MT19937", np.frombuffer(bytes.fromhex(key), "<u4"), position, has_gauss, gauss))
    random.setstate((version, tuple(np.frombuffer(bytes.fromhex(words), "<u4").tolist()), next_gauss))
    if (accelerator := started_accelerator()) and accelerator.__name__ in saved:
        accelerator.set_rng_state(_tensor_from_hex(saved[accelerator.__name__]), accelerator.current_device())


def _tensor_from_hex(text: str) -> torch.Tensor:
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu")

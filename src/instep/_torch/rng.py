"""The global random generators: torch's on the CPU and the accelerator, numpy's and Python's."""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from instep._torch.distributed import accelerator_count


def derive(*key: object) -> int:
    """Compute a seed of 63 bits, which depends on numbers and strings alone, and never on the process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def started_accelerator() -> Any:
    """Its module, once it is in use. A forked worker cannot use it, and not every backend has generators."""
    device = torch.accelerator.current_accelerator()
    module = None if device is None else torch.get_device_module(device)
    has_started = hasattr(module, "get_rng_state") and getattr(module, "is_initialized", bool)()
    return module if has_started and accelerator_count() else None


def start(seed: int) -> None:
    """Seed all generators, as users do by hand."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def seed_from(*key: object) -> None:
    """Each gets a seed of its own, since three of them are the same algorithm. `torch.manual_seed` is far slower."""
    torch.default_generator.manual_seed(derive("torch", *key))
    np.random.seed(derive("numpy", *key) % 2**32)
    random.seed(derive("python", *key))
    if accelerator := started_accelerator():
        accelerator.manual_seed_all(derive("accelerator", *key))


class RngSnapshot:
    """The generators' states at one moment. Each generator has the name that it has in `state`."""

    def __init__(self) -> None:
        self.seed, self._accelerator = torch.initial_seed(), (accelerator := started_accelerator())
        self._of_torch, self._of_python = torch.get_rng_state(), random.getstate()
        name, key, *rest = np.random.get_state()
        self._of_numpy: Any = (name, np.asarray(key).tolist(), *rest)  # it reads a list 20 times as fast as an array
        devices = range(accelerator.device_count() if accelerator else 0)
        self._of_devices = [accelerator.get_rng_state(index) for index in devices]
        self._states: dict[str, Any] = {
            "torch": self._of_torch.numpy().tobytes(),
            "numpy": self._of_numpy,
            "python": self._of_python,
        }
        if accelerator:
            self._states[accelerator.__name__] = self._of_devices[accelerator.current_device()].numpy().tobytes()
        self.names = self._states.keys()

    def put_back(self) -> None:
        torch.set_rng_state(self._of_torch)
        np.random.set_state(self._of_numpy)
        random.setstate(self._of_python)
        for index, state in enumerate(self._of_devices):
            self._accelerator.set_rng_state(state, index)

    def changed_since(self, earlier: RngSnapshot) -> list[str]:
        return [name for name, state in self._states.items() if state != earlier._states.get(name, state)]

    def checksum(self, name: str) -> int:
        return zlib.crc32(marshal.dumps(self._states[name], 2))  # later versions write equal values in several ways


def keep() -> Callable[[], None]:
    """Give the call that puts them back as they are now."""
    return RngSnapshot().put_back


@contextlib.contextmanager
def kept() -> Iterator[None]:
    put_back = keep()
    try:
        yield
    finally:
        put_back()


def fingerprint() -> int:
    """Give a number that changes with any draw, and is the same wherever the states are."""
    _, key, place, *_ = np.random.get_state()
    tensors = [torch.get_rng_state()]
    if accelerator := started_accelerator():
        tensors.append(accelerator.get_rng_state(accelerator.current_device()))
    words = hash((random.getstate()[1], int(key[0]), place))
    return zlib.crc32(b"".join(each.numpy().tobytes() for each in tensors), words % 2**32)


def state() -> dict[str, Any]:
    """Give the generators' state in hexadecimal, so that it travels as JSON, and opens wherever a checkpoint does."""
    _, key, *numpy_rest = np.random.get_state()
    version, words, next_gauss = random.getstate()
    own = {
        "torch": _hex(torch.get_rng_state()),
        "numpy": [np.asarray(key, "<u4").tobytes().hex(), *numpy_rest],
        "python": [version, np.asarray(words, "<u4").tobytes().hex(), next_gauss],
    }
    if accelerator := started_accelerator():
        own[accelerator.__name__] = _hex(accelerator.get_rng_state(accelerator.current_device()))
    return own


def set_state(saved: dict[str, Any]) -> None:
    """The generator of another kind of accelerator is left out."""
    (key, place, has_gauss, gauss), (version, words, next_gauss) = saved["numpy"], saved["python"]
    torch.set_rng_state(_bytes(saved["torch"]))
    np.random.set_state(("MT19937", np.frombuffer(bytes.fromhex(key), "<u4"), place, has_gauss, gauss))
    random.setstate((version, tuple(np.frombuffer(bytes.fromhex(words), "<u4").tolist()), next_gauss))
    if (accelerator := started_accelerator()) and accelerator.__name__ in saved:
        accelerator.set_rng_state(_bytes(saved[accelerator.__name__]), accelerator.current_device())


def _hex(state: torch.Tensor) -> str:
    return state.numpy().tobytes().hex()


def _bytes(text: str) -> torch.Tensor:
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu")

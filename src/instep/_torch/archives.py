"""The private API that loading a checkpoint needs, mostly to read the zip file of `torch.save` as `torch.load` does."""

from __future__ import annotations

import mmap
from typing import Any, BinaryIO

import torch
from torch.utils.serialization import config


class ArchiveReader:
    """Torch's own reader. It knows an entry by its name within the archive's one folder."""

    def __init__(self, file: BinaryIO) -> None:
        file.seek(0)
        self._reader: Any = torch._C.PyTorchFileReader(file)

    def has(self, name: str) -> bool:
        return bool(self._reader.has_record(name))

    def read(self, name: str) -> bytes:
        return self._reader.get_record(name)  # type: ignore[no-any-return]

    def offset(self, name: str) -> int:
        """Return the position in the file at which the entry's data begins."""
        return int(self._reader.get_record_offset(name))

    def load(self, mapping: mmap.mmap) -> Any:
        """Like `torch.load(weights_only=True, mmap=True)`, but the tensors are views of the caller's mapping.

        The public call opens the path again, which may be another file by now, and has no way to release mapped pages.
        """
        private: Any = torch.serialization
        storage = torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
        with config.patch({"load.calculate_storage_offsets": False}):  # type: ignore[attr-defined]  # so `offset` holds
            return private._load(self._reader, "cpu", private._weights_only_unpickler, overall_storage=storage)

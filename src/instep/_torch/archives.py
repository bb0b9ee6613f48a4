"""Reads a file of `torch.save` as `torch.load` does. No public call gives the bytes of one entry."""

from __future__ import annotations

from collections.abc import Callable
from typing import BinaryIO

import torch


def entry_reader(file: BinaryIO) -> Callable[[str], bytes]:
    """Give the call that reads an entry, by its name within the archive's one folder."""
    return torch._C.PyTorchFileReader(file).get_record

"""Reads single entries of the zip file that `torch.save` writes, as `torch.load` does. No public call does that."""

from __future__ import annotations

from collections.abc import Callable
from typing import BinaryIO

import torch


def entry_reader(file: BinaryIO) -> Callable[[str], bytes]:
    """Return a function that reads an entry's bytes, given its name within the archive's one folder."""
    return torch._C.PyTorchFileReader(file).get_record

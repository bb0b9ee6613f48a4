"""Cuts a tensor's values into blocks of one size, to find those that are not zero and to copy just them.

Zero means that no bit is set. So NaN, infinity and even -0.0 are not zero, in any dtype. What is left over after the
last whole block is the *tail*, which is always copied.
"""

from __future__ import annotations

import torch
from torch import Tensor

from instep._tensors import packing

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CPU_CHUNK_BYTES = 4 << 20  # so that the flags in between stay in cache


def as_blocks(tensor: Tensor, block_bytes: int) -> Tensor:
    """Return the bytes of the whole blocks, with a row for each. `block_bytes` is a power of two, and 8 or more."""
    data = packing.as_bytes(tensor)
    data = data.clone() if data.storage_offset() % 8 else data  # which could not be read as 64-bit words
    return data[: len(data) - len(data) % block_bytes].view(-1, block_bytes)


def nonzero_flags(blocks: Tensor) -> Tensor:
    """Say, for each row of the result of `as_blocks`, whether any bit is set."""
    chunks = blocks.split(_CPU_CHUNK_BYTES // blocks.size(1)) if blocks.is_cpu else (blocks,)
    return torch.cat([_any_in_rows(chunk) for chunk in chunks])


def _any_in_rows(data: Tensor) -> Tensor:
    # Each round turns up to 8 bytes into one. On short rows, that is ten times as fast as `any(dim=1)`.
    while data.size(1) > 1:
        data = data.view(_INTEGERS[min(8, data.size(1))]).bool()
    return data.view(-1)


def _split(contiguous: Tensor, block_bytes: int) -> tuple[Tensor, Tensor]:
    flat, width = contiguous.view(-1), block_bytes // contiguous.itemsize
    end = len(flat) - len(flat) % width
    return flat[:end].view(-1, width), flat[end:]


def gather(tensor: Tensor, block_bytes: int, indices: Tensor) -> Tensor:
    """Copy the blocks with these indices, and then the tail, into a new flat tensor."""
    blocks, tail = _split(packing.materialised(tensor), block_bytes)
    gathered = tensor.new_empty(len(indices) * blocks.size(1) + len(tail))
    new_blocks, new_tail = _split(gathered, block_bytes)
    torch.index_select(blocks, 0, indices, out=new_blocks)
    if len(tail):
        new_tail.copy_(tail)
    return gathered


def scatter(tensor: Tensor, block_bytes: int, indices: Tensor, gathered: Tensor) -> None:
    """Write a flat tensor like that from `gather` back to its places."""
    contiguous = packing.materialised(tensor)
    (blocks, tail), (new_blocks, new_tail) = _split(contiguous, block_bytes), _split(gathered, block_bytes)
    blocks.index_copy_(0, indices, new_blocks)
    if len(tail):
        tail.copy_(new_tail)
    if contiguous is not tensor:
        tensor.copy_(contiguous)

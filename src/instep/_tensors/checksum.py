"""Computes checksums of tensors' bits, on the device that the tensors are on."""

from __future__ import annotations

import ctypes
import functools
import io
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from instep._tensors import packing
from instep._tensors.kinds import is_lazy
from instep._tensors.upload import upload
from instep._torch.tensors import dense_components

_ROW_WORDS = 1024
_ROW_BYTES = 4 * _ROW_WORDS
_SUMMED_BYTES = 511 * 8  # an odd count of words, so that flipping the sign of each does not cancel out in their sum
_BLOCK_BYTES = 32 << 20
_MULTIPLIER = 0x5851F42D4C957F2D  # odd, so that multiplying by it modulo 2**64 loses nothing
# Makes a memoryview of raw memory. After `Tensor.numpy()`, the user's tensor could no longer be resized.
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100


@functools.cache
def _constants(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the odd weights of the columns and of the rows, and one row of zero bytes for padding."""
    count = _ROW_WORDS + _BLOCK_BYTES // _ROW_BYTES
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(1 << 62, (count,), generator=generator, device="cpu") * 4 + 1
    weights = upload(weights, device)
    return weights[:_ROW_WORDS], weights[_ROW_WORDS:], torch.zeros(_ROW_BYTES, dtype=torch.uint8, device=device)


def _blocks(pieces: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Split and regroup tensors of bytes into blocks of at most `limit` bytes."""
    cut = [chunk for piece in pieces for chunk in (piece.split(limit) if piece.numel() > limit else (piece,))]
    for indices in packing.chunk_by_size(enumerate(map(Tensor.numel, cut)), limit):
        yield [cut[index] for index in indices]


def of_tensor(tensor: Tensor) -> int:
    """Compute a checksum of any one tensor, several times as fast as copying it. This waits for the device."""
    if tensor.is_meta or is_lazy(tensor):
        return 0
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        torch.save(tensor.detach().cpu() if tensor.is_sparse else tensor, saved := io.BytesIO())
        return zlib.crc32(saved.getvalue())
    data = packing.as_bytes(tensor.detach())
    if data.numel() < 1 << 20 or data.storage_offset() % 8:
        return int(of_bytes([data.cpu()]))
    # A large tensor is first reduced, on its device, to the sums of its rows of 64-bit words.
    length = data.numel() // _SUMMED_BYTES * _SUMMED_BYTES
    sums = data[:length].view(torch.int64).view(-1, _SUMMED_BYTES // 8).sum(1).view(torch.uint8)
    return int(of_bytes([sums.cpu(), data[length:].cpu()]))


def of_bytes(pieces: list[Tensor], block_bytes: int = _BLOCK_BYTES) -> Tensor | int:
    """Compute one checksum of flat tensors of bytes on one device. On an accelerator, the result stays there.

    On the CPU it is a CRC-32, which takes half the time of torch's kernels.
    """
    if not pieces[0].is_cpu:
        return weighted_sum(pieces, min(block_bytes, _BLOCK_BYTES))
    value = 0
    for piece in pieces:
        if address := piece.data_ptr():  # an empty tensor has none
            value = zlib.crc32(_memory_at(address, piece.numel(), _READ_ONLY), value)
    return value


def weighted_sum(pieces: list[Tensor], block_bytes: int = _BLOCK_BYTES) -> Tensor:
    """Sum the 32-bit words of tensors of bytes, each times an odd 64-bit weight for its position.

    One changed word always changes the result. Unlike a plain sum, this also shows swaps and changes that cancel.
    """
    by_column, by_row, padding = _constants(pieces[0].device)
    total = None
    for block in _blocks(pieces, block_bytes):
        size = sum(map(Tensor.numel, block))
        words = torch.cat([*block, padding[: -size % _ROW_BYTES if size else _ROW_BYTES]]).view(torch.int32)
        rows = words.view(-1, _ROW_WORDS).long().mul_(by_column).sum(1)
        of_block = rows.mul_(by_row[: len(rows)]).sum()
        total = of_block if total is None else of_block.add_(total, alpha=_MULTIPLIER)
    assert total is not None
    return total


def of_groups(groups: Iterable[Iterable[Tensor]], same_nans: bool = False) -> list[int]:
    """Compute one checksum for each group of tensors, in few kernels. The host waits once for each device.

    With `same_nans`, all NaNs count as equal.
    """
    sums: list[list[Tensor | int]] = []
    for group in groups:
        pieces: dict[torch.device, list[Tensor]] = {}
        for tensor in group:
            for dense in dense_components(tensor):
                data = packing.as_bytes(_with_canonical_nans(dense) if same_nans else dense)
                pieces.setdefault(dense.device, []).append(data)
        sums.append(list(map(of_bytes, pieces.values())))
    on_devices = [value for own in sums for value in own if isinstance(value, Tensor)]
    read = {
        device: iter(torch.stack([value for value in on_devices if value.device == device]).tolist())
        for device in {value.device for value in on_devices}
    }
    return [combine(next(read[value.device]) if isinstance(value, Tensor) else value for value in own) for own in sums]


def _with_canonical_nans(tensor: Tensor) -> Tensor:
    """Give all NaNs the same bits. Processors disagree on a NaN's sign and payload, which mean nothing."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if tensor.is_floating_point() and tensor.itemsize > 1:
        return tensor.masked_fill(tensor.isnan(), torch.nan)
    return tensor


def combine(sums: Iterable[int]) -> int:
    """Combine checksums into one, which depends on their order."""
    total = 0
    for value in sums:
        total = (total * _MULTIPLIER + value) % (1 << 64)
    return total

"""Decides which gradients are sent without their rows of zeros.

A *table* is a dense gradient that has been seen to be mostly zero, as an embedding's is. It is cut into *blocks*, and
only those travel that are not zero on some rank. The ranks find these anew at every sync, from the values. So taking a
gradient for a table, or failing to, costs time and never correctness.
"""

from __future__ import annotations

from typing import NamedTuple

from instep._protocol.agreed import AgreedModel, ParameterSpec
from instep._protocol.header import ModelHeader
from instep._protocol.masks import NOTHING, ModelMask

SAMPLE_EVERY_SYNCS = 101  # a prime, so that it does not keep falling on the steps that have a penalty
DENSE_SYNCS_TO_DROP = 3  # in a row. A penalty that comes now and then leaves a table a table
_MAX_BLOCK_BYTES = 256
_INDEXING_BYTES = 24  # to find a block and put it back takes as long as to send so many bytes


class Limits(NamedTuple):
    """When it pays to leave out zeros, on one kind of connection."""

    min_bytes: int  # of the gradient
    min_block_bytes: int  # a power of two. Each block needs a flag and an index
    max_fraction: float  # of the gradient that is not zero


# At these limits, leaving out the zeros takes about as long as sending them.
SHARED_MEMORY = Limits(8 << 20, 256, 1 / 16)
# These are meant for a network. Over loopback, a gradient near them is sent faster whole.
GLOO = Limits(1 << 20, 8, 1 / 2)
# On an accelerator, the host must wait to learn how many blocks travel, and so loses its lead on the device. We allow
# 5 ms for that. In this time 400 Gbit/s of InfiniBand carry 250 MB, and NVLink's 900 GB/s carry 4.5 GB.
ACCELERATOR_BETWEEN_HOSTS = Limits(256 << 20, 128, 1 / 2)
ACCELERATOR_ON_ONE_HOST = Limits(4 << 30, 128, 1 / 2)


def limits_for(transport_name: str, spans_hosts: bool) -> Limits:
    """Return the limits for a transport such as "nccl". Under Gloo the host waits anyway, on whichever device."""
    if transport_name == "shared memory":
        return SHARED_MEMORY
    if transport_name == "gloo":
        return GLOO
    return ACCELERATOR_BETWEEN_HOSTS if spans_hosts else ACCELERATOR_ON_ONE_HOST


def block_bytes(spec: ParameterSpec, limits: Limits) -> int:
    """Return the size of a gradient's blocks: the largest power of two that fits a row, within bounds."""
    columns = spec.shape[spec.order[-1] if spec.order else -1] if spec.shape and spec.shape[1:] else 1
    fits_a_row = 1 << (columns * spec.itemsize).bit_length() - 1
    return max(limits.min_block_bytes, min(fits_a_row, _MAX_BLOCK_BYTES))


def skips_zeros(nonzero: int, blocks: int, bytes_each: int, limits: Limits) -> bool:
    """Say whether a table with so many blocks that are not zero is sent without the others, or whole."""
    return nonzero * (bytes_each + _INDEXING_BYTES) <= limits.max_fraction * blocks * bytes_each


def looks_like_a_table(nonzero: int, sampled: int, bytes_each: int, limits: Limits) -> bool:
    """Judge a sample of a reduced gradient's blocks. The margin keeps a gradient from changing back and forth."""
    return skips_zeros(2 * nonzero, sampled, bytes_each, limits)


def of_model(model: AgreedModel, reduced: ModelHeader) -> ModelMask:
    """Return a model's tables: those that any rank has named. A communication hook must see whole buckets."""
    return NOTHING if model.options.comm_hook_name else reduced.tables

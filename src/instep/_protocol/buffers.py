"""The header fields for a model's buffers, and when the buffers are synced."""

from __future__ import annotations

from typing import NamedTuple


class BufferFields(NamedTuple):
    changed: bool = False  # in a way that the ranks must compare before they sync: a new buffer, shape or write
    busy: bool = False  # a graph that waits for its backward pass may still read one
    uses_wrapper: bool = False  # the drop-in's forward pass has run
    used_in_parts: bool = False  # this rank's parts of a batch have trained the model, or written its buffers
    norms_ran: bool = False  # in those parts
    has_part_updates: bool = False  # those parts have set aside changes to other buffers

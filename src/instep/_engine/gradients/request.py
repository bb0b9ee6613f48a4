"""What a rank brings to a gradient sync."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from instep._engine.managed_model import ManagedModel
from instep._engine.model.gradient_state import GradientSnapshot
from instep._engine.model.replica import Replica
from instep._protocol.buffers import BufferFields
from instep._protocol.header import Header
from instep._protocol.masks import ModelMask
from instep._transport.connect import Transport


class SyncRequest(NamedTuple):
    doing: str  # in words, for error messages
    header: Header  # all but its `models`, which are read from the replicas
    failure: str = ""  # this rank's error, which all ranks then raise

    # After a backward pass.
    produced: Mapping[Replica, ModelMask] = MappingProxyType({})  # the gradients that it has written
    snapshots: Mapping[Replica, GradientSnapshot] = MappingProxyType({})  # if it has just taken them
    cleared_gradients: bool = False  # it began from gradients that were cleared or edited
    retains_graph: bool = False

    # Before an optimizer step, or clipping.
    ids: frozenset[int] = frozenset()  # of its parameters
    measured_ids: frozenset[int] = frozenset()  # of those whose norm is being taken
    needs_fresh: bool = False  # a gradient that has been stepped on before counts as unsynced
    before_commit: Callable[[Header, Transport], None] | None = None  # while the header still lines up with the models

    # After a batch's parts.
    batch: str = ""
    payload: bytes = b""
    buffer_fields: Callable[[ManagedModel], BufferFields] | None = None
    reduce: Callable[[Transport, ManagedModel, GradientSnapshot, ModelMask], None] | None = None  # for the all-reduce

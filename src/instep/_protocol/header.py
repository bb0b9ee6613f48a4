"""The header: the one small message that each rank sends before any collective.

The ranks' headers are combined with a bitwise OR, so their size does not depend on the number of ranks. The result is
the *reduced* header. It has the same type: a flag is set if any rank has set it, and a mask is the union of all ranks'.

A feature's fields are defined in that feature's module, and come last here.
"""

from __future__ import annotations

from typing import NamedTuple

from instep._protocol.buffers import BufferFields
from instep._protocol.clipping import ClippingFields, ModelClippingFields
from instep._protocol.drift import DriftFields
from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.must_match import MustMatch, MustMatchDigest
from instep._protocol.parts import PartsFields
from instep._protocol.sharding import ShardingFields
from instep._protocol.sync_points import SyncReason, reason_of


class ModelHeader(NamedTuple):
    """What a rank says about one model. The masks of a model that has `changed` would not fit, and stay empty."""

    reached: bool = False  # this rank has gradients to average
    changed: bool = False  # its parameters or options, since the ranks last agreed on them
    needed: bool = False  # this rank still trains it
    absent: ModelMask = NOTHING  # parameters that were garbage-collected or released
    present: ModelMask = NOTHING  # those that have a gradient
    irregular: ModelMask = NOTHING  # gradients that are sparse, or of an unexpected dtype
    produced: ModelMask = NOTHING  # written by this backward pass
    rewritten: ModelMask = NOTHING  # written again after their bucket was launched
    pending: ModelMask = NOTHING  # written by any backward pass, and not averaged since
    unsynced: ModelMask = NOTHING  # not known to be equal on all ranks
    stepping: ModelMask = NOTHING  # held by the optimizer that is about to step
    not_stepping: ModelMask = NOTHING  # after the OR, a parameter in both masks is stepped by only some ranks
    tables: ModelMask = NOTHING  # whose gradients have lately been mostly zero

    clipping: ModelClippingFields = ModelClippingFields()
    buffers: BufferFields = BufferFields()
    drift: DriftFields = DriftFields()


class Header(NamedTuple):
    sync_point: MustMatch = MustMatch()
    optional_point: MustMatch = MustMatch()  # a call that takes place only if all ranks have come to it
    batch: MustMatch = MustMatchDigest()  # the one that this backward pass or loop over parts belongs to
    payload_bytes: MustMatch = MustMatch()  # of a small value, such as a loss, that travels behind the header
    flag: bool = False  # the caller's own
    failed: bool = False
    idle: bool = False  # this rank has run out of inputs under `Join`
    unscanned: bool = False  # nothing seemed amiss, so this rank has not scanned its models for changes
    has_diagnostics: bool = False  # to compare, in an exchange of their own
    has_unreplicated: bool = False  # new checksums of trained parameters that are in no replicated model
    buckets_launched: int = 0  # in a reduced header, the most of any rank

    clipping: ClippingFields = ClippingFields()
    parts: PartsFields = PartsFields()
    sharding: ShardingFields = ShardingFields()
    models: tuple[ModelHeader, ...] = ()

    @property
    def reason(self) -> SyncReason:
        return reason_of(self.sync_point)

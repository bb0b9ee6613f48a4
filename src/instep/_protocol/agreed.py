"""Everything that must be equal on all ranks of a group, as one immutable value of numbers, strings and tuples."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from instep._protocol.drift import DriftSchedule
from instep._protocol.masks import NOTHING, GroupMask, ModelMask

OnDrift = Literal["raise", "warn", "heal", "ignore"]
BufferRule = Literal["sum", "mean", "min", "max", "rank0"]


class ParameterSpec(NamedTuple):
    """What all ranks know about one parameter."""

    name: str
    shape: tuple[int, ...] | None  # None until a lazy module has run
    dtype: str  # of the gradient
    itemsize: int
    form: str  # everything else that must match, in words: the weights' dtype, layout, ties
    place: str  # the type of its device, with " #2" for the second of that type that the model uses
    order: tuple[int, ...] | None  # the dims as memory holds them, if unusual. All ranks go by rank 0's

    @property
    def nbytes(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape) * self.itemsize


class ReplicaOptions(NamedTuple):
    """The arguments of `replicate`, or of the drop-in."""

    on_drift: OnDrift = "raise"
    bucket_cap_mb: float | None = None
    syncs_buffers: bool = True
    is_drop_in: bool = False  # whose buffers are copied as stock DDP copies them, with no rules
    comm_hook_name: str = ""
    comm_hook_caps: tuple[int, ...] = ()  # the bytes of its first buckets; the last serves all further ones
    replicas_may_differ: bool = False
    overlap: bool = True
    buffers: tuple[tuple[str, BufferRule], ...] = ()  # patterns of those that are combined, and not copied
    reduce_dtype: str = ""  # in which wider gradients travel


class AgreedModel(NamedTuple):
    """What all ranks know about one model."""

    number: int  # counts the calls of `replicate` on this process group
    specs: tuple[ParameterSpec, ...]
    options: ReplicaOptions
    owned: ModelMask  # all but the parameters that an earlier model holds too
    plannable: ModelMask  # those whose gradients may be sent during backward
    comm_hook_buckets: tuple[tuple[int, ...], ...] = ()  # fixed, since a communication hook keeps state for each
    still_local: ModelMask = NOTHING  # gradients that some rank held unaveraged at the last sync
    owes_buffers: bool = False  # their sync was put off until the optimizer step
    written: ModelMask = NOTHING  # weights that changed outside a step of all ranks, and have not been checked since
    state_owners: tuple[int | None, ...] = ()  # for each parameter, the rank that steps it if its optimizer is sharded


class Bucket(NamedTuple):
    """Gradients that are all-reduced together."""

    model: int  # its index
    mask: ModelMask
    nbytes: int
    last: int  # the position of the gradient that is ready last
    early: bool  # whether it is launched during the backward pass, or at its end
    on_cpu: bool
    comm_hook_index: int | None = None  # among the model's `comm_hook_buckets`


class BucketPlan(NamedTuple):
    """The buckets of the next backward pass, and the history that predicts them."""

    buckets: tuple[Bucket, ...] = ()
    records_order: bool = False  # the next backward pass records the order in which gradients become ready
    order: tuple[int, ...] = ()
    ordered: GroupMask = GroupMask()
    unsteady: GroupMask = GroupMask()  # gradients that came twice or were not dense, and stay out for a while
    unsteady_passes: int = 0  # since they were last tried
    recent: tuple[GroupMask, ...] = ()  # what the last backward passes reached
    successors: tuple[tuple[GroupMask, tuple[GroupMask, ...]], ...] = ()  # what a pass reached, and the passes after it
    cuts: tuple[tuple[GroupMask, tuple[Bucket, ...]], ...] = ()  # the buckets of recent predictions


class AgreedState(NamedTuple):
    models: tuple[AgreedModel, ...] = ()
    plan: BucketPlan = BucketPlan()
    drift: DriftSchedule = DriftSchedule()
    models_ever: int = 0
    steps: int = 0
    some_idle: bool = False  # at the last header exchange
    payload_sizes: tuple[int, ...] = (0,)  # that recent headers were offered. The next has room for the largest

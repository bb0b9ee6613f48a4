"""Everything that must be equal on all ranks of a group, as one immutable value of numbers, strings and tuples."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from instep._protocol.masks import NOTHING, GroupMask, ModelMask

OnDrift = Literal["raise", "warn", "heal", "ignore"]
Rule = Literal["sum", "mean", "min", "max", "rank0"]


class Spec(NamedTuple):
    """One parameter."""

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


class Options(NamedTuple):
    on_drift: OnDrift = "raise"
    bucket_cap_mb: float | None = None
    syncs_buffers: bool = True
    is_drop_in: bool = False  # whose buffers are copied as stock DDP copies them, with no rules
    reducer_name: str = ""
    reducer_caps: tuple[int, ...] = ()  # the bytes of its first buckets; the last serves all further ones
    replicas_may_differ: bool = False
    overlap: bool = True
    buffers: tuple[tuple[str, Rule], ...] = ()  # patterns of those that are combined, and not copied
    reduce_dtype: str = ""  # in which wider gradients travel


class Model(NamedTuple):
    number: int
    specs: tuple[Spec, ...]
    options: Options
    owned: ModelMask  # all but the parameters that an earlier model holds too
    plannable: ModelMask  # those whose gradients may leave during backward
    reducer_buckets: tuple[tuple[int, ...], ...] = ()  # fixed, since a communication hook keeps state for each
    still_local: ModelMask = NOTHING  # gradients that some rank was known to hold unaveraged at the last meeting
    owes_buffers: bool = False  # their copy was put off until the step
    written: ModelMask = NOTHING  # weights that something but a step of all ranks has written, and no check has had
    state_owners: tuple[int | None, ...] = ()  # for each parameter, the rank that steps it if its optimizer is sharded


class Bucket(NamedTuple):
    model: int  # its index
    mask: ModelMask
    nbytes: int
    last: int  # the position of the gradient that comes last
    early: bool  # whether a hook launches it, or the close
    on_cpu: bool
    for_reducer: int | None = None  # its index among the model's `reducer_buckets`


class Plan(NamedTuple):
    """The buckets of the next backward, and the history that predicts them."""

    buckets: tuple[Bucket, ...] = ()
    surveying: bool = False  # the next backward records the order in which gradients come
    order: tuple[int, ...] = ()
    ordered: GroupMask = GroupMask()
    unsteady: GroupMask = GroupMask()  # came twice or were not dense, and stay out for a while
    unsteady_rounds: int = 0  # since they were last tried
    recent: tuple[GroupMask, ...] = ()  # what the last rounds reached
    sequels: tuple[tuple[GroupMask, tuple[GroupMask, ...]], ...] = ()  # a round's reach, and what has followed it
    cuts: tuple[tuple[GroupMask, tuple[Bucket, ...]], ...] = ()  # the buckets of recent predictions


class Agreed(NamedTuple):
    models: tuple[Model, ...] = ()
    plan: Plan = Plan()
    models_ever: int = 0
    steps: int = 0
    just_stepped: bool = False  # no gradient has been averaged since
    restarts: int = 0  # backward passes since the last step that began from cleared or edited gradients
    passes: int = 0  # all backward passes since the last step
    drift_turn: int = 0
    some_idle: bool = False  # at the last exchange
    rides: tuple[int, ...] = (0,)  # the bytes of the row that each recent header was offered

"""The end of a loop over a batch's parts: one header exchange, the sum of the gradients, and the buffers' updates.

A rank that has no part waits here, and takes part in any collective that the other ranks' parts call.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch

from instep._engine.collectives import checked
from instep._engine.gradients.request import SyncRequest
from instep._engine.gradients.sync import GradientSync
from instep._engine.group import Exchange, ReplicaGroup
from instep._engine.hooks.backward import AFTER_BACKWARD, sync_groups
from instep._engine.model.replica import Replica
from instep._engine.runtime import runtime
from instep._parts.buffers.recomputed import RecomputedNorms
from instep._parts.context import LoopContext
from instep._parts.summation import Summation
from instep._protocol import decide
from instep._protocol.header import Header, ModelHeader
from instep._protocol.masks import ModelMask
from instep._protocol.must_match import MustMatch
from instep._protocol.parts import AFTER_PARTS, COLLECTIVE_IN_A_PART, PartsFields
from instep._protocol.sync_points import SyncReason

_DOING = "the end of a batch's parts"
_LOSS = struct.Struct("<d")


class LoopReport(NamedTuple):
    """What a rank says about its parts' results. It travels with the header, and so takes no exchange of its own."""

    cpu_loss: float = 0.0  # its parts' weighted losses, if they are on the CPU
    loss_type: int = 0  # on which the ranks that have a loss must agree
    outputs: int = 0  # a digest of their structure and shapes, or 0 if there are none
    has_denominators: bool = False


class LoopEnd(NamedTuple):
    """What all ranks know when the loop has ended."""

    group: ReplicaGroup
    exchange: Exchange
    fields: PartsFields  # of the reduced header
    cpu_loss: float  # of the whole batch
    summation: Summation
    recomputed_norms: RecomputedNorms


def end_loop(loop: LoopContext, report: LoopReport) -> LoopEnd:
    group, summation, payload = loop.group, loop.settings.summation, _LOSS.pack(report.cpu_loss)
    models = group.models  # the sync may yet drop one that no rank needs
    summation.end_parts()
    exchange_once = _exchange_and_sum if loop.settings.trains else _exchange
    exchange = _wait_for_all_ranks(loop, functools.partial(exchange_once, loop, _header(loop, report), payload))
    reduced = exchange.decision.reduced
    if not (losses := exchange.payloads):
        with group.collective_scope():
            losses = group.control.gather_bytes(payload)
    summation.close(is_done=True)
    loop.close()

    runtime.counters.part_loops += 1
    if reduced.parts.trained:
        _finish_training(loop, reduced.parts)
    recomputed_norms = loop.buffers.apply_updates(group, exchange, dict(zip(models, reduced.models, strict=True)))
    with group.collective_scope():
        runtime.run.shared_rng.reconcile(group.control, loop.rng_before, reduced.parts.rng.differs)
    runtime.state.mapped_batch = loop.settings.batch if torch.is_grad_enabled() and not reduced.parts.trained else ""
    cpu_loss = sum(loss for (loss,) in _LOSS.iter_unpack(losses))
    return LoopEnd(group, exchange, reduced.parts, cpu_loss, summation, recomputed_norms)


def _header(loop: LoopContext, report: LoopReport) -> Header:
    running = loop.running
    in_this_group = running.to_sync.intersection(loop.group.replicas)
    fields = PartsFields(
        ended=True,
        trained=loop.has_trained,
        under_no_sync=running.under_no_sync,
        reached_other_groups=bool(running.to_sync & running.reached - in_this_group),
        has_outputs=bool(report.outputs),
        outputs=MustMatch.of(report.outputs),
        has_denominators=report.has_denominators,
        loss_type=MustMatch.of(report.loss_type) if report.loss_type else MustMatch(),
        rng=runtime.run.shared_rng.digest_of_draws(loop.rng_before),
    )
    return Header(AFTER_PARTS if in_this_group else MustMatch(), payload_bytes=MustMatch.of(_LOSS.size), parts=fields)


def _wait_for_all_ranks(loop: LoopContext, exchange_once: Callable[[], Exchange]) -> Exchange:
    while decide.has_other_sync_point(reduced := (exchange := exchange_once()).decision.reduced):
        if reduced.sync_point == COLLECTIVE_IN_A_PART and not loop.settings.has_own_parts:
            checked.join_announced_collective(loop.group)
        else:
            with loop.group.collective_scope():
                loop.group.barrier(SyncReason.END_OF_PARTS, _DOING)  # the others are elsewhere, so all ranks raise
    return exchange


def _exchange(loop: LoopContext, header: Header, payload: bytes) -> Exchange:
    models = tuple(ModelHeader(buffers=loop.buffers.header_fields((), model)) for model in loop.group.models)
    own = header._replace(models=models)
    with loop.group.collective_scope():
        return loop.group.exchange_headers(lambda: own, _DOING, payload=payload, batch=loop.settings.batch)


def _exchange_and_sum(loop: LoopContext, header: Header, payload: bytes) -> Exchange:
    group, summation = loop.group, loop.settings.summation
    request = SyncRequest(
        _DOING,
        header,
        produced=_produced(loop, group),
        cleared_gradients=loop.running.cleared_gradients,
        batch=loop.settings.batch,
        payload=payload,
        buffer_fields=functools.partial(loop.buffers.header_fields, loop.running.reached),
        reduce=summation.replace_all_reduce if summation.is_exact else None,
    )
    with runtime.lock:
        runtime.refuse_if_made_too_early(group)
        sync = GradientSync(group, request)
        try:
            sync.run()
        finally:
            loop.gradients.summed = sync.averaged
    return sync.exchange


def _produced(loop: LoopContext, group: ReplicaGroup) -> dict[Replica, ModelMask]:
    trained = loop.running.to_sync & loop.running.reached
    return {replica: replica.gradient_state.pending for replica in trained if replica in group.replicas}


def _finish_training(loop: LoopContext, fields: PartsFields) -> None:
    runtime.counters.training += 1
    runtime.counters.skipped_backwards += not loop.running.reached
    if fields.reached_other_groups:
        others = (group for group in runtime.groups if group is not loop.group and group.models)
        with runtime.lock:
            sync_groups(
                {each: SyncRequest("backward", AFTER_BACKWARD, produced=_produced(loop, each)) for each in others}
            )
    if fields.under_no_sync:
        for replica in loop.group.replicas:
            replica.gradient_state.had_no_sync = True

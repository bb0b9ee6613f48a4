"""A round: one exchange of headers, then the mean of whatever gradients any rank brought."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from instep._engine import agreement, checksum, drift, gradients, header, irregular, masks, replicas
from instep._engine.coordinator import Coordinator
from instep._engine.header import Header, Kind, Point, Vote
from instep._engine.model import Model
from instep._errors import DriftError


@dataclass
class _Reading:
    """A model's tensors. Holding them also keeps the collector from taking any during the round."""

    parameters: list[Tensor | None]
    gradients: list[Tensor | None]
    buffer_owners: list[nn.Module | None]


class Round:
    """Before `run`, the caller sets each model's `fired` to the gradients that this rank brings."""

    def __init__(self, coordinator: Coordinator, kind: Kind | None, doing: str, retains_graph: bool = False) -> None:
        """A rank with no `kind` is idle: it goes along with the others, and brings nothing."""
        self._coordinator = coordinator
        self._transport = coordinator.transport
        self._kind = kind
        self._idle = kind is None
        self._doing = doing
        self._retains_graph = retains_graph
        self._readings: dict[Model, _Reading] = {}
        self._source = 0
        self._scale = 1.0

    def run(self, failure: str = "") -> None:
        coordinator = self._coordinator
        try:
            with coordinator.operation():
                self._run(failure)
        except BaseException:
            for model in coordinator.models:
                model.pending |= model.fired
            raise
        finally:
            for model in coordinator.models:
                model.fired = 0

    def _run(self, failure: str) -> None:
        coordinator, overlap = self._coordinator, self._coordinator.overlap
        tally = self._vote(failure)
        if tally.point is None or tally.point.kind == Kind.PASS:
            return
        self._kind = Kind(tally.point.kind)
        overlap.catch_up(tally.launched)
        if tally.idle:
            active = [rank for rank, idle in enumerate(self._transport.gather(self._idle)) if not idle]
            self._source = active[0]
            self._scale = 1.0 if coordinator.idle_ranks_count else self._transport.size / len(active)
        votes = dict(zip(coordinator.models, tally.votes, strict=True))
        if changed := [model for model, vote in votes.items() if vote.reached and vote.changed]:
            overlap.discard()
            coordinator.refresh(thoroughly=True)
            for model in changed:
                agreed = coordinator.agree(model, self._source)
                if warning := agreement.adopt_new(self._transport, model, agreed, self._source):
                    coordinator.warnings.append(warning)
            tally = self._vote("")
            votes = dict(zip(coordinator.models, tally.votes, strict=True))
        reached = {model: vote for model, vote in votes.items() if vote.reached}
        for model, vote in reached.items():
            if lacking := (vote.fired | vote.pending) & vote.absent:
                overlap.discard()
                agreement.refuse_absent(self._transport, model, lacking)
        averaged = {model: self._average(model, vote) for model, vote in reached.items()}
        overlap.discard()
        for model, vote in reached.items():
            self._copy_buffers(model, vote)
        if self._kind == Kind.BACKWARD:
            overlap.learn(averaged, {model: vote.irregular | vote.rewritten for model, vote in reached.items()})
        self._check_drift(tally, votes)
        coordinator.retire_unneeded(tally.votes)

    def _vote(self, failure: str) -> Header:
        coordinator = self._coordinator
        point = None if self._idle or self._kind is None else Point(self._kind, coordinator.steps, 0)
        votes = [self._vote_on(model) for model in coordinator.models]
        own = Header(point, coordinator.drift.due(), idle=self._idle, votes=votes)
        return coordinator.exchange(own, self._doing, failure)[0]

    def _vote_on(self, model: Model) -> Vote:
        parameters = model.tree.parameters()
        now = gradients.read(parameters)
        self._readings[model] = _Reading(parameters, now, model.tree.buffer_owners())
        if model.tree.outdated:  # the collector has run since the last scan
            model.note_absent(parameters)
        buffers_changed, buffers_held = model.buffers.state() if model.options.syncs_buffers else (False, False)
        flags = (
            bool(model.fired) or (self._kind == Kind.STEP and model.buffers.owed),
            model.changed,
            self._coordinator.is_needed(model),
            model.trains_locally,
            buffers_changed,
            buffers_held or self._retains_graph,
        )
        if flags[1]:
            return Vote(*flags)  # its masks would not fit the header
        present = masks.present(now)
        return Vote(
            *flags,
            fired=model.fired & present,
            pending=model.pending & present if self._kind == Kind.BACKWARD else 0,
            absent=model.absent,
            irregular=present and model.reductions.irregular(masks.select_present(now, present), present),
            rewritten=self._coordinator.overlap.rewritten(model, now),
        )

    def _average(self, model: Model, vote: Vote) -> int:
        parameters, now = self._readings[model].parameters, self._readings[model].gradients
        wanted = (vote.fired | vote.pending) & model.owned
        if self._kind == Kind.STEP and wanted and not self._differ(now, wanted):
            gradients.mark_averaged(masks.select_present(now, wanted))
        else:
            regular = wanted & ~vote.irregular
            gradients.make_writable(parameters, now, model.agreed, regular)
            if model.reducer is not None and self._kind == Kind.BACKWARD:
                model.reducer(dict(zip(model.names(regular), masks.select_present(now, regular), strict=True)))
            else:
                # The rest leaves first, so that it travels while the buckets are still on their way.
                launched = self._coordinator.overlap.launched_of(model) & regular & ~vote.rewritten
                model.reductions.average(self._transport, now, regular & ~launched)
                self._coordinator.overlap.collect(model, now, launched)
            if odd := wanted & vote.irregular:
                irregular.average(
                    self._transport, masks.select_present(parameters, odd), masks.select(model.agreed, odd)
                )
                now = gradients.read(parameters)
            means = masks.select_present(now, wanted)
            if self._scale != 1 and model.reducer is None:
                for mean in means:
                    mean.mul_(self._scale)
            gradients.mark_averaged(means)
        model.pending &= ~wanted & model.owned
        model.fresh |= wanted
        return wanted

    def _differ(self, now: list[Tensor | None], mask: int) -> bool:
        """Gradients that were only scaled or clamped are still equal, and need not travel."""
        own = masks.select(now, mask)
        if masks.present(own) != masks.full(len(own)):
            bits = masks.full(128)
        else:
            bits = header.with_complement(checksum.fold(checksum.of_each(masks.select_present(now, mask))), 64)
        return header.disagree(self._transport.combine(bits, 128), 64)

    def _copy_buffers(self, model: Model, vote: Vote) -> None:
        if not model.options.syncs_buffers:
            return
        if vote.buffers_busy and self._kind == Kind.BACKWARD:
            model.buffers.owed = vote.buffers_changed or model.buffers.any_shared
        else:
            model.buffers.copy(self._transport, self._source, vote.buffers_changed)

    def _check_drift(self, tally: Header, votes: dict[Model, Vote]) -> None:
        coordinator = self._coordinator
        if tally.idle or self._transport.size == 1:
            coordinator.drift.clear()  # an idle rank's weights fall behind on purpose
        elif not tally.checksums_differ:
            coordinator.drift.sample(coordinator.models, tally.votes)
        else:
            coordinator.drift.clear()
            for model, vote in votes.items():
                if drift.is_watched(model, vote):
                    self._answer_drift(model, model.names(model.owned & ~vote.absent))

    def _answer_drift(self, model: Model, names: list[str]) -> None:
        coordinator, parameters = self._coordinator, model.named_parameters()
        differing = agreement.compare(self._transport, {name: parameters[name] for name in names})
        if not differing:
            return
        text = drift.explain(self._transport, model, differing, coordinator.steps)
        if model.options.on_drift == "raise":
            raise DriftError(text)
        if model.options.on_drift == "warn":
            model.trains_locally = True  # one warning is enough
            coordinator.warnings.append(f"{text}\nTraining goes on with replicas that differ.")
        else:
            replicas.heal(coordinator, model, list(differing))
            origin = self._transport.names[0]
            coordinator.warnings.append(f"{text}\nAll ranks now have rank {origin}'s weights and optimizer state.")

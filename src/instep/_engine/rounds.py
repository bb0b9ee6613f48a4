"""A round: one exchange of headers, then the mean of whatever gradients any rank brought."""

from __future__ import annotations

from torch import nn

from instep._base.errors import DriftError
from instep._engine import agreement, drift, gradients, header, irregular, masks, replicas
from instep._engine.coordinator import Coordinator
from instep._engine.gradients import Forms, Reading
from instep._engine.header import Header, Kind, Point, Vote
from instep._engine.model import Model
from instep._tensors import checksum
from instep._torch.tensors import untracked


class Round:
    """Before `run`, the caller sets each model's `fired` to the gradients that this rank brings."""

    def __init__(
        self,
        coordinator: Coordinator,
        kind: Kind | None,
        doing: str,
        retains_graph: bool = False,
        readings: dict[Model, Reading] | None = None,
    ) -> None:
        """A rank with no `kind` is idle: it goes along with the others, and brings nothing.

        `readings` are those that the caller has just taken.
        """
        self._coordinator = coordinator
        self._transport = coordinator.transport
        self._kind = kind
        self._idle = kind is None
        self._doing = doing
        self._retains_graph = retains_graph
        self._offered = readings or {}
        self._readings: dict[Model, Reading] = {}
        self._forms: dict[Model, Forms] = {}
        self._buffer_owners: list[nn.Module | None] = []  # held, so that no buffer is collected during the round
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
        own = self._vote()
        if self._kind == Kind.BACKWARD and not failure:
            ready = {model: model.fired & ~forms.irregular for model, forms in self._forms.items()}
            overlap.launch_rest(self._readings, ready)
        if self._kind == Kind.BACKWARD:
            overlap.launch_for_devices()
        tally = coordinator.exchange(own, self._doing, failure)[0]
        if tally.point is None or tally.point.kind == Kind.PASS:
            return
        self._kind = Kind(tally.point.kind)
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
            tally = coordinator.exchange(self._vote(), self._doing)[0]
            votes = dict(zip(coordinator.models, tally.votes, strict=True))
        reached = {model: vote for model, vote in votes.items() if vote.reached}
        for model, vote in reached.items():
            if lacking := (vote.fired | vote.pending) & vote.absent:
                overlap.discard()
                agreement.refuse_absent(self._transport, model, lacking)
        self._average_all(reached)
        overlap.discard()
        for model, vote in reached.items():
            self._copy_buffers(model, vote)
        if self._kind == Kind.BACKWARD:
            fired = {model: vote.fired & model.owned for model, vote in reached.items()}
            unsteady = {model: vote.irregular | vote.rewritten for model, vote in reached.items()}
            overlap.learn(fired, unsteady, was_hooked=not changed)
        self._check_drift(tally, votes)
        coordinator.retire_unneeded(tally.votes)

    def _vote(self) -> Header:
        coordinator = self._coordinator
        point = None if self._idle or self._kind is None else Point(self._kind, coordinator.steps, 0)
        self._forms = {}
        votes = [self._vote_on(model) for model in coordinator.models]
        return Header(point, coordinator.drift.due(), idle=self._idle, votes=votes)

    def _vote_on(self, model: Model) -> Vote:
        parameters, now = model.tree.parameters(), self._offered.pop(model, None)
        if now is None or now.parameters is not parameters:
            now = Reading(parameters)
        self._readings[model] = now
        self._buffer_owners += model.tree.buffer_owners()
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
        present = now.present & model.owned
        forms = self._forms[model] = model.reductions.forms(now.chosen(present), present)
        return Vote(
            *flags,
            fired=model.fired & now.present,
            pending=model.pending & now.present if self._kind == Kind.BACKWARD else 0,
            absent=model.absent,
            irregular=forms.irregular,
            rewritten=self._coordinator.overlap.rewritten(model, now.gradients),
        )

    def _average_all(self, reached: dict[Model, Vote]) -> None:
        wanted = {model: (vote.fired | vote.pending) & model.owned for model, vote in reached.items()}
        moving = list(wanted) if self._kind == Kind.BACKWARD else self._differing(wanted)
        # Before any mean is written, since the gradients of two models may share memory too.
        everything = [(self._readings[model], forms) for model, forms in self._forms.items()]
        shared = gradients.sharing_memory(everything) if moving else set()
        for model in moving:
            regular = wanted[model] & ~reached[model].irregular
            gradients.make_writable(self._readings[model], model.agreed, regular, shared)
        for model, mask in wanted.items():
            if model in moving:
                self._average(model, reached[model], mask)
            gradients.mark_averaged(self._readings[model].chosen(mask))
            model.pending &= ~mask & model.owned
            model.fresh |= mask

    def _average(self, model: Model, vote: Vote, wanted: int) -> None:
        now, overlap, regular = self._readings[model], self._coordinator.overlap, wanted & ~vote.irregular
        if model.reducer is not None and self._kind == Kind.BACKWARD:
            model.reducer(dict(zip(model.names(regular), now.chosen(regular), strict=True)))
        else:
            # The rest leaves first, so that it travels while the buckets are still on their way.
            launched = overlap.launched_of(model) & regular & ~vote.rewritten
            with untracked():
                model.reductions.average(self._transport, now.gradients, regular & ~launched)
                overlap.collect(model, now.gradients, launched)
        if odd := wanted & vote.irregular:
            parameters = masks.select_present(now.parameters, odd)
            irregular.average(self._transport, parameters, masks.select(model.agreed, odd))
            now = self._readings[model] = Reading(now.parameters)
        if self._scale != 1 and model.reducer is None:
            for mean in now.chosen(wanted):
                mean.mul_(self._scale)

    def _differing(self, wanted: dict[Model, int]) -> list[Model]:
        """Gradients that were only scaled or clamped are still equal, and need not travel."""
        models, bits = [model for model, mask in wanted.items() if mask], 0
        if not models:
            return []
        readings = [self._readings[model] for model in models]
        sums = checksum.of_groups(
            now.chosen(wanted[model] & now.present) for model, now in zip(models, readings, strict=True)
        )
        for index, (model, now, value) in enumerate(zip(models, readings, sums, strict=True)):
            own = masks.full(128) if wanted[model] & ~now.present else header.with_complement(value, 64)
            bits |= own << 128 * index
        bits = self._transport.combine(bits, 128 * len(models))
        return [model for index, model in enumerate(models) if header.disagree(bits >> 128 * index, 64)]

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
            with untracked():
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

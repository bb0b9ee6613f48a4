"""Ranks that run the protocol on numbers in place of tensors, all in one process.

Each is a generator that yields its collectives. `play` carries them out, and fails if they do not pair.
"""

import functools
import operator

from instep._protocol import advance, decide, encoding
from instep._protocol.agreed import AgreedModel, AgreedState, ParameterSpec, ReplicaOptions
from instep._protocol.clipping import ClippingFields, ModelClippingFields
from instep._protocol.header import Header, ModelHeader
from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.must_match import MustMatch
from instep._protocol.sync_points import SyncReason, sync_point


class Refused(Exception):
    pass


def first_state(counts):
    agreed = AgreedState()
    for number, count in enumerate(counts):
        specs = tuple(ParameterSpec(f"p{i}", (1 + i % 3,), "float32", 4, "float32", "cuda", None) for i in range(count))
        everything = ModelMask.full(count)
        agreed = advance.with_model(
            agreed, AgreedModel(number, specs, ReplicaOptions(bucket_cap_mb=1e-5), everything, everything)
        )
    return agreed


class Rank:
    """A parameter is a pair: its model, and its position there."""

    def __init__(self, agreed):
        self.agreed, self.gradients, self.stepped_on, self.states = agreed, {}, [], []
        self.equal, self.pending, self.clipped, self.clip_history = set(), set(), set(), 0
        self.had_no_sync = False

    def zero_grad(self):
        self.gradients, self.equal, self.pending = {}, set(), set()
        yield from ()

    def edit(self, values):
        for parameter, value in values.items():
            self.gradients[parameter] = self.gradients.get(parameter, 0) + value
        self.equal -= values.keys()
        yield from ()

    def local_backward(self, values):
        yield from self.edit(values)
        self.pending, self.had_no_sync = self.pending | values.keys(), True

    def backward(self, values, eagerness=0.0, fails=False):
        """`eagerness` is the fraction of the plan that this rank launches before the header."""
        yield from self.local_backward(values)
        launched = int(eagerness * len(self.agreed.plan.buckets))
        yield from self.sync(
            Header(sync_point(SyncReason.BACKWARD), failed=fails, buckets_launched=launched), produced=values
        )

    def clip(self, parameters, limit):
        """Clip by value, which keeps the reference simple. With no limit, it only measures."""
        still_local = {(m, p) for m, model in enumerate(self.agreed.models) for p in model.still_local.positions()}
        if self.had_no_sync or parameters & (still_local | self.gradients.keys() - self.equal):
            yield from self.sync(
                Header(clipping=ClippingFields(True) if limit else ClippingFields(measures_at=MustMatch.of(1))),
                requested=parameters,
            )
        if limit:
            self.gradients |= {p: min(self.gradients[p], limit) for p in parameters & self.gradients.keys()}
            self.clipped, self.clip_history = (
                self.clipped | parameters,
                hash((self.clip_history, limit, frozenset(parameters))),
            )

    def step(self, parameters):
        yield from self.sync(Header(sync_point(SyncReason.STEP)), stepping=parameters)
        self.stepped_on.append({p: self.gradients[p] for p in parameters & self.gradients.keys()})
        self.equal -= parameters

    def model_header(self, index, produced, requested, stepping):
        def mask(parameters):
            return ModelMask.at(position for model, position in parameters if model == index)

        present, everything = self.gradients.keys(), self.agreed.models[index].owned
        return ModelHeader(
            reached=bool(mask(produced)),
            needed=True,
            present=mask(present),
            produced=mask(produced),
            pending=mask(self.pending),
            unsynced=mask({*present, *requested, *stepping} - self.equal),
            stepping=mask(stepping),
            not_stepping=everything - mask(stepping),
            clipping=ModelClippingFields(
                MustMatch.of(self.clip_history), mask(self.clipped) - mask(requested), mask(requested)
            ),
        )

    def sync(self, own, produced=(), requested=(), stepping=()):
        own = own._replace(
            models=tuple(
                self.model_header(index, produced, requested, stepping) for index in range(len(self.agreed.models))
            )
        )
        while True:
            bits, width = encoding.encode(own, self.agreed)
            reduced = encoding.decode((yield ("or", width), bits), self.agreed)
            self.agreed = advance.after_exchange(self.agreed, reduced)
            assert reduced.buckets_launched >= own.buckets_launched
            for bucket in self.agreed.plan.buckets[: reduced.buckets_launched]:
                yield ("bucket", bucket), None
            decision = decide.decide(reduced, self.agreed.models)
            if decision.mismatch:
                raise Refused(decision.mismatch)
            if not decision.reasons_differ:
                break
            if decide.backs_off(own, reduced):
                return
        works, ready_orders = decision.models, ()
        wanted = [(index, position) for index, work in enumerate(works) for position in work.wanted.positions()]
        means = yield ("mean", wanted), [self.gradients.get(parameter, 0) for parameter in wanted]
        self.gradients.update(zip(wanted, means, strict=True))
        self.equal, self.pending, self.had_no_sync = self.equal.union(wanted), self.pending - set(wanted), False
        if reduced.sync_point:
            left = [work.clipping_left for work in works]
            self.clipped = {(model, position) for model, position in self.clipped if position in left[model]}
            self.clip_history = self.clip_history if set(left) != {NOTHING} else 0
        if self.agreed.plan.records_order and reduced.reason == SyncReason.BACKWARD:
            offsets = [sum(len(model.specs) for model in self.agreed.models[:index]) for index in range(len(works))]
            ready_orders = yield ("gather", None), tuple(offsets[model] + position for model, position in produced)
        self.agreed = advance.after_sync(self.agreed, decision, False, ready_orders)
        self.states.append(self.agreed)


def _carry_out(name, values):
    if name == "or":
        return functools.reduce(operator.or_, values)
    if name == "mean":
        return [sum(column) / len(values) for column in zip(*values, strict=True)]
    return list(dict.fromkeys(values))


def play(counts, programs):
    """A program is a list of (method, arguments). Returns the ranks, their mismatches, and the collectives."""
    start, mismatches, sequence = first_state(counts), [], []
    ranks = [Rank(start) for _ in programs]

    def running(rank, program):
        try:
            for method, *arguments in program:
                yield from getattr(rank, method)(*arguments)
            yield from rank.sync(Header(sync_point(SyncReason.VERIFY)))
        except Refused as refusal:
            mismatches.append(refusal.args[0])
        yield ("end", None), None

    generators, result = [running(rank, program) for rank, program in zip(ranks, programs, strict=True)], None
    while not sequence or sequence[-1][0] != "end":
        collectives, values = zip(*(generator.send(result) for generator in generators), strict=True)
        assert collectives.count(collectives[0]) == len(ranks), f"these collectives do not pair: {collectives[:4]}"
        sequence.append(collectives[0])
        result = _carry_out(collectives[0][0], values)
    return ranks, mismatches, sequence

"""Ranks that run the protocol on numbers in place of tensors, all in one process.

Each is a generator that yields its collectives. `play` carries them out, and fails if they do not pair.
"""

import functools
import operator

from instep._protocol import decide, header
from instep._protocol.agreed import Agreed, Model, Options, Spec
from instep._protocol.header import Claim, Header, Kind, Vote, point
from instep._protocol.masks import NOTHING, ModelMask


class Refused(Exception):
    pass


def first_state(counts):
    agreed = Agreed()
    for number, count in enumerate(counts):
        specs = tuple(Spec(f"p{i}", (1 + i % 3,), "float32", 4, "float32", "cuda", None) for i in range(count))
        everything = ModelMask.full(count)
        agreed = decide.with_model(agreed, Model(number, specs, Options(bucket_cap_mb=1e-5), everything, everything))
    return agreed


class Rank:
    """A parameter is a pair: its model, and its position there."""

    def __init__(self, agreed):
        self.agreed, self.gradients, self.stepped_on, self.states = agreed, {}, [], []
        self.equal, self.pending, self.clipped, self.trail = set(), set(), set(), 0
        self.worked_locally = False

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
        self.pending, self.worked_locally = self.pending | values.keys(), True

    def backward(self, values, eagerness=0.0, fails=False):
        """`eagerness` is the share of the plan that this rank launches before the header."""
        yield from self.local_backward(values)
        launched = int(eagerness * len(self.agreed.plan.buckets))
        yield from self.round(Header(point(Kind.BACKWARD), failed=fails, launched=launched), fired=values)

    def clip(self, parameters, limit):
        """By value, which keeps the reference simple. With no limit, it only measures."""
        still_local = {(m, p) for m, model in enumerate(self.agreed.models) for p in model.still_local.positions()}
        if self.worked_locally or parameters & (still_local | self.gradients.keys() - self.equal):
            yield from self.round(Header(clips=True) if limit else Header(measures=Claim.of(1)), asked=parameters)
        if limit:
            self.gradients |= {p: min(self.gradients[p], limit) for p in parameters & self.gradients.keys()}
            self.clipped, self.trail = self.clipped | parameters, hash((self.trail, limit, frozenset(parameters)))

    def step(self, parameters):
        yield from self.round(Header(point(Kind.STEP)), held=parameters)
        self.stepped_on.append({p: self.gradients[p] for p in parameters & self.gradients.keys()})
        self.equal -= parameters

    def vote(self, index, fired, asked, held):
        def mask(parameters):
            return ModelMask.at(position for model, position in parameters if model == index)

        present, everything = self.gradients.keys(), self.agreed.models[index].owned
        return Vote(
            reached=bool(mask(fired)),
            needed=True,
            trail=Claim.of(self.trail),
            present=mask(present),
            fired=mask(fired),
            pending=mask(self.pending),
            unsure=mask({*present, *asked, *held} - self.equal),
            clipped=mask(self.clipped) - mask(asked),
            asked=mask(asked),
            held=mask(held),
            unheld=everything - mask(held),
        )

    def round(self, own, fired=(), asked=(), held=()):
        own = own._replace(
            votes=tuple(self.vote(index, fired, asked, held) for index in range(len(self.agreed.models)))
        )
        while True:
            bits, width = header.encode(own, self.agreed)
            tally = header.decode((yield ("or", width), bits), self.agreed)
            self.agreed = decide.after_exchange(self.agreed, tally)
            assert tally.launched >= own.launched
            for bucket in self.agreed.plan.buckets[: tally.launched]:
                yield ("bucket", bucket), None
            decision = decide.decide(tally, self.agreed.models)
            if decision.dispute:
                raise Refused(decision.dispute)
            if not decision.is_at_odds:
                break
            if decide.gives_way(own, tally):
                return
        works, surveys = decision.works, ()
        wanted = [(index, position) for index, work in enumerate(works) for position in work.wanted.positions()]
        means = yield ("mean", wanted), [self.gradients.get(parameter, 0) for parameter in wanted]
        self.gradients.update(zip(wanted, means, strict=True))
        self.equal, self.pending, self.worked_locally = self.equal.union(wanted), self.pending - set(wanted), False
        if tally.point:
            left = [work.clipping_left for work in works]
            self.clipped = {(model, position) for model, position in self.clipped if position in left[model]}
            self.trail = self.trail if set(left) != {NOTHING} else 0
        if self.agreed.plan.surveying and tally.kind == Kind.BACKWARD:
            offsets = [sum(len(model.specs) for model in self.agreed.models[:index]) for index in range(len(works))]
            surveys = yield ("gather", None), tuple(offsets[model] + position for model, position in fired)
        self.agreed = decide.commit(self.agreed, decision, surveys)
        self.states.append(self.agreed)


def _carry_out(name, values):
    if name == "or":
        return functools.reduce(operator.or_, values)
    if name == "mean":
        return [sum(column) / len(values) for column in zip(*values, strict=True)]
    return list(dict.fromkeys(values))


def play(counts, programs):
    """A program is a list of (method, arguments). Returns the ranks, their disputes, and the collectives."""
    start, disputes, sequence = first_state(counts), [], []
    ranks = [Rank(start) for _ in programs]

    def running(rank, program):
        try:
            for method, *arguments in program:
                yield from getattr(rank, method)(*arguments)
            yield from rank.round(Header(point(Kind.VERIFY)))
        except Refused as refusal:
            disputes.append(refusal.args[0])
        yield ("end", None), None

    generators, result = [running(rank, program) for rank, program in zip(ranks, programs, strict=True)], None
    while not sequence or sequence[-1][0] != "end":
        collectives, values = zip(*(generator.send(result) for generator in generators), strict=True)
        assert collectives.count(collectives[0]) == len(ranks), f"these collectives do not pair: {collectives[:4]}"
        sequence.append(collectives[0])
        result = _carry_out(collectives[0][0], values)
    return ranks, disputes, sequence

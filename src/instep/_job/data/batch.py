"""One batch. It runs this rank's parts, and gives back the whole batch's result."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from instep._api import group_of
from instep._base.errors import ArgumentError, ArgumentTypeError, InstepError, PeerError
from instep._job.data import failures
from instep._job.data.balance import Balance
from instep._job.data.cutting import Part, Pass, Portion
from instep._job.data.loss import Backward
from instep._job.data.results import Collector, Map
from instep._job.data.sums import Sums
from instep._runtime import Bitwise, Offer, Summing, Terms, Visit, Weight, end, gather_numbers, runtime, watch_steps
from instep._tensors.nests import moved
from instep._torch import generators
from instep._torch.autograd import untraced

Parts = Generator[tuple[Any, float], None, None]
_alive: weakref.WeakSet[Batch] = weakref.WeakSet()


class Source(NamedTuple):
    """What the batches of one pass have in common."""

    owner: object
    title: str  # the same words on all ranks
    cutting: Pass
    process_group: dist.ProcessGroup | None
    ranks: list[int]  # numbered as in the whole job
    has_fixed_parts: bool
    device: torch.device | None
    note_used: Callable[[int], None]
    note_trained: Callable[[], None]
    step_of: Callable[[int], int]
    read_again: Callable[[int], tuple[Portion, list[Any], Source]]  # a batch, for the ranks that there are now
    count_in: Callable[[Any], Any] | None  # a part's data
    has_indices: bool
    is_bitwise: bool
    balance: Balance | None
    can_move: Callable[[], bool]  # to another rank, cheaply


class Batch:
    """Give it a function of one part, through `backward` or `map`. A loop over it gives this rank's (data, weight).

    Attributes:
        index: Its number in the epoch, also after a resume.
        size: Its samples, on all ranks together.
    """

    def __init__(self, portion: Portion, data: list[Any], source: Source) -> None:
        self.index, self.size = portion.index, portion.size
        self._visits = 0  # that went to the end
        self._sums, self._share = Sums(), 0.0  # the present part's share of the batch
        self._visit: Visit | None = None
        self._take(portion, data, source)
        _alive.add(self)

    def _take(self, portion: Portion, data: list[Any], source: Source) -> None:
        self._portion, self._data, self._source = portion, data, source
        self._own_counts: list[float] = [len(part.samples) for part in portion.parts]
        self._total: float | None = self.size if source.count_in is None else None

    def _follow_the_ranks(self) -> None:
        if self._source.cutting.generation != runtime.guard.generation:
            self._take(*self._source.read_again(self.index))

    @untraced
    def backward(
        self,
        function: Callable[..., Any],
        reduction: Literal["mean", "sum"] = "mean",
        *,
        inputs: Tensor | Sequence[Tensor] | None = None,
        scaler: Any = None,
    ) -> Any:
        """Add the gradient of the whole batch's loss to `.grad`, and return that loss, detached. Collective.

        Args:
            function: Takes one part, and returns its loss; or `(loss, outputs)`, and then so does this, with the
                outputs joined as by `map`; or None, to leave the part out.
            reduction: Whether that loss is the part's "mean" or its "sum".
            inputs: The only tensors that are to get a gradient, as in `Tensor.backward`.
            scaler: A `GradScaler`, which scales each part's loss. The loss that is returned is not scaled.
        """
        return self._run(function, Backward(reduction, inputs, scaler, self._source.device))

    @untraced
    def map(self, function: Callable[..., Any]) -> Any:
        """Run the function on each part, and return all parts' results, joined in the batch's order. Collective.

        Tensors and lists are concatenated, a number or a scalar tensor gives one entry for each part, and tuples and
        dicts are joined item by item. Gradients flow back as in one process.
        """
        return self._run(function, Map())

    def _run(self, function: Callable[..., Any], collector: Collector) -> Any:
        if not callable(function):
            raise ArgumentTypeError(
                f"{collector.name} got a {type(function).__name__}.\nPass a function of one part, such as "
                "lambda x, y: F.cross_entropy(model(x), y)."
            )
        try:
            with contextlib.closing(self._loop(collector)) as parts:
                for data, weight in parts:
                    self._run_part(function, collector, data, weight)
        except PeerError as error:
            raise failures.like_the_original(error) from error.__cause__
        return collector.result

    def _run_part(self, function: Callable[..., Any], collector: Collector, data: Any, weight: float) -> None:
        visit = self._visit
        assert visit is not None
        try:
            result = function(*data) if isinstance(data, tuple | list) else function(data)
            collector.add(result, weight, self._share, visit)
        except Exception as error:
            failures.raise_on_all(visit, error)

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        return self._loop(None)

    def _loop(self, collector: Collector | None) -> Parts:
        runtime.end_owed_loop()
        watch_steps(runtime)  # a model that nobody has replicated shows there
        parts = functools.partial(self._parts, collector)
        sums = yield from runtime.guard.loop(self, self._source.owner, parts, self._sums.own, collector is not None)
        self._finish()
        if sums is not None:
            self._sums.take(sums)

    def _parts(self, collector: Collector | None) -> Parts:
        """Go through this rank's parts. After a rank is lost, this may be called again for the same loop."""
        self._follow_the_ranks()
        total, passes = self.count, runtime.passes  # this may be closed at exit, when the module's names are gone
        visit = Visit(runtime, self._terms(collector))
        visit.begin()
        self._visit, failures_before = visit, passes.failures
        self._sums.begin_loop()
        if collector is not None:
            collector.begin(f"{self._title}, pass {self._visits}")
        try:
            balance, parts = self._source.balance, self._portion.parts
            with contextlib.nullcontext() if balance is None else balance.timing(len(parts)):
                for part, data, count in zip(parts, self._data, self._own_counts, strict=True):
                    visit.begin_part()
                    generators.seed_from("running", *part.key, self._visits)
                    self._share = count / total if total else 0.0
                    weight = visit.divisor * count / total if total else 0.0
                    yield moved(data, self._source.device), Weight(weight, visit.weighing)
                    visit.end_part()
            if not visit.is_over:
                self._end(visit, collector)
        except GeneratorExit:
            has_trained = visit.has_trained_in_part and passes.failures == failures_before
            if visit.is_open and visit.is_at_last_part and has_trained and collector is None:
                self._end_later(visit)
            else:
                visit.abandon(keeps_buffers=collector is None)
            raise
        except BaseException:
            passes.note_failure()
            visit.abandon(keeps_buffers=False)
            raise

    def _terms(self, collector: Collector | None) -> Terms:
        source, portion, summing = self._source, self._portion, Summing()
        if source.is_bitwise:
            numbers = [part.key[-1] for part in portion.parts]
            summing = Bitwise(portion.deal, source.cutting.rank, numbers, trains=isinstance(collector, Backward))
        return Terms(
            batch=self._title,
            source=source.owner,
            process_group=source.process_group,
            ranks=source.ranks,
            own_parts=len(portion.parts),
            leaves_ranks_out=portion.leaves_ranks_out,
            has_fixed_parts=source.has_fixed_parts,
            may_be_a_look=collector is None,
            summing=summing,
        )

    @property
    def _title(self) -> str:
        samples = f", whose samples have the digest {self._portion.digest:08x}" if self._portion.digest else ""
        return f"batch {self.index} of {self._source.title}{samples}"

    def _end(self, visit: Visit, collector: Collector | None) -> None:
        ended = end(runtime, visit, Offer() if collector is None else collector.offer())
        if ended.has_trained:
            self._source.note_trained()
        if collector is not None:
            collector.join(ended)
        if (balance := self._source.balance) is not None and not ended.zipped:  # which needs equal shares
            balance.reconsider(ended.group, self._source.cutting.epoch, self._source.can_move())
        for other in list(_alive) if ended.zipped else ():
            if other._source.owner is not self._source.owner and other._title in ended.zipped:
                other._finish()

    def _end_later(self, visit: Visit) -> None:
        """A finaliser could not raise what the ranks' meeting finds, so that waits for the step."""
        visit.end_part()
        visit.leave()
        self._finish()
        runtime.owe_ending(functools.partial(self._end, visit, None))

    def _finish(self) -> None:
        self._visits += 1
        self._sums.end_loop()
        self._source.note_used(self.index)

    @property
    def step(self) -> int:
        """The batches before this one, over all epochs."""
        return self._source.step_of(self.index)

    def _place(self, name: str) -> int:
        """Give the place of the present part among this rank's."""
        if self._visit is None or not self._visit.is_open:
            raise InstepError(
                f"batch.{name} was used outside the loop over the batch's parts.\nUse it inside, or in the function "
                "that batch.map or batch.backward gets."
            )
        return self._visit.begun - 1

    def _present(self, name: str) -> Part:
        return self._portion.parts[self._place(name)]

    @property
    def part(self) -> int:
        """The number of the present part."""
        return self._present("part").key[-1]

    @property
    def rows(self) -> slice:
        """The present part's rows of the whole batch, as `map` joins them."""
        place, parts = self._place("rows"), self._portion.parts
        start = self._portion.start + sum(len(part.samples) for part in parts[:place])
        return slice(start, start + len(parts[place].samples))

    @property
    def indices(self) -> list[Any]:
        """The places in the dataset of the present part's samples."""
        if not self._source.has_indices:
            raise InstepError("the samples of a stream have no indices.\nLet each of its items carry an id.")
        return list(self._present("indices").samples)

    @property
    def count(self) -> float:
        """The tokens of the whole batch, as `count=` gives them, or else its samples. The first use is collective."""
        if self._total is None:
            total = runtime.guard.repeat("batch.count", self._add_up_counts)
            if math.isnan(total):
                raise ArgumentError(
                    f"count gave a negative or infinite number in batch {self.index}.\nHave it count tokens."
                )
            self._total = int(total) if total == int(total) else total
        return self._total

    def _add_up_counts(self) -> float:
        self._follow_the_ranks()
        assert self._source.count_in is not None
        self._own_counts = [float(self._source.count_in(data)) for data in self._data]
        own = sum(self._own_counts) if all(0 <= each < math.inf for each in self._own_counts) else math.nan
        group = group_of(self._source.process_group)
        total = sum(each for (each,) in gather_numbers(group, [own], f"the count of batch {self.index}"))
        if self._source.is_bitwise and not math.isnan(total):  # counts need not be whole numbers
            with group.operation():
                return math.fsum(count for counts in group.control.gather(self._own_counts) for count in counts)
        return total

    def add(self, **values: Tensor | float) -> None:
        """Note numbers of the present part, such as its mean loss, for `sum` and `mean`. It waits for nothing."""
        self._place("add")
        self._sums.add(values, self._share)

    def sum(self, name: str) -> float:
        """Add up what `add` got under this name, over all ranks' parts. The first call after a loop is collective."""
        return self._totals_of(name)[0]

    def mean(self, name: str) -> float:
        """Do as `sum`, with each part weighted by its share of the batch's samples, or of its `count`."""
        return self._totals_of(name)[1]

    def _totals_of(self, name: str) -> list[float]:
        if self._visit is not None and self._visit.is_open:
            raise InstepError("a batch has no sums inside the loop over its parts.\nAsk for them after that loop.")
        runtime.end_owed_loop()
        return self._sums.totals_of(name, functools.partial(group_of, self._source.process_group), self.index)

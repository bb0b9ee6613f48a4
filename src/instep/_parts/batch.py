"""`Batch`, whose methods run this rank's parts and return the whole batch's result.

One call of `backward` or `map` is a *pass* over the batch. A script may make several, as a GAN does.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from instep._engine import shared_errors
from instep._engine.collectives.checked import gather_numbers
from instep._engine.hooks.install import watch_steps
from instep._engine.runtime import group_of, runtime
from instep._parts.backward import BackwardCollector, BackwardOptions, checked_options
from instep._parts.balance import Balancer
from instep._parts.bitwise.summation import BitwiseSummation
from instep._parts.context import LoopSettings
from instep._parts.loop import Collector, LocalPart, run_parts
from instep._parts.outputs import MapCollector
from instep._parts.part import Collated, Part, RankBatch
from instep._parts.purity.check import PurityCheck
from instep._parts.purity.schedule import is_check_due
from instep._parts.summation import Summation
from instep._parts.to_device import move_to_device
from instep._torch.autograd import disable_compile, in_backward
from instep._utils.errors import ArgumentError, ArgumentTypeError, InstepError, RefusalError

_NO_LOOP = """a batch cannot be iterated over or unpacked, since each rank has only some of its parts.
Give it a function of one part. In place of
    for (x, y), weight in batch:
        (weight * F.cross_entropy(model(x), y)).backward()
write
    loss = batch.backward(lambda x, y: F.cross_entropy(model(x), y))
To evaluate, use batch.map(function). For the parts of two batches side by side, use a.zip(b)."""


class BatchContext(NamedTuple):
    """What a `Batch` knows about the `Batches` that made it."""

    owner: object  # that `Batches`
    title: str  # its epoch and settings, in the same words on all ranks
    rank: int
    epoch: int
    generation: int  # of the ranks, which changes when one is lost or joins
    process_group: dist.ProcessGroup | None
    ranks: list[int]  # numbered as in the whole job
    has_fixed_parts: bool
    device: torch.device | None
    mark_used: Callable[[int], None]
    mark_trained: Callable[[], None]
    step_of: Callable[[int], int]
    read_again: Callable[[int], tuple[RankBatch, list[Collated], BatchContext]]  # after the ranks have changed
    count_in: Callable[[Any], Any] | None  # the `count=` argument
    has_indices: bool
    is_bitwise: bool
    checks_purity: bool
    balance: Balancer | None
    can_move: Callable[[], bool]  # whether a part can cheaply go to another rank


class Batch:
    """One batch of `instep.Batches`. Give it a function of one part, through `backward` or `map`.

    Attributes:
        index: Its number in the epoch, also after a resume.
        size: Its samples, on all ranks together.
    """

    def __init__(self, rank_batch: RankBatch, data: list[Collated], context: BatchContext) -> None:
        self.index, self.size = rank_batch.index, rank_batch.size
        self._passes = 0  # that have ended without an error
        self._position: int | None = None  # of the running part among this rank's
        self._set_parts(rank_batch, data, context)

    def _set_parts(self, rank_batch: RankBatch, data: list[Collated], context: BatchContext) -> None:
        self._rank_batch, self._data, self._context = rank_batch, data, context
        self._own_counts: list[float] = [len(part.samples) for part in rank_batch.parts]
        self._total: float | None = self.size if context.count_in is None else None

    def _read_again_if_outdated(self) -> None:
        if self._context.generation != runtime.fault_tolerance.generation:
            self._set_parts(*self._context.read_again(self.index))

    @disable_compile
    def backward(
        self,
        function: Callable[..., Any],
        reduction: Literal["mean", "sum"] = "mean",
        *,
        inputs: Tensor | Iterable[Tensor] | None = None,
        scaler: Any = None,
    ) -> Any:
        """Add the gradient of the whole batch's loss to `.grad`, and return that loss, detached. Collective.

        Args:
            function: Takes one part, and returns its loss; or `(loss, outputs)`, and then so does this, with the
                outputs joined as by `map`; or None, to leave the part out.
            reduction: Whether that loss is the part's "mean" or its "sum".
            inputs: The only tensors that are to get a gradient, as in `Tensor.backward`. They need not be replicated.
            scaler: A `GradScaler`, which scales each part's loss. The loss that is returned is not scaled.
        """
        return self._run("batch.backward", function, checked_options(reduction, inputs, scaler))

    @disable_compile
    def map(self, function: Callable[..., Any]) -> Any:
        """Run the function on each part, and return all parts' results, joined in the batch's order. Collective.

        Tensors and lists are concatenated, a number or a scalar tensor gives one entry for each part, and tuples and
        dicts are joined item by item. Gradients flow back as in one process.
        """
        return self._run("batch.map", function, None)

    def zip(self, *others: Batch) -> Batch:
        """Return a batch whose function gets one argument for each batch: their parts with the same number.

        The batches need equally many parts. The losses are weighted as this batch's are, and a pass uses them all.
        """
        return _Zipped([self, *others])

    def __iter__(self) -> NoReturn:
        raise ArgumentTypeError(_NO_LOOP)

    def _batches_in_a_pass(self) -> list[Batch]:
        """List the batches whose parts a pass runs. The first decides the weights and the random numbers."""
        return [self]

    def _load_part(self, position: int) -> Collated:
        self._position, (data, is_arguments) = position, self._data[position]
        return Collated(move_to_device(data, self._context.device), is_arguments)

    def _run(self, name: str, function: Callable[..., Any], options: BackwardOptions | None) -> Any:
        _check_call(name, function)
        watch_steps()  # which notices a model that nobody has replicated
        batches, collectors = self._batches_in_a_pass(), list[Collector]()
        is_checked = all(each._context.checks_purity for each in batches) and is_check_due(function)

        def attempt() -> None:
            for each in batches:
                each._read_again_if_outdated()
            parts, settings = self._local_parts(), self._loop_settings(name, options)
            context, label = self._context, f"{settings.batch}, pass {self._passes}"
            expects_means = is_checked and options is not None and options.is_mean
            check = PurityCheck(checks_purity=is_checked and settings.has_fixed_parts, expects_means=expects_means)
            compares = expects_means and context.count_in is None
            collectors[:] = [
                MapCollector(label) if options is None else BackwardCollector(options, label, context.device, compares)
            ]
            timing = contextlib.nullcontext() if context.balance is None else context.balance.timing(len(parts))
            end = run_parts(parts, function, collectors[0], check, settings, timing)
            for each in batches if end.fields.trained else ():
                each._context.mark_trained()
            if context.balance is not None and len(batches) == 1:  # zipped batches must keep equal assignments
                context.balance.after_loop(end.group, context.epoch, context.can_move())

        try:
            with shared_errors.with_original_class():
                runtime.fault_tolerance.run_parts(self._context.owner, attempt)
        finally:
            for each in batches:
                each._position = None
        for each in batches:
            each._passes += 1
            each._context.mark_used(each.index)
        return collectors[0].finish()

    def _local_parts(self) -> list[LocalPart]:
        total, batches, counts = self.count, self._batches_in_a_pass(), self._own_counts
        owner = id(self._context.owner), self._passes if runtime.fault_tolerance.may_move_parts else None
        return [
            LocalPart(
                identity=(*owner, *part.key),
                seed_key=(*part.key, self._passes),
                sizes=tuple(
                    len(one.samples) for each in batches for one in each._rank_batch.parts[position : position + 1]
                ),
                weight=count,
                fraction=count / total if total else 0.0,
                is_last=position == len(counts) - 1,
                load=functools.partial(self._load_part, position),
            )
            for position, (part, count) in enumerate(zip(self._rank_batch.parts, counts, strict=True))
        ]

    def _loop_settings(self, name: str, options: BackwardOptions | None) -> LoopSettings:
        batches, context, rank_batch, summation = (
            self._batches_in_a_pass(),
            self._context,
            self._rank_batch,
            Summation(),
        )
        if any(each._context.is_bitwise for each in batches):
            summation = BitwiseSummation(
                rank_batch.assignment, context.rank, self._part_numbers(), trains=options is not None
            )
        return LoopSettings(
            batch=f"{name} of {' zipped with '.join(each._title() for each in batches)}",
            process_group=context.process_group,
            ranks=context.ranks,
            has_own_parts=bool(rank_batch.parts),
            leaves_ranks_out=rank_batch.leaves_ranks_out,
            has_fixed_parts=any(each._context.has_fixed_parts for each in batches),
            trains=options is not None,
            input_ids=None if options is None else options.input_ids,
            summation=summation,
        )

    def _part_numbers(self) -> list[int]:
        return [part.key[-1] for part in self._rank_batch.parts]

    def _title(self) -> str:
        samples = f", whose samples have the digest {self._rank_batch.digest:08x}" if self._rank_batch.digest else ""
        return f"batch {self.index} of {self._context.title}{samples}"

    @property
    def step(self) -> int:
        """The number of batches before this one, over all epochs."""
        return self._context.step_of(self.index)

    def _running_part(self, name: str) -> Part:
        if self._position is None:
            raise InstepError(
                f"batch.{name} was used outside the batch's parts.\nUse it in the function that batch.map or "
                "batch.backward gets."
            )
        return self._rank_batch.parts[self._position]

    @property
    def part(self) -> int:
        """The number of the running part."""
        return self._running_part("part").key[-1]

    @property
    def rows(self) -> slice:
        """The running part's rows of the whole batch, as `map` joins them."""
        length = len(self._running_part("rows").samples)
        start = self._rank_batch.start + sum(len(part.samples) for part in self._rank_batch.parts[: self._position])
        return slice(start, start + length)

    @property
    def indices(self) -> list[Any]:
        """The dataset's indices of the running part's samples."""
        if not self._context.has_indices:
            raise InstepError("the samples of a stream have no indices.\nLet each of its items carry an id.")
        return list(self._running_part("indices").samples)

    @property
    def count(self) -> float:
        """The tokens of the whole batch, as `count=` gives them, or else its samples. The first use is collective."""
        if self._total is None:
            with shared_errors.with_original_class():
                total = runtime.fault_tolerance.repeat("batch.count", self._add_up_counts)
            if math.isnan(total):
                raise ArgumentError(
                    f"count gave a negative or infinite number in batch {self.index}.\nHave it count tokens."
                )
            self._total = int(total) if total == int(total) else total
        return self._total

    def _add_up_counts(self) -> float:
        self._read_again_if_outdated()
        assert self._context.count_in is not None
        group = group_of(self._context.process_group)
        try:
            self._own_counts = [float(self._context.count_in(data)) for data, _ in self._data]
        except Exception as error:
            shared_errors.raise_on_all(group, "the function in count=", error)
        own = sum(self._own_counts) if all(0 <= each < math.inf for each in self._own_counts) else math.nan
        total = sum(each for (each,) in gather_numbers(group, [own], f"the count of batch {self.index}"))
        if self._context.is_bitwise and not math.isnan(total):  # counts need not be whole numbers
            with group.collective_scope():
                return math.fsum(count for counts in group.control.gather(self._own_counts) for count in counts)
        return total


class _Zipped(Batch):
    """The result of `Batch.zip`. It has no state of its own, and reads that of its first batch."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        for each in batches:
            if not isinstance(each, Batch):
                raise ArgumentTypeError(f"batch.zip got a {type(each).__name__}.\nPass a batch of instep.Batches.")
            if each._context.ranks != batches[0]._context.ranks:
                raise ArgumentError("batch.zip got batches that different ranks share.\nUse one process_group for all.")
        self._batches = batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches[0], name)

    @property
    def count(self) -> float:
        return self._batches[0].count

    def _batches_in_a_pass(self) -> list[Batch]:
        return list(dict.fromkeys(batch for each in self._batches for batch in each._batches_in_a_pass()))

    def _load_part(self, position: int) -> Collated:
        return Collated(tuple(each._load_part(position).data for each in self._batches), is_arguments=True)

    def _local_parts(self) -> list[LocalPart]:
        parts = super()._local_parts()
        try:
            self._refuse_unpaired_parts()
        except RefusalError as error:  # the shards of a stream may have ended on one rank alone
            shared_errors.raise_on_all(group_of(self._context.process_group), "batch.zip", error)
        return parts

    def _refuse_unpaired_parts(self) -> None:
        for other in self._batches_in_a_pass():
            if (
                other._part_numbers() != self._part_numbers()
                or other._rank_batch.assignment != self._rank_batch.assignment
            ):
                counts = self._rank_batch.assignment[-1], other._rank_batch.assignment[-1]
                cause = "they have {} and {} parts".format(*counts) if len(set(counts)) > 1 else _OTHER_PARTS
                raise RefusalError(
                    f"batch.zip cannot pair the parts of batches of {self.size} and {other.size} samples, since "
                    f"{cause}.\nGive both instep.Batches the same `parts`, and leave out balance. If a short last "
                    "batch has fewer samples than parts, pass drop_last=True."
                )


_OTHER_PARTS = "a shard of a stream has ended, or their parts have gone to different ranks"


def _check_call(name: str, function: object) -> None:
    if not callable(function):
        raise ArgumentTypeError(
            f"{name} got a {type(function).__name__}.\nPass a function of one part, such as "
            "lambda x, y: F.cross_entropy(model(x), y)."
        )
    if runtime.state.in_backward and in_backward():
        raise InstepError(f"{name} was called during a backward pass.\nCall it before or after.")
    if runtime.state.loop is not None:
        raise RefusalError(
            f"{name} runs inside one of another batch's parts, and so would see only this rank's samples.\n"
            "Run one batch after the other. For their parts side by side, use a.zip(b)."
        )

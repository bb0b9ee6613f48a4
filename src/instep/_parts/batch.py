"""`Batch`, whose methods run this rank's parts and return the whole batch's result.

One call of `backward` or `map` is a *pass* over the batch. A script may make several, as a GAN does.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from instep._engine import shared_errors
from instep._engine.collectives.checked import gather_numbers
from instep._engine.hooks.install import watch_steps
from instep._engine.runtime import group_of, runtime
from instep._parts import fsdp
from instep._parts.auto_parts import run_until_it_fits
from instep._parts.backward import BackwardCollector, BackwardOptions, checked_options
from instep._parts.balance import Balancer
from instep._parts.bitwise.summation import BitwiseSummation
from instep._parts.context import LoopSettings
from instep._parts.lightning import check_lightning_step
from instep._parts.loop import Collector, PassPlan, run_parts
from instep._parts.misuse import OpaqueBatch
from instep._parts.outputs import MapCollector
from instep._parts.part import Collated, LoadedPart, LocalPart, PartInputs, RankBatch, parts_by_rank
from instep._parts.purity.check import PurityCheck
from instep._parts.purity.schedule import is_check_due
from instep._parts.summation import Summation
from instep._parts.to_device import move_to_device
from instep._torch.autograd import disable_compile, in_backward
from instep._utils.errors import ArgumentError, ArgumentTypeError, InstepError, RefusalError

_ONE_SAMPLE_IS_TOO_MUCH = """batch {batch} ran out of memory with one sample in each part, so more parts cannot help.
Use shorter samples, mixed precision, activation checkpointing or a sharded model. If this is batch.map with gradients,
pass recompute=True, since it otherwise keeps the activations of all parts."""
_OTHER_DATA = """batch {batch} ran out of memory in a second pass, and cannot be cut again: its loading
draws random numbers, so other parts would have other data than the first pass saw.
Set batches.parts = {parts} before the loop."""


class _Call(NamedTuple):
    """One call of `backward` or `map`."""

    name: str
    function: Callable[..., Any]
    options: BackwardOptions | None  # None for `map`
    recomputes: bool
    is_checked: bool


class BatchContext(NamedTuple):
    """What a `Batch` knows about the `Batches` that made it."""

    owner: object  # that `Batches`
    title: str  # its epoch and settings, in the same words on all ranks
    rank: int
    epoch: int
    generation: int  # of the ranks, which changes when one is lost or joins
    process_group: dist.ProcessGroup | None
    ranks: list[int]  # numbered as in the whole job
    parts: int  # into which the batch is cut, if it has so many samples
    has_fixed_parts: bool
    has_auto_parts: bool
    present_parts: Callable[[], int]  # `batches.parts`, which may have been set since
    choose_parts: Callable[[int], None]  # under `parts="auto"`
    batch_size: Callable[[int], int]  # of a batch with this index, unless it is a short last one
    options_that_fsdp_lacks: tuple[str, ...]
    device: torch.device | None
    mark_used: Callable[[int], None]
    mark_trained: Callable[[], None]
    step_of: Callable[[int], int]
    read_again: Callable[[int], tuple[RankBatch, list[Collated], BatchContext]]  # if the ranks or parts change
    count_in: Callable[[Any], Any] | None  # the `count=` argument
    has_indices: bool
    is_bitwise: bool
    checks_purity: bool
    balance: Balancer | None
    can_move: Callable[[], bool]  # whether a part can cheaply go to another rank


class Batch(OpaqueBatch):
    """One global batch, as a loop over `instep.Batches` gives it. Import the class for type annotations only.

    A rank holds only some of the batch's [parts](../concepts/parts.md), which are microbatches. So you do not unpack a
    batch, but pass `backward` or `map` a function of one part. Each rank runs it on its own parts, and every rank gets
    the whole batch's result.

    If the samples are tuples or lists, the function gets one argument for each column. Otherwise it gets one argument.
    It must be pure, which means that its result must not depend on what another part has left behind. An exception in
    it is raised on every rank.

    Attributes:
        index (int): The number of batches before this one in its epoch, also after a resume.
        size (int): The number of its samples, on all ranks together.

    Examples:
        ```python
        import instep
        import torch

        def describe(batch: instep.Batch) -> str:
            return f"batch {batch.index} at step {batch.step} has {batch.size} samples"

        job = instep.init(seed=0)
        for batch in instep.Batches(torch.arange(6), batch_size=6):
            job.print(describe(batch))  # prints: batch 0 at step 0 has 6 samples
        ```
    """

    def __init__(self, rank_batch: RankBatch, data: list[Collated], context: BatchContext) -> None:
        self.index, self.size = rank_batch.index, rank_batch.size
        self._passes = 0  # that have ended without an error
        self._running: LoadedPart | None = None
        self._is_cut_again = False
        self._set_parts(rank_batch, data, context)

    def _set_parts(self, rank_batch: RankBatch, data: list[Collated], context: BatchContext) -> None:
        self._rank_batch, self._data, self._context = rank_batch, data, context
        self._own_counts: list[float] = [len(part.samples) for part in rank_batch.parts]
        self._total: float | None = self.size if context.count_in is None else None

    def _read_again_if_outdated(self) -> None:
        context = self._context
        # After a pass the parts stay, so that the next has the same data.
        is_cut_anew = not self._passes and context.parts != context.present_parts()
        if is_cut_anew or context.generation != runtime.fault_tolerance.generation:
            self._set_parts(*context.read_again(self.index))

    @disable_compile
    def backward(
        self,
        function: Callable[..., Any],
        reduction: Literal["mean", "sum"] = "mean",
        *,
        inputs: Tensor | Iterable[Tensor] | None = None,
        scaler: Any = None,
    ) -> Any:
        """Add the gradient of the whole batch's loss to `.grad`, and return that loss. Collective.

        This does the forward and backward pass of each part, the gradient accumulation, and the all-reduce.

        Args:
            function: Takes one part, and returns its loss. It may instead return `(loss, outputs)`, or `None`, which
                counts as a loss of zero.
            reduction: Whether that loss is the `"mean"` or the `"sum"` over the part. A mean must be over the part's
                samples, unless `Batches` has a `count=`.
            inputs: The only tensors that are to get a gradient, as in `Tensor.backward`. They need not be replicated.
            scaler: A `GradScaler`. It scales the gradient, and not the loss that is returned.

        Returns:
            The whole batch's loss, detached, and the same on every rank. If the function returns `(loss, outputs)`, so
            does this, with the outputs detached and joined as by `map`.

        Raises:
            InstepError: The function is not pure, or its loss is not of the kind that `reduction` says.
            PeerError: The function has failed on another rank. The error is also an instance of that exception's class.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            model = instep.replicate(torch.nn.Linear(1, 1).to(job.device))
            data = torch.tensor([[1.0], [2.0], [3.0], [6.0]])
            for batch in instep.Batches(data, batch_size=4, parts=2, device=job.device):
                loss = batch.backward(lambda x: model(x).mean())
                job.print(model.weight.grad.item())  # prints: 3.0
            ```
        """
        options = checked_options(reduction, inputs, scaler)
        check_lightning_step(options)
        return self._run("batch.backward", function, options)

    @disable_compile
    def map(self, function: Callable[..., Any], *, recompute: bool = False) -> Any:
        """Run a function on each part, and return all parts' results, joined in the batch's order. Collective.

        Use it to evaluate, and for a loss that needs the whole batch, such as a contrastive one. Gradients flow back
        through the result as in one process.

        Args:
            function: Takes one part, and returns tensors, numbers or strings, in any nesting, or `None`.
            recompute: Whether to keep no activations, and run each part again in the backward pass, as GradCache does.
                A loss over the whole batch then needs the memory of one part, and its gradient stays the same.

        Returns:
            The same result on every rank. Tensors, arrays and lists are concatenated. A number, a string or a scalar
            tensor gives one entry for each part. Tuples, dicts and dataclasses are joined item by item.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            for batch in instep.Batches(torch.arange(5), batch_size=5, parts=2):
                squares, sizes = batch.map(lambda x: (x * x, len(x)))
                job.print(squares.tolist(), sizes)  # prints: [0, 1, 4, 9, 16] [3, 2]
            ```
        """
        if not isinstance(recompute, bool):
            raise ArgumentTypeError(f"recompute is a {type(recompute).__name__}.\nPass True or False.")
        return self._run("batch.map", function, None, recomputes=recompute and torch.is_grad_enabled())

    def zip(self, *others: Batch) -> Batch:
        """Pair this batch with others, so that one function gets a part of each. Not collective.

        Args:
            *others: Batches of other `instep.Batches`. Each must have as many parts as this one.

        Returns:
            A batch whose function gets one argument for each batch, which are their parts with the same number. The
            losses are weighted as this batch's are. Running it counts as using all of the batches.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            labelled = instep.Batches(torch.arange(4), batch_size=4, parts=2)
            unlabelled = instep.Batches(torch.arange(6), batch_size=6, parts=2)
            for a, b in zip(labelled, unlabelled):
                job.print(a.zip(b).map(lambda x, u: f"{len(x)}+{len(u)}"))  # prints: ['2+3', '2+3']
            ```
        """
        return _Zipped([self, *others])

    def _batches_in_a_pass(self) -> list[Batch]:
        """List the batches whose parts a pass runs. The first decides the weights and the random numbers."""
        return [self]

    @contextlib.contextmanager
    def _load(self, inputs: PartInputs) -> Iterator[Collated]:
        batches = self._batches_in_a_pass()
        before = [each._running for each in batches]
        try:
            for each, part in zip(batches, inputs, strict=True):
                each._running = part
            yield self._running_data()
        finally:
            for each, former in zip(batches, before, strict=True):
                each._running = former

    def _running_data(self) -> Collated:
        collated = self._running_part("part").collated
        return Collated(move_to_device(collated.data, self._context.device), collated.is_arguments)

    def _run(
        self, name: str, function: Callable[..., Any], options: BackwardOptions | None, recomputes: bool = False
    ) -> Any:
        _check_call(name, function)
        watch_steps()  # which notices a model that nobody has replicated
        fsdp.prepare(self._context.process_group)
        batches, collectors = self._batches_in_a_pass(), list[Collector]()
        is_checked = all(each._context.checks_purity for each in batches) and is_check_due(function)
        call = _Call(name, function, options, recomputes, is_checked)

        def run_pass() -> None:
            collectors.clear()  # that of a failed pass holds its results
            collectors.append(self._run_pass(call))

        with shared_errors.with_original_class():
            runtime.fault_tolerance.run_parts(self._context.owner, self._with_auto_parts(run_pass))
        for each in batches:
            each._passes += 1
            each._context.mark_used(each.index)
        return collectors[0].finish()

    def _run_pass(self, call: _Call) -> Collector:
        batches, options = self._batches_in_a_pass(), call.options
        for each in batches:
            each._read_again_if_outdated()
        parts, settings = self._local_parts(), self._loop_settings(call)
        context, label = self._context, f"{settings.batch}, pass {self._passes}"
        expects_means = call.is_checked and options is not None and options.is_mean
        check = PurityCheck(checks_purity=call.is_checked and settings.has_fixed_parts, expects_means=expects_means)
        compares = expects_means and context.count_in is None
        collector = (
            MapCollector(label) if options is None else BackwardCollector(options, label, context.device, compares)
        )
        timing = contextlib.nullcontext() if context.balance is None else context.balance.timing(len(parts))
        end = run_parts(PassPlan(parts, self._load, call.function, collector, check, settings, timing))
        for each in batches if end.fields.trained else ():
            each._context.mark_trained()
        if context.balance is not None and len(batches) == 1:  # zipped batches must keep equal assignments
            context.balance.after_loop(end.group, context.epoch, context.can_move())
        return collector

    def _with_auto_parts(self, run_pass: Callable[[], None]) -> Callable[[], None]:
        if not self._has_auto_parts():
            return run_pass
        # These are fixed now, since after the loss of a rank the others may have got to different numbers.
        contexts = [each._context for each in self._batches_in_a_pass()]
        parts = max(each.present_parts() for each in contexts)
        most = min(each._context.batch_size(each.index) for each in self._batches_in_a_pass())
        return lambda: run_until_it_fits(run_pass, self, parts, most, self._context.rank)

    def _has_auto_parts(self) -> bool:
        return all(each._context.has_auto_parts for each in self._batches_in_a_pass())

    def _cut_into(self, parts: int) -> None:
        for each in self._batches_in_a_pass():
            each._context.choose_parts(parts)
            if each._context.parts != parts:
                each._is_cut_again = True
                each._set_parts(*each._context.read_again(each.index))

    def _why_no_more_parts(self, parts: int) -> str:
        batches = self._batches_in_a_pass()
        if parts >= min(each.size for each in batches):
            return _ONE_SAMPLE_IS_TOO_MUCH.format(batch=self.index)
        is_random = any(data.is_random for each in batches if each._passes for data in each._data)
        if any(each for (each,) in gather_numbers(group_of(self._context.process_group), [is_random], "more parts")):
            return _OTHER_DATA.format(batch=self.index, parts=2 * parts)
        return ""

    def _loaded_parts(self) -> list[LoadedPart]:
        parts = self._rank_batch.parts
        starts = itertools.accumulate((len(part.samples) for part in parts), initial=self._rank_batch.start)
        return list(map(LoadedPart, parts, starts, self._data))

    def _local_parts(self) -> list[LocalPart]:
        total, context = self.count, self._context
        owner = id(context.owner), context.parts, self._passes if runtime.fault_tolerance.may_move_parts else None
        inputs_by_part = zip(*(each._loaded_parts() for each in self._batches_in_a_pass()), strict=False)
        return [
            LocalPart(
                inputs,
                identity=(*owner, *inputs[0].part.key),
                seed_key=(*inputs[0].part.key, self._passes),
                weight=count,
                fraction=count / total if total else 0.0,
                is_last=position == len(self._own_counts) - 1,
            )
            for position, (inputs, count) in enumerate(zip(inputs_by_part, self._own_counts, strict=False))
        ]

    def _loop_settings(self, call: _Call) -> LoopSettings:
        batches, context, rank_batch = self._batches_in_a_pass(), self._context, self._rank_batch
        summation, trains, has_auto_parts = Summation(), call.options is not None, self._has_auto_parts()
        if any(each._context.is_bitwise for each in batches):
            summation = BitwiseSummation(rank_batch.assignment, context.rank, self._part_numbers(), trains=trains)
        return LoopSettings(
            batch=f"{call.name} of {' zipped with '.join(each._title() for each in batches)}",
            process_group=context.process_group,
            ranks=context.ranks,
            has_own_parts=bool(rank_batch.parts),
            leaves_ranks_out=rank_batch.leaves_ranks_out,
            has_fixed_parts=call.recomputes or any(each._context.has_fixed_parts for each in batches),
            trains=trains,
            input_ids=None if call.options is None else call.options.input_ids,
            summation=summation,
            most_parts=max(parts_by_rank(rank_batch.assignment)),
            has_auto_parts=has_auto_parts,
            recomputes=call.recomputes,
            rehearses=has_auto_parts and (call.is_checked or self._is_cut_again),
            options_that_fsdp_lacks=tuple(name for each in batches for name in each._context.options_that_fsdp_lacks),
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

    def _running_part(self, name: str) -> LoadedPart:
        if self._running is None:
            raise InstepError(
                f"batch.{name} was used outside the batch's parts.\nUse it in the function that batch.map or "
                "batch.backward gets."
            )
        return self._running

    @property
    def part(self) -> int:
        """The number of the running part, from 0. Use it only inside the function of `backward` or `map`."""
        return self._running_part("part").part.key[-1]

    @property
    def rows(self) -> slice:
        """The running part's slice of the whole batch, as `map` joins it. Use it only inside a part's function.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            weights = torch.tensor([10, 20, 30, 40])  # one for each sample of the batch
            for batch in instep.Batches(torch.arange(4), batch_size=4, parts=2):
                job.print(batch.map(lambda x: x * weights[batch.rows]).tolist())  # prints: [0, 20, 60, 120]
            ```
        """
        part, start, _ = self._running_part("rows")
        return slice(start, start + len(part.samples))

    @property
    def indices(self) -> list[Any]:
        """The dataset's indices of the running part's samples. Use it only inside a part's function.

        The samples of a stream have no indices, so there it raises.

        Examples:
            ```python
            import instep

            job = instep.init(seed=0)
            for batch in instep.Batches(["a", "b", "c"], batch_size=3, parts=2):
                job.print(batch.map(lambda _: (batch.part, batch.indices)))  # prints: ([0, 1], [0, 1, 2])
            ```
        """
        if not self._context.has_indices:
            raise InstepError("the samples of a stream have no indices.\nLet each of its items carry an id.")
        return list(self._running_part("indices").part.samples)

    @property
    def count(self) -> float:
        """The total of `count=` over all ranks' parts, such as the batch's tokens. Its first use is collective.

        Without `count=`, it is the number of samples.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            tokens = torch.tensor([[5, 7, 0], [4, 0, 0]])  # 0 is padding
            for batch in instep.Batches(tokens, batch_size=2, count=lambda part: (part != 0).sum()):
                job.print(batch.count)  # prints: 3
            ```
        """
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
            self._own_counts = [float(self._context.count_in(each.data)) for each in self._data]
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

    def _running_data(self) -> Collated:
        return Collated(tuple(each._running_data().data for each in self._batches), is_arguments=True)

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

"""`Batches`: its settings, the script's position in it, and the loop that hands out its batches."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist

from instep._data import arguments, saved_state
from instep._data.cursor import Cursor, EpochIteration, known_step
from instep._data.layout import BatchSizes, EpochLayout
from instep._data.lightning_epochs import follow_lightnings_epochs
from instep._data.part_count import PartCount
from instep._data.seeds import default_seed
from instep._data.source import BatchSource
from instep._engine.fault_tolerance import RanksChangedError
from instep._engine.hooks.install import watch_batches
from instep._engine.runtime import check_group, group_of, own_rank, runtime
from instep._parts.balance import Balancer
from instep._parts.batch import Batch
from instep._parts.bitwise import conditions
from instep._parts.metrics import patch_torchmetrics
from instep._parts.misuse import NO_DATASET
from instep._parts.part import RankBatch
from instep._parts.purity.compiled import watch_compiled_graphs
from instep._parts.rank_parts import BatchContext, RankParts
from instep._utils.argument_checks import check_whole_number
from instep._utils.errors import ArgumentError, ArgumentTypeError


class Batches:
    """Takes the place of the DataLoader and its sampler, and iterates over batches that all ranks share.

    Each batch is cut into [parts](../concepts/parts.md), which are microbatches, and each rank runs some of them. If
    you pass `parts`, the samples and the random numbers of each part do not depend on the number of ranks.

    A `for` loop over it gives the rest of the present epoch, one `instep.Batch` at a time. After a `break` or a resume,
    the next loop goes on at the next batch. Every rank must run each batch. Of the attributes, only `epoch`, `step`,
    `batch_size` and `parts` can be set, and setting another raises `AttributeError`.

    Args:
        dataset: A map-style dataset. Or [a stream](../how-to/streams.md), which is a function `(index, count)` that
            opens one of `parts` shards, or an `IterableDataset`, which every rank reads whole.
        batch_size: The global batch size, which counts the samples of all ranks together.
        parts: Into how many microbatches a batch is cut. By default there is one for each rank, and dropout,
            augmentation and BatchNorm then depend on the number of ranks. `"auto"` starts with one for each rank, and
            doubles them whenever one [runs out of memory](../how-to/memory.md).
        shuffle: Whether each epoch has a random order of its own.
        seed: The seed of that order, and of the parts' random numbers. By default each `Batches` has its own, which
            follows from that of `instep.init`.
        drop_last: Whether to leave out a last batch that is short.
        process_group: The ranks that share the batches, which must be those that share the models. By default it is the
            default group.
        sampler: Gives the order of the samples for all ranks together, as it would in one process.
        batch_sampler: Gives the samples of one part after another. Leave out `batch_size` if you pass it.
        count: A function that gets a part's data and counts its tokens, or whatever else the loss is a mean over. The
            parts' losses are then weighted by that count, and not by their samples.
        device: The device to which each part is moved, without blocking, when its turn comes. This moves tensors,
            anything with a `to` method, and what is inside mappings, sequences, dataclasses and objects with a
            `pin_memory` method. Each keeps its class. For an accelerator, plain tensors of up to 1 GiB go through
            pinned memory, unless you pass `pin_memory=False`. With `pin_memory=True` the DataLoader pins too, in the
            background if it has workers. On MPS the copy blocks.
        bitwise: Whether `batch.backward` gives [the same bits](../concepts/reproducibility.md) on any number of ranks.
            It needs `parts`.
        balance: Whether faster ranks take more of the parts, so that [a slow rank](../how-to/speed.md) delays the
            others less. It needs `parts`.
        check_purity: Whether to watch some calls of each function, and refuse one whose result depends on another part,
            or whose loss is no mean over the samples.
        **options: The DataLoader's `num_workers`, `collate_fn`, `pin_memory`, `pin_memory_device`, `timeout`,
            `worker_init_fn`, `multiprocessing_context`, `prefetch_factor` and `persistent_workers`. A worker loads one
            part at a time.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        batches = instep.Batches(torch.arange(10), batch_size=4, parts=2, device=job.device)
        job.print(len(batches.dataset), len(batches))  # prints: 10 3
        while batches.epoch < 2:
            sizes = [len(batch.map(lambda x: x)) for batch in batches]
        job.print(sizes, batches.step)  # prints: [4, 4, 2] 6
        ```
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        parts: int | Literal["auto"] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        process_group: dist.ProcessGroup | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        count: Callable[[Any], Any] | None = None,
        device: torch.device | str | int | None = None,
        bitwise: bool = False,
        balance: bool = False,
        check_purity: bool = True,
        **options: Any,
    ) -> None:
        kind = arguments.checked_source_kind(dataset, batch_size, shuffle, sampler=sampler, batch_sampler=batch_sampler)
        self._count = arguments.checked_count(count)
        self._parts = PartCount(parts)
        self._is_bitwise = arguments.checked_flag_needing_parts("bitwise", bitwise, parts)
        self._is_balanced = arguments.checked_flag_needing_parts("balance", balance, parts)
        self._checks_purity = arguments.checked_flag("check_purity", check_purity)
        self._device, self._drop_last = arguments.checked_device(device), bool(drop_last)
        self._pins_memory = bool(options.get("pin_memory", True))
        if bitwise:
            conditions.check_threads()
        self._process_group = check_group(process_group)
        group, any_sampler = functools.partial(group_of, process_group), batch_sampler if sampler is None else sampler
        self._source = BatchSource(kind, dataset, any_sampler, bool(shuffle), options, group, self._parts.is_auto)
        if self._parts.is_auto:
            self._refuse_changing_parts('parts="auto" cannot work', "Pass a number of parts.")
        weakref.finalize(self, self._source.stream.forget)  # this ends the workers of a loop that was broken off
        self._batch_size = 0 if batch_sampler is not None else self._checked_size(batch_size)
        self._seed = default_seed(self._process_group) if seed is None else check_whole_number("seed", seed, least=0)
        self._chose_seed = seed is not None

        self._cursor = Cursor()
        self._balancer: Balancer | None = None
        self._ramp: tuple[int, BatchSizes] | None = None  # the last epoch in which `batch_size` was set, and its sizes
        self._current: tuple[int, int] | None = None  # the epoch and the batch that the script's loop is at
        self._steps_when_trained: int | None = None  # the count of optimizer steps, when that batch was trained on
        self._refuse_empty_epochs()

        watch_batches()
        patch_torchmetrics()
        follow_lightnings_epochs(Batches)
        runtime.fault_tolerance.add_batches(self)
        if check_purity:
            watch_compiled_graphs()

    def _checked_size(self, batch_size: Any) -> int:
        size = check_whole_number("batch_size", batch_size, least=1)
        self._parts.check_fits(size)
        if self._source.has_shards and (shards := self.parts) > size:
            raise ArgumentError(
                f"batch_size is {size}, but each of the {shards} ranks reads a shard of the stream, so some "
                f"would never be read.\nPass a larger batch_size, or parts={size}."
            )
        return size

    def _layout(self, epoch: int) -> EpochLayout:
        sizes = self._ramp[1] if self._ramp and self._ramp[0] == epoch else BatchSizes(((0, self._batch_size),))
        rank, ranks = own_rank(self._process_group)
        parts = self._parts.for_ranks(ranks)
        generation, balance = runtime.fault_tolerance.generation, self._balancer
        if self._is_balanced and (balance is None or balance.made_for != (parts, ranks, generation)):
            balance = self._balancer = Balancer(parts, ranks, generation) if 1 < ranks < parts else None
        assignment = () if balance is None else balance.assignment_in(epoch)
        return EpochLayout(self._seed, epoch, sizes, self._drop_last, parts, rank, ranks, generation, assignment)

    def _known_length(self, epoch: int) -> float:
        """Count the epoch's batches. That is infinite where only reading it can tell."""
        if self._source.kind != "dataset":
            return math.inf
        return self._layout(epoch).sizes.batches_for(len(self._source.dataset), self._drop_last)

    def _refuse_empty_epochs(self) -> None:
        if not self._known_length(self.epoch):
            raise ArgumentError(
                f"the dataset has {len(self._source.dataset)} samples, which make no batch of {self._batch_size}.\n"
                "Pass more samples, or leave out drop_last."
            )

    def __len__(self) -> int:
        """Return the number of batches in the whole present epoch. A stream has no length, and raises `TypeError`."""
        layout = self._layout(self.epoch)
        if self._source.kind == "stream":
            raise ArgumentTypeError("the batches of a stream have no length.\nCount your steps instead.")
        if self._source.kind != "batch_sampler":
            samples = len(self._source.dataset if self._source.sampler is None else self._source.sampler)
            return layout.sizes.batches_for(samples, self._drop_last)
        return BatchSizes(((0, layout.parts),)).batches_for(len(self._source.sampler), self._drop_last)

    def __getitem__(self, index: object) -> NoReturn:
        raise ArgumentTypeError(NO_DATASET)

    @property
    def dataset(self) -> Any:
        """The dataset or the stream that was passed."""
        return self._source.dataset

    @property
    def step(self) -> int:
        """The number of batches that have been used or passed over, in all epochs.

        A checkpoint keeps it. Setting it changes the count, and not the position in the data.
        """
        return known_step(self._cursor.step)

    @step.setter
    def step(self, step: int) -> None:
        cursor = self._cursor
        cursor.jump_to(cursor.epoch, cursor.batch, check_whole_number("step", step, least=0), cursor.must_end_epoch)

    @property
    def epoch(self) -> int:
        """The number of epochs that have ended. Set it on every rank to go to the start of that epoch."""
        return self._cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        epoch, step = check_whole_number("epoch", epoch, least=0), self._cursor.step
        if step == 0 and self._source.kind == "dataset":  # a resume by hand, in place of a state
            step = epoch * len(self)
        self._cursor.jump_to(epoch, 0, step)
        self._ramp = self._ramp and (epoch, BatchSizes(((0, self._batch_size),)))
        self._current = self._steps_when_trained = None

    @property
    def batch_size(self) -> int | None:
        """The global batch size, or `None` with a `batch_sampler`.

        Set it on every rank, and the next batch has the new size. A checkpoint keeps the change.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            batches, sizes = instep.Batches(torch.arange(14), batch_size=2), []
            for batch in batches:
                sizes.append(len(batch.map(lambda x: x)))
                batches.batch_size *= 2
            job.print(sizes)  # prints: [2, 4, 8]
            ```
        """
        return self._batch_size or None

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        if self._source.kind == "batch_sampler":
            raise ArgumentError("batch_sampler decides the size of each part.\nChange that, and not batch_size.")
        if (size := self._checked_size(size)) != self._batch_size:
            epoch, batch = (
                (self._current[0], self._current[1] + 1) if self._current else (self.epoch, self._cursor.batch)
            )
            self._ramp, self._batch_size = (epoch, self._layout(epoch).sizes.changed(batch, size)), size

    @property
    def parts(self) -> int:
        """Into how many parts a batch is cut. Under `parts="auto"` it is the number that has been reached.

        Set it on every rank, and each batch that has not been run yet has so many. A checkpoint keeps the change. It
        cannot be changed with `bitwise=True`, a `batch_sampler` or a stream of shards.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            batches = instep.Batches(torch.arange(8), batch_size=8, parts=2)
            batches.parts = 4
            for batch in batches:
                job.print(batch.map(len))  # prints: [2, 2, 2, 2]
            ```
        """
        return self._parts.for_ranks(own_rank(self._process_group)[1])

    @parts.setter
    def parts(self, parts: int) -> None:
        if (parts := check_whole_number("parts", parts, least=1)) != self.parts:
            self._refuse_changing_parts("parts cannot be set", "Make a new instep.Batches.")
        self._parts.set(parts, self._batch_size or parts)

    def _refuse_changing_parts(self, what: str, fix: str) -> None:
        if self._is_bitwise:
            raise ArgumentError(f"{what} with bitwise=True, since the bits depend on the parts.\n{fix}")
        if self._source.depends_on_parts:
            source = "a stream of shards" if self._source.has_shards else "a batch_sampler"
            raise ArgumentError(f"{what} with {source}, since other parts would make other batches.\n{fix}")

    def __setattr__(self, name: str, value: object) -> None:
        # A subclass may have attributes of its own.
        if not name.startswith("_") and type(self) is Batches and not _is_settable(name):
            raise AttributeError(
                f"setting batches.{name} would have no effect.\nOnly batch_size, parts, epoch and step can be set. For "
                "other settings, make a new instep.Batches."
            )
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[Batch]:
        """Iterate over the rest of the epoch."""
        batches = self._rest_of_the_epoch()
        next(batches)  # a generator learns that it is dropped only once it has started
        return batches

    def _rest_of_the_epoch(self) -> Generator[Any, None, None]:
        cursor = self._cursor
        end_epoch = functools.partial(cursor.advance_to, cursor.epoch + 1, 0, cursor.step)
        try:
            yield None
        except GeneratorExit:  # as when `zip` has found another iterator empty
            if cursor.must_end_epoch:
                end_epoch()
            raise
        runtime.fault_tolerance.between_batches(self, may_be_alone=True)
        if cursor.must_end_epoch:
            cursor.end_epoch()
            return
        while True:  # again, if the script sets the position in mid-loop
            iteration, run = EpochIteration(cursor, self._known_length), runtime.run
            try:
                yield from self._iterate(iteration)
            finally:
                iteration.close(is_job_stopping=run.stopping is not None and run.stopping.is_known_to_all)
            if not iteration.is_outdated or cursor.must_end_epoch:
                break
        if iteration.is_outdated:
            cursor.end_epoch()

    def _iterate(self, iteration: EpochIteration) -> Iterator[Batch]:
        self._refuse_empty_epochs()
        following = iteration.first_batch
        while True:  # again, whenever the batch size or the parts have been set, or the ranks have changed
            layout = self._layout(iteration.epoch)
            context = self._context(layout, iteration)
            loaded = self._source.read(layout, following, iteration.set_epoch_length)
            with contextlib.closing(loaded), contextlib.suppress(RanksChangedError):
                for rank_batch, data in loaded if context.balance is None else context.balance.timed(loaded):
                    following = rank_batch.index + 1
                    self._source.keep_digest(iteration.epoch, rank_batch, (self.epoch, self._cursor.batch - 1))
                    yield from self._hand_out(Batch(RankParts(rank_batch, data, context)), iteration)
                    if iteration.is_outdated:
                        return
                    runtime.fault_tolerance.between_batches(self, may_be_alone=not iteration.has_used(rank_batch.index))
                    if self._is_outdated(layout):
                        self._move_shards(layout)
                        break
                else:
                    iteration.mark_exhausted(following)
                    return

    def _hand_out(self, batch: Batch, iteration: EpochIteration) -> Iterator[Batch]:
        """Yield one batch, and afterwards see whether the script has used it."""
        training, failures = runtime.counters.training, runtime.counters.failures
        self._current, self._steps_when_trained = (iteration.epoch, batch.index), None
        runtime.run.shared_rng.before_batch()
        state = runtime.state  # this may be closed at exit, when the module's names are gone
        state.in_bitwise_batch |= self._is_bitwise
        try:
            yield batch
        finally:
            self._current = None
            state.in_bitwise_batch &= not self._is_bitwise
        self._steps_when_trained = None
        if not iteration.is_outdated:
            if runtime.counters.training != training and runtime.counters.failures == failures:
                iteration.mark_used(batch.index)  # the script has trained in some other way
            self._source.stream.positions_at(self.epoch, self._cursor.batch)  # which forgets earlier ones

    def _mark_trained(self) -> None:
        self._steps_when_trained = runtime.counters.optimizer_steps

    def _awaits_a_step(self) -> bool:
        """Say whether no optimizer has stepped since the current batch was trained on. `instep.save` calls this."""
        return self._steps_when_trained == runtime.counters.optimizer_steps

    def _is_outdated(self, layout: EpochLayout) -> bool:
        can_change = self._ramp is not None or self._is_balanced or self._parts.has_changed
        may_be = can_change or layout.generation != runtime.fault_tolerance.generation
        return may_be and layout != self._layout(layout.epoch)

    def _move_shards(self, former: EpochLayout) -> None:
        """After `balance` has changed the assignment, let each shard go on from the state that its former rank has."""
        now = self._layout(former.epoch)
        is_reassigned = now.generation == former.generation and now.assignment != former.assignment
        if self._source.kind == "stream" and is_reassigned:
            runtime.fault_tolerance.repeat(
                "the move of a stream's shards", lambda: self._gather_positions("the stream")
            )

    def _gather_positions(self, name: str) -> None:
        """Give every rank the positions of all shards of a stream. Collective. `instep.save` calls this."""
        if self._source.kind == "stream":
            self._source.stream.gather_positions(self.epoch, self._cursor.batch, name)

    def _context(self, layout: EpochLayout, iteration: EpochIteration) -> BatchContext:
        facts = self._settings() | {"parts": layout.parts}
        if layout.assignment:
            facts["balance"] = f"{zlib.crc32(repr(layout.assignment).encode()):08x}"
            runtime.clock.record_assigned_parts(len(layout.own_part_numbers(layout.parts)))
        settings = ", ".join(f"{name}={value}" for name, value in facts.items())
        if self._is_bitwise:
            settings += f", bitwise with {conditions.describe_platform()}"
        group, source = self._process_group, self._source
        special_options = {
            "bitwise=True": self._is_bitwise,
            "balance=True": self._is_balanced,
            'parts="auto"': self._parts.is_auto,
            "--survive": runtime.fault_tolerance.may_move_parts,
        }
        return BatchContext(
            owner=self,
            title=f"epoch {iteration.epoch} ({settings})",
            rank=layout.rank,
            epoch=layout.epoch,
            generation=layout.generation,
            process_group=group,
            ranks=dist.get_process_group_ranks(group) if group else list(range(layout.world_size)),
            parts=layout.parts,
            has_fixed_parts=self._parts.is_fixed,
            has_auto_parts=self._parts.is_auto,
            present_parts=functools.partial(self._parts.for_ranks, layout.world_size),
            choose_parts=functools.partial(self._parts.choose, layout.world_size),
            batch_size=layout.sizes.of,
            options_that_fsdp_lacks=tuple(name for name, is_on in special_options.items() if is_on),
            device=self._device,
            pins_memory=self._pins_memory,
            mark_used=iteration.mark_used,
            mark_trained=self._mark_trained,
            step_of=iteration.step_of,
            read_again=functools.partial(self._read_again, layout.sizes, iteration),
            count_in=self._count,
            has_indices=source.kind != "stream",
            is_bitwise=self._is_bitwise,
            checks_purity=self._checks_purity,
            balance=self._balancer,
            can_move=lambda: source.kind != "stream" or source.stream.can_move(layout),
        )

    def _read_again(
        self, sizes: BatchSizes, iteration: EpochIteration, index: int
    ) -> tuple[RankBatch, list[Any], BatchContext]:
        layout = self._layout(iteration.epoch)._replace(sizes=sizes)
        with contextlib.closing(self._source.read(layout, index, lambda _: None)) as loaded:
            return *next(loaded), self._context(layout, iteration)

    def _settings(self) -> dict[str, Any]:
        """Return all that the meaning of a position in an epoch depends on."""
        source = self._source
        size = None if source.kind == "stream" else len(source.dataset)
        values = size, self._batch_size, source.shuffle, self._drop_last, self._seed
        settings: dict[str, Any] = dict(zip(saved_state.SETTINGS, values, strict=True))
        if source.kind != "dataset":
            settings["source"] = source.kind
        if source.depends_on_parts:
            settings["parts"] = self._layout(0).parts
        return settings

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data, which loads on any number of ranks. Not collective.

        Usually you pass the batches to `instep.save`, which calls this. For a stream of shards you must, since this has
        only the positions of this rank's shards.

        Returns:
            A dict with `version`, which is 2, and `epoch`, `batch`, `step`, `dataset_size`, `batch_size`, `shuffle`,
            `drop_last` and `seed`. It may also have `source`, `parts`, `set_parts`, `auto_parts`, `places`, `digest`,
            `sizes` or `threads`. Version 1 has none of those, and no `step`.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            batches = instep.Batches(torch.arange(8), batch_size=4)
            next(iter(batches)).map(len)  # run one batch
            resumed = instep.Batches(torch.arange(8), batch_size=4)
            resumed.load_state_dict(batches.state_dict())
            for batch in resumed:
                job.print(batch.map(lambda x: x))  # prints: tensor([4, 5, 6, 7])
            ```
        """
        state = {"version": 2, "epoch": self.epoch, "batch": self._cursor.batch, **self._settings()}
        if self._cursor.step is not None:
            state["step"] = self._cursor.step
        if self._is_bitwise:
            state["threads"] = torch.get_num_threads()
        if self._ramp is not None:
            state["sizes"] = [list(change) for change in self._layout(self.epoch).sizes.changes]
        return state | self._parts.state() | self._source.state_at(self.epoch, self._cursor.batch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position, so that the next loop goes on from there. Call it on every rank.

        Args:
            state: What `state_dict` has returned, on any number of ranks.

        Raises:
            ValueError: The state is from mid-epoch, and was saved with another length of the dataset, or another
                `batch_size`, `shuffle`, `drop_last` or `seed`.
        """
        saved_state.check_format(state)
        if self._is_bitwise and (threads := state.get("threads")) not in (None, torch.get_num_threads()):
            conditions.refuse(f"the run began with {threads} CPU threads", f"Set OMP_NUM_THREADS={threads}.")
        epoch, kind = state["epoch"], self._source.kind
        own: dict[str, Any] = {"source": "dataset", **self._settings()}
        own |= {} if self._chose_seed else {"seed": state["seed"]}
        own |= {"drop_last": state["drop_last"]} if kind == "stream" else {}  # which moves no shard's position
        own |= {"batch_size": state["batch_size"]} if "sizes" in state else {}
        saved_state.check_same_settings(state, own)

        step, is_at_end = saved_state.step_of(state), saved_state.is_at_end(state)
        self._seed, self._batch_size = own["seed"], own["batch_size"]
        self._ramp = (epoch, saved_state.batch_sizes_of(state)) if "sizes" in state else None
        self._current = self._steps_when_trained = None
        self._source.load_state(state)
        if not self._source.depends_on_parts and not self._is_bitwise:
            self._parts.load_state(state, self._batch_size)
        if is_at_end and kind != "dataset":
            self._cursor.jump_to(epoch + 1, 0, step)
        else:
            batch = int(self._known_length(epoch)) if is_at_end else state["batch"]
            self._cursor.jump_to(epoch, batch, step, is_at_end)


def _is_settable(name: str) -> bool:
    return getattr(getattr(Batches, name, None), "fset", None) is not None


Batches.__module__ = "instep"

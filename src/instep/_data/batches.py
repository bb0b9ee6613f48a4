"""Batches that are the same on any number of ranks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from instep._data import arguments, digests, sampler_order, saved_state
from instep._data.cursor import Cursor, Walk, known
from instep._data.layout import BatchSizes, EpochLayout
from instep._data.loader import Loaders
from instep._data.seeds import default_seed
from instep._data.stream_reader import is_read_whole
from instep._data.streams import Loaded, Streams
from instep._engine.collectives.checked import gather_lists
from instep._engine.fault_tolerance import RanksChangedError
from instep._engine.hooks.install import watch_batches
from instep._engine.runtime import check_group, group_of, own_rank, runtime
from instep._parts.balance import Balance
from instep._parts.batch import Batch, BatchContext
from instep._parts.bitwise import conditions
from instep._parts.metrics import watch_torchmetrics
from instep._parts.part import RankBatch
from instep._parts.purity.compiled import watch_compiled_graphs
from instep._tensors.serialization import weights_only
from instep._utils.argument_checks import whole_number
from instep._utils.errors import ArgumentError, ArgumentTypeError, RefusalError


class Batches:
    """Cuts each global batch into parts, whose samples and random numbers do not depend on the ranks.

    Args:
        dataset: One with a length and indices; or a function `(index, count)` that opens one of `parts` shares of a
            stream; or an `IterableDataset`, which every rank reads whole.
        batch_size: The samples of a batch, on all ranks together.
        parts: Into how many a batch is cut. By default there is one for each rank, and the run depends on their number.
        shuffle: Whether each epoch has an order of its own.
        seed: By default each `Batches` has its own, which follows from `instep.init`'s.
        drop_last: Whether to leave out a short last batch.
        process_group: The ranks that share the batches, which are those that share the models.
        sampler: Gives the order of the samples, for all ranks together.
        batch_sampler: Gives the samples of one part after another, in place of `batch_size`.
        count: Counts the tokens in a part's data. Weights then go by them, and not by samples.
        device: To which each part is moved, without blocking, when its turn comes.
        bitwise: Whether `batch.backward` gives the same bits on any number of ranks. It needs `parts`.
        balance: Whether faster ranks take more of the parts. It needs `parts`.
        check_purity: Whether to watch some passes of each function, and refuse one that is impure or returns no mean.
        options: The DataLoader's, for workers, collating and pinning.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        parts: int | None = None,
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
        self._dataset, self._sampler, self._batch_sampler = dataset, sampler, batch_sampler
        self._count = arguments.checked_count(count)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._kind = arguments.kind_of_source(
            dataset, batch_size, shuffle, sampler=sampler, batch_sampler=batch_sampler
        )
        self._parts = None if parts is None else whole_number("parts", parts, least=1)
        self._is_bitwise = arguments.needing_parts("bitwise", bitwise, parts)
        self._is_balanced = arguments.needing_parts("balance", balance, parts)
        self._checks_purity = arguments.checked_flag("check_purity", check_purity)
        self._balance: Balance | None = None
        if bitwise:
            conditions.check_threads()
        self._process_group = check_group(process_group)
        self._batch_size = 0 if batch_sampler is not None else self._checked_size(batch_size)
        self._ramp: tuple[int, BatchSizes] | None = (
            None  # the last epoch in which the batch size was set, with its sizes
        )
        self._seed = default_seed(self._process_group) if seed is None else whole_number("seed", seed, least=0)
        self._chose_seed = seed is not None
        self._drawing = sampler_order.Drawing(batch_sampler if sampler is None else sampler)
        self._digests: dict[tuple[int, int], int] = {}  # of a sampler's latest batches, by epoch and index
        self._loaded_digest: dict[tuple[int, int], int] = {}  # that of a state, until the sampler has been held to it
        self._updates_at_training: int | None = None  # while a loop is at a batch that it has trained on, or left there
        self._loaders, self._cursor = Loaders(dataset, options), Cursor()
        self._streams = Streams(dataset, self._loaders, functools.partial(group_of, self._process_group))
        weakref.finalize(self, self._streams.forget)  # this ends the workers of a pass that was broken off
        self._given: tuple[int, int] | None = None  # the epoch and the batch that a loop is at
        self._device = arguments.checked_device(device)
        self._refuse_empty_epochs()
        watch_batches()
        watch_torchmetrics()
        runtime.fault_tolerance.add_batches(self)
        if check_purity:
            watch_compiled_graphs()

    def _checked_size(self, batch_size: Any) -> int:
        size = whole_number("batch_size", batch_size, least=1)
        if self._parts is not None and self._parts > size:
            raise ArgumentError(f"parts is {self._parts}, but a batch has {size} samples.\nPass fewer parts.")
        shares = self._parts or runtime.fault_tolerance.default_parts or own_rank(self._process_group)[1]
        if self._kind == "stream" and not is_read_whole(self._dataset) and shares > size:
            raise ArgumentError(
                f"batch_size is {size}, but each of the {shares} ranks reads a share of the stream, so some "
                f"would never be read.\nPass a larger batch_size, or parts={size}."
            )
        return size

    def _layout(self, epoch: int) -> EpochLayout:
        sizes = self._ramp[1] if self._ramp and self._ramp[0] == epoch else BatchSizes(((0, self._batch_size),))
        rank, ranks = own_rank(self._process_group)
        parts = self._parts or runtime.fault_tolerance.default_parts or ranks
        generation, balance = runtime.fault_tolerance.generation, self._balance
        if self._is_balanced and (balance is None or balance.serves != (ranks, generation)):
            balance = self._balance = Balance(parts, ranks, generation) if 1 < ranks < parts else None
        assignment = () if balance is None else balance.deal_in(epoch)
        return EpochLayout(self._seed, epoch, sizes, self._drop_last, parts, rank, ranks, generation, assignment)

    def _known_length(self, epoch: int) -> float:
        """Count the epoch's batches. That is infinite where only going through it can tell."""
        if self._kind != "dataset":
            return math.inf
        return self._layout(epoch).sizes.batches_for(len(self._dataset), self._drop_last)

    def _refuse_empty_epochs(self) -> None:
        if not self._known_length(self.epoch):
            raise ArgumentError(
                f"the dataset has {len(self._dataset)} samples, which make no batch of {self._batch_size}.\n"
                "Pass more samples, or leave out drop_last."
            )

    def __len__(self) -> int:
        """Count the batches of the present epoch."""
        layout = self._layout(self.epoch)
        if self._kind == "stream":
            raise ArgumentTypeError("the batches of a stream have no length.\nCount your steps instead.")
        if self._kind != "batch_sampler":
            samples = len(self._dataset if self._sampler is None else self._sampler)
            return layout.sizes.batches_for(samples, self._drop_last)
        return BatchSizes(((0, layout.parts),)).batches_for(len(self._batch_sampler), self._drop_last)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def step(self) -> int:
        """The batches that have been used or passed over, in all epochs."""
        return known(self._cursor.step)

    @step.setter
    def step(self, step: int) -> None:
        cursor = self._cursor
        cursor.jump(cursor.epoch, cursor.batch, whole_number("step", step, least=0), cursor.owes_end)

    @property
    def epoch(self) -> int:
        """The epochs that have ended. Set it to go to the start of one."""
        return self._cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        epoch, step = whole_number("epoch", epoch, least=0), self._cursor.step
        if step == 0 and self._kind == "dataset":  # a resume by hand, in place of a state
            step = epoch * len(self)
        self._cursor.jump(epoch, 0, step)
        self._ramp = self._ramp and (epoch, BatchSizes(((0, self._batch_size),)))
        self._given = self._updates_at_training = None

    @property
    def batch_size(self) -> int | None:
        """The samples of a batch. Set it on every rank, and the next batch has the new size."""
        return self._batch_size or None

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        if self._kind == "batch_sampler":
            raise ArgumentError("batch_sampler decides the size of each part.\nChange that, and not batch_size.")
        if (size := self._checked_size(size)) != self._batch_size:
            epoch, batch = (self._given[0], self._given[1] + 1) if self._given else (self.epoch, self._cursor.batch)
            self._ramp, self._batch_size = (epoch, self._layout(epoch).sizes.changed(batch, size)), size

    def __iter__(self) -> Iterator[Batch]:
        """Go through the rest of the epoch."""
        batches = self._batches()
        next(batches)  # so that it learns when it is dropped
        return batches

    def _batches(self) -> Generator[Any, None, None]:
        cursor = self._cursor
        ends_epoch = functools.partial(cursor.move_on, cursor.epoch + 1, 0, cursor.step)
        try:
            yield None
        except GeneratorExit:  # as when `zip` has found another's pass empty
            if cursor.owes_end:
                ends_epoch()
            raise
        runtime.fault_tolerance.between_batches(self, may_be_alone=True)
        if cursor.owes_end:
            cursor.end_epoch()
            return
        while True:
            with contextlib.closing(Walk(cursor, self._known_length)) as walk:
                yield from self._follow(walk)
            if not walk.is_outdated or cursor.owes_end:
                break
        if walk.is_outdated:
            cursor.end_epoch()

    def _follow(self, walk: Walk) -> Iterator[Batch]:
        self._refuse_empty_epochs()
        following = walk.first
        while True:  # again, whenever the batch size has been set, or the ranks have changed
            source = self._source(layout := self._layout(walk.epoch), walk)
            loaded = self._loaded(layout, following, walk)
            with contextlib.closing(loaded), contextlib.suppress(RanksChangedError):
                for rank_batch, data in loaded if source.balance is None else source.balance.timed(loaded):
                    following = rank_batch.index + 1
                    self._note_digest(walk.epoch, rank_batch)
                    yield from self._give(Batch(rank_batch, data, source), walk)
                    if walk.is_outdated:
                        return
                    runtime.fault_tolerance.between_batches(self, may_be_alone=not walk.has_used(rank_batch.index))
                    if self._is_cut_otherwise(layout):
                        self._hand_over_shares(layout)
                        break
                else:
                    walk.note_exhausted(following)
                    return

    def _give(self, batch: Batch, walk: Walk) -> Iterator[Batch]:
        activity, failures = runtime.counters.training, runtime.counters.failures
        self._given, self._updates_at_training = (walk.epoch, batch.index), None
        runtime.run.draws.note_batch()
        state = runtime.state  # this may be closed at exit, when the module's names are gone
        state.in_bitwise_batch |= self._is_bitwise
        try:
            yield batch
        finally:
            self._given = None
            state.in_bitwise_batch &= not self._is_bitwise
        self._updates_at_training = None
        if not walk.is_outdated:
            if runtime.counters.training != activity and runtime.counters.failures == failures:
                walk.note_used(batch.index)  # the script has trained in some other way
            self._streams.places_at(self.epoch, self._cursor.batch)

    def _note_trained(self) -> None:
        self._updates_at_training = runtime.counters.optimizer_steps

    def _awaits_a_step(self) -> bool:
        """Say whether no optimizer has stepped since the current batch was trained on. `instep.save` calls this."""
        return self._updates_at_training == runtime.counters.optimizer_steps

    def _is_cut_otherwise(self, layout: EpochLayout) -> bool:
        may_be = self._ramp is not None or self._is_balanced or layout.generation != runtime.fault_tolerance.generation
        return may_be and layout != self._layout(layout.epoch)

    def _hand_over_shares(self, former: EpochLayout) -> None:
        """After a new deal, a share goes on from the state that its former rank has."""
        now = self._layout(former.epoch)
        if self._kind == "stream" and now.generation == former.generation and now.assignment != former.assignment:
            runtime.fault_tolerance.repeat("the move of a stream's shares", lambda: self._gather_places("the stream"))

    def _source(self, layout: EpochLayout, walk: Walk) -> BatchContext:
        facts = self._settings() | {"parts": layout.parts}
        if layout.assignment:
            facts["balance"] = f"{zlib.crc32(repr(layout.assignment).encode()):08x}"
            runtime.clock.note_dealt(len(layout.own_parts_of(layout.parts)))
        settings = ", ".join(f"{name}={value}" for name, value in facts.items())
        if self._is_bitwise:
            settings += f", bitwise with {conditions.describe()}"
        return BatchContext(
            owner=self,
            title=f"epoch {walk.epoch} ({settings})",
            rank=layout.rank,
            epoch=layout.epoch,
            generation=layout.generation,
            process_group=self._process_group,
            ranks=dist.get_process_group_ranks(group) if (group := self._process_group) else list(range(layout.ranks)),
            has_fixed_parts=bool(self._parts or runtime.fault_tolerance.default_parts),
            device=self._device,
            note_used=walk.note_used,
            note_trained=self._note_trained,
            step_of=walk.step_of,
            read_again=functools.partial(self._read_again, layout.sizes, walk),
            count_in=self._count,
            has_indices=self._kind != "stream",
            is_bitwise=self._is_bitwise,
            checks_purity=self._checks_purity,
            balance=self._balance,
            can_move=lambda: self._kind != "stream" or self._streams.can_move(layout),
        )

    def _read_again(self, sizes: BatchSizes, walk: Walk, index: int) -> tuple[RankBatch, list[Any], BatchContext]:
        layout = self._layout(walk.epoch)._replace(sizes=sizes)
        with contextlib.closing(self._loaded(layout, index, walk)) as loaded:
            return *next(loaded), self._source(layout, walk)

    def _loaded(self, layout: EpochLayout, first: int, walk: Walk) -> Generator[Loaded, None, None]:
        if self._kind == "stream":
            yield from self._streams.batches(layout, first)
            return
        rank_batches, for_loader, ahead = itertools.tee(self._portions(layout, first), 3)
        with self._loaders.reading(part for rank_batch in for_loader for part in rank_batch.parts) as take:
            for rank_batch, following in itertools.zip_longest(rank_batches, itertools.islice(ahead, 1, None)):
                walk.note_end(rank_batch.index + 1 if following is None else None)
                yield rank_batch, take(len(rank_batch.parts))

    def _portions(self, layout: EpochLayout, first: int) -> Iterator[RankBatch]:
        if self._kind == "dataset":
            return layout.of_dataset(len(self._dataset), self._shuffle, first)
        cut = layout.of_sampler if self._kind == "sampler" else layout.of_batch_sampler
        expected = self._loaded_digest.get((layout.epoch, first - 1))
        rank_batches = cut(self._drawing.drawn(layout.seed, layout.epoch), first - (expected is not None))
        if expected is not None and next((rank_batch.digest for rank_batch in rank_batches), None) != expected:
            raise RefusalError(
                f"the {self._kind} gives other samples than before the resume, so samples would be lost or repeated.\n"
                f"{digests.SEED_IT} If it has changed on purpose, set batches.epoch, to begin an epoch afresh."
            )
        self._loaded_digest = {}
        return rank_batches

    def _note_digest(self, epoch: int, rank_batch: RankBatch) -> None:
        """Keep those of this batch and of the one before the cursor. With replacement, no order loses a sample."""
        if self._kind.endswith("sampler") and not sampler_order.draws_with_replacement(self._drawing.sampler):
            last = self.epoch, self._cursor.batch - 1
            self._digests = {key: value for key, value in self._digests.items() if key == last}
            self._digests[epoch, rank_batch.index] = rank_batch.digest

    def _settings(self) -> dict[str, Any]:
        """Give all that a place in an epoch depends on."""
        size = None if self._kind == "stream" else len(self._dataset)
        settings: dict[str, Any] = dict(
            zip(saved_state.SETTINGS, (size, self._batch_size, self._shuffle, self._drop_last, self._seed), strict=True)
        )
        if self._kind != "dataset":
            settings["source"] = self._kind
        if self._kind == "batch_sampler" or (self._kind == "stream" and not is_read_whole(self._dataset)):
            settings["parts"] = self._layout(0).parts
        return settings

    def state_dict(self) -> dict[str, Any]:
        """Give the place, which loads on any number of ranks. Of a stream's shares it has this rank's own."""
        state = {"version": 2, "epoch": self.epoch, "batch": self._cursor.batch, **self._settings()}
        if self._cursor.step is not None:
            state["step"] = self._cursor.step
        if (digest := self._digests.get((self.epoch, self._cursor.batch - 1))) is not None:
            state["digest"] = digest
        if self._is_bitwise:
            state["threads"] = torch.get_num_threads()
        if self._ramp is not None:
            state["sizes"] = [list(change) for change in self._layout(self.epoch).sizes.changes]
        if self._kind == "stream":
            state["places"] = dict(sorted(self._streams.places_at(self.epoch, self._cursor.batch).items()))
        return state

    def _gather_places(self, name: str) -> None:
        """Give every rank the positions of all shards of a stream. Collective. `instep.save` calls this."""
        if self._kind == "stream":
            own = weights_only.encode(self._streams.places_at(self.epoch, self._cursor.batch), name)
            for places, recipe in gather_lists(group_of(self._process_group), [own], "instep.save"):
                self._streams.learn_places(self.epoch, self._cursor.batch, weights_only.decode(places, recipe))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved_state.check_form(state)
        if self._is_bitwise and (threads := state.get("threads")) not in (None, torch.get_num_threads()):
            conditions.refuse(f"the run began with {threads} CPU threads", f"Set OMP_NUM_THREADS={threads}.")
        epoch = state["epoch"]
        own: dict[str, Any] = {"source": "dataset", **self._settings()}
        own |= {} if self._chose_seed else {"seed": state["seed"]}
        own |= {"drop_last": state["drop_last"]} if self._kind == "stream" else {}  # which moves no share's place
        own |= {"batch_size": state["batch_size"]} if "sizes" in state else {}
        saved_state.refuse_other_settings(state, own)
        step, is_at_end = saved_state.step(state), saved_state.is_at_end(state)
        self._seed, self._batch_size, self._given = own["seed"], own["batch_size"], None
        self._ramp = (epoch, saved_state.sizes(state)) if "sizes" in state else None
        self._digests = {(epoch, state["batch"] - 1): state["digest"]} if "digest" in state else {}
        self._loaded_digest, self._updates_at_training = dict(self._digests), None
        self._streams.forget()
        self._streams.add_places(epoch, state.get("places", {}))
        if is_at_end and self._kind != "dataset":
            self._cursor.jump(epoch + 1, 0, step)
        else:
            self._cursor.jump(epoch, int(self._known_length(epoch)) if is_at_end else state["batch"], step, is_at_end)


Batches.__module__ = "instep"

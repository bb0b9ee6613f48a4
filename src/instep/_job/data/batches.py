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

from instep._api import check_group, group_of
from instep._base.argument_checks import whole_number
from instep._base.errors import ArgumentError, ArgumentTypeError, RefusalError
from instep._job.checkpoint import plain
from instep._job.collectives.objects import gathered
from instep._job.data import arguments, digests, drawing, saved_state
from instep._job.data.balance import Balance
from instep._job.data.batch import Batch, Source
from instep._job.data.cursor import Cursor, Walk, known
from instep._job.data.cutting import Pass, Portion, Sizes
from instep._job.data.metrics import watch_torchmetrics
from instep._job.data.part_loader import Loaders
from instep._job.data.seeds import default_seed
from instep._job.data.stream_reader import is_read_whole
from instep._job.data.streams import Loaded, Streams
from instep._job.job import own_rank
from instep._purity import watch_compiled_graphs
from instep._runtime import RanksChangedError, bitwise_conditions, runtime, watch_batches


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
            bitwise_conditions.check_threads()
        self._process_group = check_group(process_group)
        self._batch_size = 0 if batch_sampler is not None else self._checked_size(batch_size)
        self._ramp: tuple[int, Sizes] | None = None  # the last epoch in which the batch size was set, with its sizes
        self._seed = default_seed(self._process_group) if seed is None else whole_number("seed", seed, least=0)
        self._chose_seed = seed is not None
        self._drawing = drawing.Drawing(batch_sampler if sampler is None else sampler)
        self._digests: dict[tuple[int, int], int] = {}  # of a sampler's latest batches, by epoch and index
        self._loaded_digest: dict[tuple[int, int], int] = {}  # that of a state, until the sampler has been held to it
        self._updates_at_training: int | None = None  # while a loop is at a batch that it has trained on, or left there
        self._loaders, self._cursor = Loaders(dataset, options), Cursor()
        self._streams = Streams(dataset, self._loaders, functools.partial(group_of, self._process_group))
        weakref.finalize(self, self._streams.forget)  # this ends the workers of a pass that was broken off
        self._given: tuple[int, int] | None = None  # the epoch and the batch that a loop is at
        self._device = arguments.checked_device(device)
        self._refuse_empty_epochs()
        watch_batches(runtime)
        watch_torchmetrics()
        runtime.guard.add_batches(self)
        if check_purity:
            watch_compiled_graphs()

    def _checked_size(self, batch_size: Any) -> int:
        size = whole_number("batch_size", batch_size, least=1)
        if self._parts is not None and self._parts > size:
            raise ArgumentError(f"parts is {self._parts}, but a batch has {size} samples.\nPass fewer parts.")
        shares = self._parts or runtime.guard.default_parts or own_rank(self._process_group)[1]
        if self._kind == "stream" and not is_read_whole(self._dataset) and shares > size:
            raise ArgumentError(
                f"batch_size is {size}, but each of the {shares} ranks reads a share of the stream, so some "
                f"would never be read.\nPass a larger batch_size, or parts={size}."
            )
        return size

    def _cutting(self, epoch: int) -> Pass:
        sizes = self._ramp[1] if self._ramp and self._ramp[0] == epoch else Sizes(((0, self._batch_size),))
        rank, ranks = own_rank(self._process_group)
        parts = self._parts or runtime.guard.default_parts or ranks
        generation, balance = runtime.guard.generation, self._balance
        if self._is_balanced and (balance is None or balance.serves != (ranks, generation)):
            balance = self._balance = Balance(parts, ranks, generation) if 1 < ranks < parts else None
        deal = () if balance is None else balance.deal_in(epoch)
        return Pass(self._seed, epoch, sizes, self._drop_last, parts, rank, ranks, generation, deal)

    def _known_length(self, epoch: int) -> float:
        """Count the epoch's batches. That is infinite where only going through it can tell."""
        if self._kind != "dataset":
            return math.inf
        return self._cutting(epoch).sizes.batches_for(len(self._dataset), self._drop_last)

    def _refuse_empty_epochs(self) -> None:
        if not self._known_length(self.epoch):
            raise ArgumentError(
                f"the dataset has {len(self._dataset)} samples, which make no batch of {self._batch_size}.\n"
                "Pass more samples, or leave out drop_last."
            )

    def __len__(self) -> int:
        """Count the batches of the present epoch."""
        cutting = self._cutting(self.epoch)
        if self._kind == "stream":
            raise ArgumentTypeError("the batches of a stream have no length.\nCount your steps instead.")
        if self._kind != "batch_sampler":
            samples = len(self._dataset if self._sampler is None else self._sampler)
            return cutting.sizes.batches_for(samples, self._drop_last)
        return Sizes(((0, cutting.parts),)).batches_for(len(self._batch_sampler), self._drop_last)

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
        self._ramp = self._ramp and (epoch, Sizes(((0, self._batch_size),)))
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
            self._ramp, self._batch_size = (epoch, self._cutting(epoch).sizes.changed(batch, size)), size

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
        runtime.guard.between_batches(self, may_be_alone=True)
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
            source = self._source(self._cutting(walk.epoch), walk)
            loaded = self._loaded(source.cutting, following, walk)
            with contextlib.closing(loaded), contextlib.suppress(RanksChangedError):
                for portion, data in loaded if source.balance is None else source.balance.timed(loaded):
                    following = portion.index + 1
                    self._note_digest(walk.epoch, portion)
                    yield from self._give(Batch(portion, data, source), walk)
                    if walk.is_outdated:
                        return
                    runtime.guard.between_batches(self, may_be_alone=not walk.has_used(portion.index))
                    if self._is_cut_otherwise(source.cutting):
                        self._hand_over_shares(source.cutting)
                        break
                else:
                    walk.note_exhausted(following)
                    return

    def _give(self, batch: Batch, walk: Walk) -> Iterator[Batch]:
        activity, failures = runtime.passes.activity, runtime.passes.failures
        self._given, self._updates_at_training = (walk.epoch, batch.index), None
        runtime.run.draws.note_batch()
        parts = runtime.parts  # this may be closed at exit, when the module's names are gone
        parts.expect_bitwise(self._is_bitwise or parts.are_bitwise)
        try:
            yield batch
        finally:
            self._given = None
            parts.expect_bitwise(parts.are_bitwise and not self._is_bitwise)
        self._updates_at_training = None
        if not walk.is_outdated:
            if runtime.passes.activity != activity and runtime.passes.failures == failures:
                walk.note_used(batch.index)  # the script has trained in some other way
            self._streams.places_at(self.epoch, self._cursor.batch)

    def _note_trained(self) -> None:
        self._updates_at_training = runtime.passes.updates

    def _awaits_a_step(self) -> bool:
        """Say whether no optimizer has stepped since the batch that the script is at was trained on."""
        return self._updates_at_training == runtime.passes.updates

    def _is_cut_otherwise(self, cutting: Pass) -> bool:
        may_be = self._ramp is not None or self._is_balanced or cutting.generation != runtime.guard.generation
        return may_be and cutting != self._cutting(cutting.epoch)

    def _hand_over_shares(self, former: Pass) -> None:
        """After a new deal, a share goes on from the state that its former rank has."""
        now = self._cutting(former.epoch)
        if self._kind == "stream" and now.generation == former.generation and now.deal != former.deal:
            runtime.guard.repeat("the move of a stream's shares", lambda: self._gather_places("the stream"))

    def _source(self, cutting: Pass, walk: Walk) -> Source:
        facts = self._settings() | {"parts": cutting.parts}
        if cutting.deal:
            facts["balance"] = f"{zlib.crc32(repr(cutting.deal).encode()):08x}"
            runtime.clock.note_dealt(len(cutting.own_of(cutting.parts)))
        settings = ", ".join(f"{name}={value}" for name, value in facts.items())
        if self._is_bitwise:
            settings += f", bitwise with {bitwise_conditions.describe()}"
        return Source(
            owner=self,
            title=f"epoch {walk.epoch} ({settings})",
            cutting=cutting,
            process_group=self._process_group,
            ranks=dist.get_process_group_ranks(group) if (group := self._process_group) else list(range(cutting.ranks)),
            has_fixed_parts=bool(self._parts or runtime.guard.default_parts),
            device=self._device,
            note_used=walk.note_used,
            note_trained=self._note_trained,
            step_of=walk.step_of,
            read_again=functools.partial(self._read_again, cutting.sizes, walk),
            count_in=self._count,
            has_indices=self._kind != "stream",
            is_bitwise=self._is_bitwise,
            checks_purity=self._checks_purity,
            balance=self._balance,
            can_move=lambda: self._kind != "stream" or self._streams.can_move(cutting),
        )

    def _read_again(self, sizes: Sizes, walk: Walk, index: int) -> tuple[Portion, list[Any], Source]:
        cutting = self._cutting(walk.epoch)._replace(sizes=sizes)
        with contextlib.closing(self._loaded(cutting, index, walk)) as loaded:
            return *next(loaded), self._source(cutting, walk)

    def _loaded(self, cutting: Pass, first: int, walk: Walk) -> Generator[Loaded, None, None]:
        if self._kind == "stream":
            yield from self._streams.batches(cutting, first)
            return
        portions, for_loader, ahead = itertools.tee(self._portions(cutting, first), 3)
        with self._loaders.reading(part for portion in for_loader for part in portion.parts) as take:
            for portion, following in itertools.zip_longest(portions, itertools.islice(ahead, 1, None)):
                walk.note_end(portion.index + 1 if following is None else None)
                yield portion, take(len(portion.parts))

    def _portions(self, cutting: Pass, first: int) -> Iterator[Portion]:
        if self._kind == "dataset":
            return cutting.of_dataset(len(self._dataset), self._shuffle, first)
        cut = cutting.of_sampler if self._kind == "sampler" else cutting.of_batch_sampler
        expected = self._loaded_digest.get((cutting.epoch, first - 1))
        portions = cut(self._drawing.drawn(cutting.seed, cutting.epoch), first - (expected is not None))
        if expected is not None and next((portion.digest for portion in portions), None) != expected:
            raise RefusalError(
                f"the {self._kind} gives other samples than before the resume, so samples would be lost or repeated.\n"
                f"{digests.SEED_IT} If it has changed on purpose, set batches.epoch, to begin an epoch afresh."
            )
        self._loaded_digest = {}
        return portions

    def _note_digest(self, epoch: int, portion: Portion) -> None:
        """Keep those of this batch and of the one before the cursor. With replacement, no order loses a sample."""
        if self._kind.endswith("sampler") and not drawing.draws_with_replacement(self._drawing.sampler):
            last = self.epoch, self._cursor.batch - 1
            self._digests = {key: value for key, value in self._digests.items() if key == last}
            self._digests[epoch, portion.index] = portion.digest

    def _settings(self) -> dict[str, Any]:
        """Give all that a place in an epoch depends on."""
        size = None if self._kind == "stream" else len(self._dataset)
        settings: dict[str, Any] = dict(
            zip(saved_state.SETTINGS, (size, self._batch_size, self._shuffle, self._drop_last, self._seed), strict=True)
        )
        if self._kind != "dataset":
            settings["source"] = self._kind
        if self._kind == "batch_sampler" or (self._kind == "stream" and not is_read_whole(self._dataset)):
            settings["parts"] = self._cutting(0).parts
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
            state["sizes"] = [list(change) for change in self._cutting(self.epoch).sizes.changes]
        if self._kind == "stream":
            state["places"] = dict(sorted(self._streams.places_at(self.epoch, self._cursor.batch).items()))
        return state

    def _gather_places(self, name: str) -> None:
        """Give every rank the places of all shares, as `instep.save` needs them. Collective."""
        if self._kind == "stream":
            own = plain.encode(self._streams.places_at(self.epoch, self._cursor.batch), name)
            for places, recipe in gathered([own], self._process_group, "instep.save"):
                self._streams.learn_places(self.epoch, self._cursor.batch, plain.decode(places, recipe, None))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved_state.check_form(state)
        if self._is_bitwise and (threads := state.get("threads")) not in (None, torch.get_num_threads()):
            bitwise_conditions.refuse(f"the run began with {threads} CPU threads", f"Set OMP_NUM_THREADS={threads}.")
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

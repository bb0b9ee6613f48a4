"""`Batches(parts="auto")`: when a part runs out of memory, all ranks cut the batch into more, and run it again."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import re
import traceback
from collections.abc import Callable, Iterator, Sequence

import torch

from instep._engine import shared_errors
from instep._engine.collectives.checked import gather_numbers
from instep._engine.runtime import group_of, runtime
from instep._parts.rank_parts import RankParts
from instep._parts.rollback import Rollback
from instep._utils.errors import InstepError, first_line

# Only the caching allocators raise `torch.OutOfMemoryError`. The CPU's, cuBLAS and cuDNN say it in their own words.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|STATUS_ALLOC_FAILED")
_ONE_SAMPLE_IS_TOO_MUCH = """batch {batch} ran out of memory with one sample in each part, so more parts cannot help.
Use shorter samples, mixed precision, activation checkpointing or a sharded model. If this is batch.map with gradients,
pass recompute=True, since it otherwise keeps the activations of all parts."""
_OTHER_DATA = """batch {batch} ran out of memory in a second pass, and cannot be cut again: its loading
draws random numbers, so other parts would have other data than the first pass saw.
Set batches.parts = {parts} before the loop."""


class _PartOutOfMemoryError(Exception):
    """The other ranks know by this class that the pass will be run again."""


class DoesNotFitError(InstepError, torch.OutOfMemoryError):
    """A batch has run out of memory, and cannot be cut any further."""


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether memory has run out, also if other code has wrapped that error by `raise ... from`."""
    return any(map(_says_out_of_memory, _with_causes(error)))


def _with_causes(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not isinstance(error, InstepError) and error not in chain:
        chain.append(error)
        error = error.__cause__
    return chain


def _says_out_of_memory(error: BaseException) -> bool:
    is_in_its_text = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    return is_in_its_text or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextlib.contextmanager
def catching_out_of_memory() -> Iterator[None]:
    """Surround a rank's parts. Telling the other ranks of an error may take memory, so this frees the failed part's."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        for each in _with_causes(error):
            traceback.clear_frames(each.__traceback__)
        raise _PartOutOfMemoryError(first_line(error)) from error


def retrying(run_pass: Callable[[], None], batches: Sequence[RankParts]) -> Callable[[], None]:
    """Return a function that runs the pass, and again in twice as many parts until no rank runs out of memory."""
    # These are read now, since after the loss of a rank the others may have got to different numbers.
    later = max(each.context.present_parts() for each in batches)
    first = max(each.context.parts if each.passes else each.context.present_parts() for each in batches)
    return functools.partial(_run_until_it_fits, run_pass, batches, first, later)


def _run_until_it_fits(run_pass: Callable[[], None], batches: Sequence[RankParts], first: int, later: int) -> None:
    has_been_cut_otherwise = [each for each in batches if each.passes and each.context.parts != first]
    if has_been_cut_otherwise and _would_load_other_data(has_been_cut_otherwise):  # it is zipped with a finer one
        raise DoesNotFitError(_OTHER_DATA.format(batch=batches[0].index, parts=first))
    parts, rollback = first, Rollback(runtime.replicas())
    while True:
        for each in batches:
            each.cut_into(parts, later)
        try:
            with shared_errors.with_original_class(), rollback.recording():
                run_pass()
            break
        except _PartOutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # which hold the graphs of the parts that went well
            gc.collect()
            rollback.restore()
            if reason := _why_no_more_parts(batches, parts):
                for each in batches:
                    each.cut_into(first, later)  # the script may leave this batch out, and go on
                raise DoesNotFitError(f"{reason}\nThe error was: {error}") from error
        parts = min(2 * parts, *(each.context.batch_size(each.index) for each in batches))
    if parts != first and batches[0].context.rank == 0:
        logging.getLogger("instep").warning(
            "instep: a part ran out of memory, so each batch now has %d parts, in place of %d. To repeat this run "
            "from here, pass parts=%d.",
            *(parts, first, parts),
        )


def _why_no_more_parts(batches: Sequence[RankParts], parts: int) -> str:
    """Return an error's text if the batches cannot have more parts than these. Collective."""
    if parts >= min(each.size for each in batches):
        return _ONE_SAMPLE_IS_TOO_MUCH.format(batch=batches[0].index)
    return _OTHER_DATA.format(batch=batches[0].index, parts=2 * parts) if _would_load_other_data(batches) else ""


def _would_load_other_data(batches: Sequence[RankParts]) -> bool:
    """Say whether other parts would have other data than an earlier pass has seen. Collective."""
    is_random = any(data.is_random for each in batches if each.passes for data in each.data)
    group = group_of(batches[0].context.process_group)
    return any(each for (each,) in gather_numbers(group, [is_random], "more parts"))

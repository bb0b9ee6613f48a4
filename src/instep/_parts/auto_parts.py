"""`Batches(parts="auto")`: when a part runs out of memory, all ranks cut the batch into more, and run it again."""

from __future__ import annotations

import contextlib
import gc
import logging
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

from instep._engine import shared_errors
from instep._engine.runtime import runtime
from instep._parts.rollback import Rollback
from instep._utils.errors import InstepError, first_line

# Only the caching allocators raise `torch.OutOfMemoryError`. The CPU's, cuBLAS and cuDNN say it in their own words.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|STATUS_ALLOC_FAILED")


class _PartOutOfMemoryError(Exception):
    """The other ranks know by this class that the pass will be run again."""


class DoesNotFitError(InstepError, torch.OutOfMemoryError):
    """A batch has run out of memory, and cannot be cut any further."""


class CuttableBatch(Protocol):
    def _cut_into(self, parts: int) -> None:
        """Read the batch again in so many parts, and have later batches cut alike."""

    def _why_no_more_parts(self, parts: int) -> str:
        """Return an error's text if the batch cannot have more parts than these. Collective."""


def is_out_of_memory(error: Exception) -> bool:
    is_a_library_error = isinstance(error, RuntimeError) and not isinstance(error, InstepError)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        is_a_library_error and _OUT_OF_MEMORY.search(str(error)) is not None
    )


@contextlib.contextmanager
def catching_out_of_memory() -> Iterator[None]:
    """Surround a rank's parts. Telling the other ranks of an error may take memory, so this frees the failed part's."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)
        raise _PartOutOfMemoryError(first_line(error)) from error


def run_until_it_fits(run_pass: Callable[[], None], batch: CuttableBatch, parts: int, most: int, rank: int) -> None:
    """Run a pass in `parts` parts, and then in twice as many, up to `most`, until no rank runs out of memory."""
    first, rollback = parts, Rollback(runtime.replicas())
    while True:
        batch._cut_into(parts)
        try:
            with shared_errors.with_original_class(), rollback.recording():
                run_pass()
            break
        except _PartOutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # which hold the graphs of the parts that went well
            gc.collect()
            rollback.restore()
            if reason := batch._why_no_more_parts(parts):
                batch._cut_into(first)  # the script may leave this batch out, and go on
                raise DoesNotFitError(f"{reason}\nThe error was: {error}") from error
        parts = min(2 * parts, most)
    if parts != first and rank == 0:
        logging.getLogger("instep").warning(
            "instep: a part ran out of memory, so each batch now has %d parts, in place of %d. To repeat this run "
            "from here, pass parts=%d.",
            *(parts, first, parts),
        )

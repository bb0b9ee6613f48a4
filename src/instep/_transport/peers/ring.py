"""Who talks to whom when something goes wrong. Each rank has a fixed number of contacts, whatever the job's size."""

from __future__ import annotations

NEIGHBOURS = 16


def following(rank: int, size: int) -> list[int]:
    """Give the ranks that this one asks after. Between them, the waiting ranks cover each run of absent ones."""
    return [(rank + step) % size for step in range(1, min(NEIGHBOURS + 1, size))]


def preceding(rank: int, size: int) -> list[int]:
    """Give the ranks that ask after this one."""
    return [(rank - step) % size for step in range(1, min(NEIGHBOURS + 1, size))]


def listeners(rank: int, size: int) -> list[int]:
    """Give the ranks to which this one passes news on.

    The doubling crosses a job in log(size) hops, and over dead hosts.
    """
    return sorted({(rank - 1) % size, *following(rank, size), 2 * rank % size, (2 * rank + 1) % size} - {rank})


def contacts(rank: int, size: int) -> list[int]:
    return sorted({*listeners(rank, size), *preceding(rank, size)})

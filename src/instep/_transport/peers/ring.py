"""Says which ranks talk to which when something goes wrong.

The ranks form a ring. Each has a bounded number of contacts, whatever the world size.
"""

from __future__ import annotations

NEIGHBOURS = 16


def following(rank: int, world_size: int) -> list[int]:
    """Return the ranks that this one monitors. Every run of absent ranks thus has a waiting rank just before it."""
    return [(rank + step) % world_size for step in range(1, min(NEIGHBOURS + 1, world_size))]


def preceding(rank: int, world_size: int) -> list[int]:
    """Return the ranks that monitor this one."""
    return [(rank - step) % world_size for step in range(1, min(NEIGHBOURS + 1, world_size))]


def gossip_targets(rank: int, world_size: int) -> list[int]:
    """Return the ranks to which this one forwards a message that is meant for all.

    The two at twice this rank take the message across the job in log(world_size) hops, and past dead hosts.
    """
    far = (2 * rank % world_size, (2 * rank + 1) % world_size)
    return sorted({(rank - 1) % world_size, *following(rank, world_size), *far} - {rank})


def contacts(rank: int, world_size: int) -> list[int]:
    """Return all ranks whose addresses this one needs."""
    return sorted({*gossip_targets(rank, world_size), *preceding(rank, world_size)})

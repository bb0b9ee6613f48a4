"""The default seed of `Batches`. Each gets its own, or they would all have the same order and noise."""

from __future__ import annotations

import torch.distributed as dist

from instep._engine.runtime import runtime
from instep._torch import rng


def default_seed(process_group: dist.ProcessGroup | None) -> int:
    """Mix `init`'s seed with the optimizer steps so far, and with the number of `Batches` made since the last one."""
    run = runtime.run
    # Under --survive, a joining rank runs the top of the script at another step than the others did.
    steps = 0 if run.seed is None or runtime.fault_tolerance.rendezvous_info is not None else runtime.steps
    is_world = process_group is None or process_group is dist.group.WORLD
    earlier = run.count_batches(steps, () if is_world else tuple(dist.get_process_group_ranks(process_group)))
    seed = run.seed or 0
    if earlier:
        return rng.derive_seed("batches", seed, steps, earlier)
    return rng.derive_seed("batches", seed, steps) if steps else seed

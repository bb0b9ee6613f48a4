"""Validates a checkpoint's `__instep__` entry, before `load` acts on any of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from instep._checkpoint import rank_diffs
from instep._checkpoint.checkpoint_file import METADATA_KEY
from instep._torch import rng
from instep._utils.errors import ArgumentError


def check(content: dict[str, Any]) -> None:
    """Raise unless the metadata is as `save` writes it."""
    metadata = {"others": {}, "recipes": {}, "batches_made": 0, "sharded": []} | content[METADATA_KEY]
    tests: dict[str, Callable[[Any], bool]] = {
        "ranks": lambda ranks: _is_count(ranks) and ranks > 0,
        "steps": lambda steps: isinstance(steps, int),
        "batches_made": _is_count,
        "seed": lambda seed: seed is None or isinstance(seed, int),
        "values": lambda names: isinstance(names, list) and all(name in content for name in names),
        "generators": lambda states: len(states) in (1, metadata["ranks"]) and _are_rng_states(states),
        "sharded": lambda names: isinstance(names, list),
        "recipes": lambda recipes: all(map(_is_recipe, recipes.values())),
        "others": lambda others: all(
            _is_count(rank)
            and 0 < rank < metadata["ranks"]
            and all(_is_diff(diff[name], content[name]) for name in diff)
            for rank, diff in others.items()
        ),
    }
    for key, test in tests.items():
        cause = None
        try:
            if test(metadata[key]):
                continue
        except Exception as error:  # a value of the wrong type can raise anything
            cause = error
        raise ArgumentError(
            f"its {METADATA_KEY}[{key!r}] is damaged: it is not as instep.save writes it.\nUse another copy. If you "
            f"edit a checkpoint, leave {METADATA_KEY} as it is. To take only the weights, open it with torch.load."
        ) from cause


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _are_rng_states(states: Any) -> bool:
    with rng.preserved():
        for state in states:
            rng.set_state(state)
    return isinstance(states, list)


def _is_recipe(recipe: Any) -> bool:
    if recipe is None:
        return True
    return all(_is_recipe(each) for key in ("items", "keys") for each in recipe.get(key, {}).values())


def _is_diff(entry: Any, state: Any) -> bool:
    """Say whether another rank's entry is well formed. Raise if a piece has no place in rank 0's state."""
    rank_diffs.with_pieces(state, entry["pieces"])
    has_paths = all(isinstance(path, tuple) for path in entry["pieces"])
    return has_paths and isinstance(entry["is_a_copy"], bool) and _is_recipe(entry["recipe"])

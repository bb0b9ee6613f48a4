"""A stream's state is copied for each batch, and shares nothing that the stream may change."""

import collections
import copy
import random

import numpy as np

from instep._data.source_copy import copied_state


def test_a_copied_state_is_a_deep_copy():
    tokens, queue = [1, 2], collections.deque([[3]])
    state = {"tokens": tokens, "again": (tokens, [{"rows": [tokens]}]), "rng": random.Random(0).getstate()}
    state |= {"queue": queue, "array": np.arange(2), "ordered": collections.OrderedDict(tokens=tokens)}
    clone, expected = copied_state(state), copy.deepcopy(state)
    tokens.append(4), queue[0].append(5), state["array"].fill(6), state["again"][1][0].clear()
    assert repr(clone) == repr(expected)
    assert clone["tokens"] is clone["again"][0] is clone["again"][1][0]["rows"][0] is clone["ordered"]["tokens"]

"""`batch.map` joins a value exactly or refuses it, and `device=` moves every kind of part in its own class."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import instep
from instep._parts.to_device import move_to_device
from support.ranks import alone, assert_matches_one_process, assert_raised, data, error, launch, net, run

ARRAYS = {
    "dates": np.arange(6).astype("datetime64[ns]"),
    "durations": np.arange(6).astype("timedelta64[D]").reshape(6, 1),
    "objects": np.array([1, "a", None, 2.5, b"b", {"k": 1}], object),
    "structured": np.array([(n, "xy", [n, 1]) for n in range(6)], [("n", "i2"), ("s", "U2"), ("v", "f4", 2)]),
    "masked": np.ma.masked_array(np.arange(6), np.arange(6) < 3, fill_value=-7),
    "reversed": np.arange(6, dtype="f4")[::-1],
    "empty": np.zeros((6, 0), "u8"),
    "strings": np.array(["a", "bb", "ccc", "", "e", "f"]),
}


@dataclasses.dataclass(frozen=True)
class Output:
    value: torch.Tensor
    rows: list


Pair = collections.namedtuple("Pair", "first second")


def first_batch():
    return next(iter(instep.Batches(torch.arange(6, device="cpu"), 6, parts=2)))


@pytest.mark.devices("cpu")
def test_arrays_keep_their_types():
    def scenario(_):
        batch = first_batch()
        return batch.map(lambda _: ({name: each[batch.rows] for name, each in ARRAYS.items()}, ARRAYS["dates"][1]))

    for arrays, scalars in run(scenario, 3):
        assert scalars == [ARRAYS["dates"][1]] * 2 and type(scalars[0]) is np.datetime64
        for name, expected in ARRAYS.items():
            assert type(arrays[name]) is type(expected) and repr(arrays[name]) == repr(expected), name


@pytest.mark.devices("cpu")
def test_named_tuples_of_one_name_keep_their_fields():
    other = collections.namedtuple("Pair", "x y")
    pairs = alone(lambda _: repr(first_batch().map(lambda _: (Pair(1, 2), other(3, 4)))))
    assert pairs == "(Pair(first=[1, 1], second=[2, 2]), Pair(x=[3, 3], y=[4, 4]))"


@pytest.mark.devices("cpu")
def test_equal_values_from_two_ranks_are_separate_objects():
    def scenario(_):
        first, second = instep.gather_objects([{"tokens": [1]}])
        first["tokens"].append(2)
        return second

    assert run(scenario) == [{"tokens": [1]}] * 2


def test_a_dataclass_is_joined_by_its_fields_and_has_gradients():
    def scenario(job):
        model, batch = job.replicate(net()), next(iter(instep.Batches(data(0, 0, 6, 3), 6, parts=2)))
        output, listed = batch.map(lambda x: (Output(model(x), batch.indices), [Output(model(x), [])]))
        assert type(output) is Output and output.rows == list(range(6))
        (error(output.value) + error(listed[1].value)).backward()
        return [output.value.detach(), *(parameter.grad for parameter in model.parameters())]

    assert_matches_one_process(scenario, 3)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda x: {"text": rnn.pack_sequence([x])}, "at ['text']: a PackedSequence"),
        (lambda _: Output(0, {"past_key_values": types.SimpleNamespace()}), "at .rows['past_key_values']"),
        (lambda x: [np.matrix(x.numpy())], "matrix of int64 at [0]"),
        (lambda x: np.array(["a"] if x[0] else [1]), "array of numbers, and another an array of strings"),
    ],
)
def test_what_cannot_be_joined_is_refused_by_its_path(function, phrase):
    assert_raised(launch(lambda _: first_batch().map(function), 3), instep.InstepError, phrase)


@pytest.mark.devices("cpu")
def test_packed_sequences_come_whole_in_a_list():
    packs = alone(lambda _: first_batch().map(lambda x: [rnn.pack_sequence([x, x[:1]])]))
    assert [each.tolist() for pack in packs for each in rnn.unpack_sequence(pack)] == [[0, 1, 2], [0], [3, 4, 5], [3]]


class Pinnable:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        return Pinnable(self.x.pin_memory())


class Movable(Pinnable):
    def to(self, device):
        return Movable(self.x.to(device))


class Frozen(tuple):
    pass


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: collections.UserDict(x=x), lambda part: part["x"]),
        (lambda x: collections.defaultdict(list, x=x), lambda part: part["x"]),
        (lambda x: types.MappingProxyType({"x": x}), lambda part: part["x"]),
        (lambda x: collections.UserList(["text", x]), lambda part: part[1]),
        (lambda x: collections.deque([x]), lambda part: part[0]),
        (lambda x: Frozen([x]), lambda part: part[0]),
        (lambda x: collections.namedtuple("Pair", "x y")(x, None), lambda part: part.x),
        (lambda x: Output(None, [{"x": x}]), lambda part: part.rows[0]["x"]),
        (Pinnable, lambda part: part.x),
        (Movable, lambda part: part.x),
    ],
)
def test_a_part_is_moved_in_its_own_class_and_the_original_stays(wrap, unwrap):
    original = wrap(torch.ones(2))
    result = move_to_device(original, torch.device("meta"))
    assert type(result) is type(original) and unwrap(result).is_meta and unwrap(original).is_cpu

"""Values that are awkward to store come back exactly, or are refused."""

import collections
import dataclasses
import enum

import numpy as np
import pytest

from instep._tensors.serialization import weights_only


class Stage(enum.Enum):
    WARM = 1


@dataclasses.dataclass
class ModelOutput(collections.OrderedDict):
    loss: float

    def __post_init__(self):
        self["loss"] = self.loss


def round_trip(value):
    return weights_only.decode(*weights_only.encode(value, "value"))


def test_two_keys_that_would_be_stored_as_one_are_refused():
    with pytest.raises(ValueError, match="two keys"):
        round_trip({Stage.WARM: "x", 1: "y"})


def test_an_empty_array_of_strings_keeps_its_shape():
    assert round_trip(np.empty((0, 3), "U2")).shape == (0, 3)


def test_a_dataclass_that_is_also_a_dict_keeps_its_fields_and_its_items():
    result = round_trip(ModelOutput(0.5))
    assert (type(result), result.loss, dict(result)) == (ModelOutput, 0.5, {"loss": 0.5})

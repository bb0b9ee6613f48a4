"""The header fields for gradient clipping, norms and loss scaling.

One rank alone may make these calls, to log a norm. So they are no sync point, which all ranks would have to reach.
"""

from __future__ import annotations

from typing import NamedTuple

from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.must_match import MustMatch


class ClippingFields(NamedTuple):
    clips: bool = False  # this rank is about to clip or unscale
    measures_at: MustMatch = MustMatch()  # it is about to take a norm, at this line
    given_norm: MustMatch = MustMatch()  # it will clip by this norm, whose origin is not known
    scaled: MustMatch = MustMatch()  # whether the optimizer will divide the gradients by a loss scale


class ModelClippingFields(NamedTuple):
    history: MustMatch = MustMatch()  # a digest of the calls that have clipped or unscaled the model's gradients
    clipped: ModelMask = NOTHING  # by those calls
    requested: ModelMask = NOTHING  # about to be clipped or measured
    measured: ModelMask = NOTHING  # those of them that make up a norm from `get_total_norm`

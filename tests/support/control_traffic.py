"""Counts what a control plane sends, for tests and benchmarks. It imports nothing of instep."""

import functools
import math
from dataclasses import dataclass


@dataclass
class ControlTraffic:
    exchanges: int = 0
    nbytes: int = 0


@functools.cache
def traffic_of(control):
    """Return the running counts of a control plane's collectives, which start at the first call for it."""
    traffic, all_reduce_or = ControlTraffic(), control.all_reduce_or

    def counted(bits, width, *others):
        traffic.exchanges += 1
        traffic.nbytes += 8 * max(1, math.ceil(width / 64))  # it sends whole words
        return all_reduce_or(bits, width, *others)

    control.all_reduce_or = counted
    return traffic

"""Matters so rare that the header only says whether any rank has one. They then get an exchange of their own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from torch import Tensor

from instep._tensors import checksum

ALWAYS_COMPARED = 8


def is_worth_comparing(count: int) -> bool:
    """Say whether to take a checksum at this sighting. It waits for the device, so that is done ever more seldom."""
    return count <= ALWAYS_COMPARED or count.bit_count() == 1


class Topic(Protocol):
    def has_news(self, ranks: int) -> bool:
        """Say whether there is anything to tell a group of so many ranks."""

    def report(self, ranks: int) -> Any: ...

    def hear(self, reports: Mapping[int, Any]) -> None:
        """All ranks get the same reports, and so warn or raise alike."""


class Doubts:
    """Tensors that instep does not keep equal. Each case is warned of once, and only if they differ."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._sightings: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._posted: dict[str, tuple[int, str]] = {}

    def post(self, case: str, tensors: Iterable[Tensor], warning: Callable[[], str]) -> None:
        """The checksum waits for the device, so a case that stays equal is compared ever more seldom."""
        self._sightings[case] += 1
        count = self._sightings[case]
        if case not in self._warned and is_worth_comparing(count):
            self._posted[case] = checksum.of_groups([tensors], same_nans=True)[0], warning()

    def warn_alone(self, case: str, warning: str) -> str | None:
        """The warning, if it is the first of its case."""
        is_first = case not in self._warned
        self._warned.add(case)
        return warning if is_first else None

    def has_news(self, ranks: int) -> bool:
        return bool(self._posted)

    def report(self, ranks: int) -> Any:
        return self._posted

    def hear(self, reports: Mapping[int, Any]) -> None:
        self._posted = {}
        for case, (value, warning) in {
            case: post for report in reports.values() for case, post in report.items()
        }.items():
            differs = any(case not in report or report[case][0] != value for report in reports.values())
            if differs and self.warn_alone(case, warning):
                self._warn(warning)

"""Counts of what has happened in this process. Two readings show whether the script has trained in between."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Counters:
    training: int = 0  # backward passes and optimizer steps on replicated parameters
    part_loops: int = 0  # that the ranks have ended together
    optimizer_steps: int = 0  # of any optimizer, also one that holds nothing replicated
    failures: int = 0  # backward passes and parts that raised
    skipped_backwards: int = 0  # gradient syncs to which this rank brought no backward pass of its own

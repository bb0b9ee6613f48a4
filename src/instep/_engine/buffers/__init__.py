"""Keeps the buffers of models equal on all ranks.

A buffer with a rule is combined from all ranks' values (`rules`, `combining`). Any other takes one rank's value
(`broadcast`), and it is an error if that discards another rank's change (`mismatches`). `buffer_sync` runs the three.
"""

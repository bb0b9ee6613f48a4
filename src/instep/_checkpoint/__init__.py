"""Saves a run to one file, and resumes it.

`things` are the keyword arguments of `save` and `load`: objects with a `state_dict`, RNGs, bare parameters and plain
values. The file has rank 0's state of each under its name, and under `__instep__` whatever differs on the other ranks.
"""

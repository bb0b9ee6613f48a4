"""Checks that the user's function is pure on each part (microbatch), and that it returns a mean over samples.

The check is a taint analysis, and runs on a few passes only. A `TorchDispatchMode` records which storages depend on a
part's data, and each operator passes its inputs' taint on to its outputs. If one part's result depends on a value that
another part has written, that is a *leak*. A leak is an error, since which parts a rank has run before depends on the
number of ranks.
"""

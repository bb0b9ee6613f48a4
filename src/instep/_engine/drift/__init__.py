"""Detects drift, which is weights that have come to differ between the ranks, and explains it.

`rolling` takes cheap checksums during training. When those differ, `diagnosis` compares the weights in full, and raises
with a cause from `causes`. `final_check` covers the last steps of a run.
"""

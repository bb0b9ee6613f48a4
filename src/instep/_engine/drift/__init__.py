"""Notices weights that have come to differ between the ranks, and says why."""

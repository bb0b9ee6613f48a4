"""Overlaps the all-reduce of gradients with the backward pass, a bucket at a time."""

"""Helpers that any other package may use, and that do not import torch: errors, launchers, signals and stacks."""

VERSION = "0.2.0"  # not from the package's metadata, which a checkout on PYTHONPATH lacks

"""Compares the drop-in class with stock DDP."""

import importlib
import warnings

import torch
from torch.nn.parallel import DistributedDataParallel as Stock

from instep import DistributedDataParallel as DropIn
from support.ranks import run


def wrapped(job, model, kind=DropIn, **options):
    return model if job.is_reference else kind(job.scramble(model), **options)


def assert_like_stock(scenario, size=2, tolerance=1e-12):
    """`scenario(job, kind)` gives each rank what it gives that rank on stock DDP."""
    ours, stock = (run(lambda job: scenario(job, kind), size) for kind in (DropIn, Stock))
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance)
    return ours


def imported(name):
    """Import a framework, and ignore the warnings that it gives as it loads."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module(name)

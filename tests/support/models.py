"""Small models that several test files use. The default one, `net`, is in `support.ranks`."""

from torch import nn


def linear_layers(count):
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(count)))


def linear_and_norm(*later_layers, **norm_options):
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, **norm_options), *later_layers)

"""What the start-up hook calls in each interpreter of a checked script."""

from instep._check import probe
from instep._nn.batch_norm import normalise


def install_probe() -> None:
    probe.install(normalise)

"""The functions that the start-up hook calls before the script has imported anything. Nothing here imports torch."""

from instep._checker import frameworks, local_rank
from instep._utils.boot.sitecustomize import after_import


def for_the_cpu() -> None:
    """Have the training frameworks use DDP on the CPU, should CUDA be mapped there."""
    frameworks.install(after_import)


def for_a_check() -> None:
    """Also notice whether the script reads its local rank."""
    for_the_cpu()
    local_rank.install()

"""What the start-up hook calls first, before the script has imported anything. Nothing here imports torch."""

from instep._checker import frameworks, local_rank
from instep._utils.boot.sitecustomize import after_import


def for_the_cpu() -> None:
    frameworks.install(after_import)


def for_a_check() -> None:
    for_the_cpu()
    local_rank.install()

"""What the start-up hook calls first, before the script has imported anything. Nothing here imports torch."""

from instep._check import frameworks
from instep._cli.boot.sitecustomize import after_import


def for_the_cpu() -> None:
    frameworks.install(after_import)

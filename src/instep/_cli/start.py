"""What the start-up hook calls first, before the script has imported anything. Nothing here imports torch."""

from instep._base.boot.sitecustomize import after_import
from instep._check import frameworks


def for_the_cpu() -> None:
    frameworks.install(after_import)

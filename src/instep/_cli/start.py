"""What the start-up hook calls first, before the script has imported anything. Nothing here imports torch."""

from instep._checker import frameworks
from instep._utils.boot.sitecustomize import after_import


def for_the_cpu() -> None:
    frameworks.install(after_import)

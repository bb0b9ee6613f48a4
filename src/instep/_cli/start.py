"""What the start-up hook calls first, before the script has imported anything. Nothing here imports torch."""

import json
import os

from instep._check import frameworks, originals, saving
from instep._check.journal import SETTINGS
from instep._cli.boot.sitecustomize import after_import


def for_the_cpu() -> None:
    frameworks.install(after_import)


def for_a_check() -> None:
    for_the_cpu()
    if not (settings := json.loads(os.environ[SETTINGS]))["keep_files"]:
        originals.keep(settings["folder"])
        saving.install(after_import)

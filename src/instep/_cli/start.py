"""What the start-up hook calls first, before the script has imported anything. Nothing here imports torch."""

import json
import os

from instep._check import frameworks
from instep._check.files import native
from instep._check.files.listening import Listener
from instep._check.files.store import Store
from instep._check.journal import SETTINGS
from instep._cli.boot.sitecustomize import after_import


def for_the_cpu() -> None:
    frameworks.install(after_import)


def for_a_check() -> None:
    for_the_cpu()
    if not (settings := json.loads(os.environ[SETTINGS]))["keep_files"]:
        Listener(Store(settings["folder"], settings["start"])).install()
        native.install(after_import)

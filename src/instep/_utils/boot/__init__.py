"""The folder that the command puts on PYTHONPATH. It must hold nothing but `sitecustomize`."""

import os


def variables(at_start: str, prepare: str) -> dict[str, str]:
    """With these in its environment, an interpreter calls two functions, each given as `module:name`."""
    paths = [os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "INSTEP_AT_START": at_start, "INSTEP_PREPARE": prepare}

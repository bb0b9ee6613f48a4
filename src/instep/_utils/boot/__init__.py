"""The folder that `instep run` and `instep check` put on PYTHONPATH. It must hold no module but `sitecustomize`."""

import os


def environment_variables(at_start: str, prepare: str) -> dict[str, str]:
    """Return environment variables that make a new interpreter call two functions, each given as `module:name`.

    `at_start` is called when the interpreter starts, and `prepare` once it has imported torch.
    """
    paths = [os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "INSTEP_AT_START": at_start, "INSTEP_PREPARE": prepare}

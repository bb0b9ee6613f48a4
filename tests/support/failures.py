"""Makes a rank fail, and catches the errors that instep raises."""

import os
import signal

import instep


def kill_self(*_, **__):
    """Kill this process. Any arguments are accepted, so that this can replace a hook or a method."""
    os.kill(os.getpid(), signal.SIGKILL)


def freeze_self(*_, **__):
    """Suspend this process, as when its host hangs."""
    os.kill(os.getpid(), signal.SIGSTOP)


def refusal(function, *arguments, **options):
    """Call the function, and return the text of the `InstepError` that it raises, or "" if it raises none."""
    try:
        function(*arguments, **options)
    except instep.InstepError as refused:
        return str(refused)
    return ""

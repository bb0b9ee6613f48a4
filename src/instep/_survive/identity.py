"""Keeps out of the job a host that runs something else, and a joining rank whose code has been edited."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

from instep._utils.errors import RefusalError, format_list
from instep._utils.user_code import is_user_file


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _digest_of_file(path: str) -> str:
    return _digest(b"\n".join(Path(path).read_bytes().splitlines()))


def differences_from_the_job(store: dist.Store, args: argparse.Namespace) -> list[str]:
    """List what differs between this host's command and the job's, which is that of the first host to call this."""
    # Arguments may hold secrets, so the store gets only digests.
    own = {
        "script": _digest(os.fsencode(args.training_script)) if args.module else _digest_of_file(args.training_script),
        "arguments": _digest(json.dumps(args.training_script_args).encode()),
        "--rdzv-id": _digest(os.fsencode(args.rdzv_id)),
    }
    of_job = json.loads(store.compare_set("instep-survive/job", "", json.dumps(own)))
    return [name for name in own if own[name] != of_job[name]]


def code_digests() -> dict[str, str]:
    """Return a digest of each of the user's imported modules, by name."""
    code = {}
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(AttributeError, KeyError, OSError):
            path = object.__getattribute__(module, "__dict__")["__file__"]  # `getattr` would load a lazy module
            if path.endswith(".py") and is_user_file(path):
                code[os.path.basename(path) if name == "__main__" else name] = _digest_of_file(path)
    return code


def refuse_edited_code(job_digests: dict[str, str]) -> None:
    """Raise if a module that both this rank and the initial ranks have imported differs between them."""
    if edited := [name for name, digest in code_digests().items() if job_digests.get(name, digest) != digest]:
        raise RefusalError(
            f"this rank cannot join the job, whose ranks run another version of {format_list(edited)}.\n"
            "The job goes on without it. Run a copy of the code that you do not edit."
        )

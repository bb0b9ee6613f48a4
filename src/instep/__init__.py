"""Data-parallel PyTorch training that is right on many ranks, or says why not."""

from instep._api import no_sync, release, replicate, skip, sync, verify
from instep._errors import DriftError, InstepError, InstepWarning, MismatchError, PeerError, StallError

__all__ = [
    "DriftError",
    "InstepError",
    "InstepWarning",
    "MismatchError",
    "PeerError",
    "StallError",
    "no_sync",
    "release",
    "replicate",
    "skip",
    "sync",
    "verify",
]

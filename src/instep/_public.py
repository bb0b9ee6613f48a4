"""The public names. They need torch, so `instep` loads them at the first use of one."""

# First, because under `instep run` the end of this import applies the patch, and so imports the rest.
import torch as _  # noqa: F401

from instep._api import no_sync, release, replicate, skip, sync, verify
from instep._base.errors import DriftError, InstepError, InstepWarning, MismatchError, PeerError, StallError
from instep._compat.ddp import DistributedDataParallel
from instep._compat.patching import patch
from instep._job.checkpoint.loading import load
from instep._job.checkpoint.saving import save
from instep._job.collectives.gather import gather, global_sum
from instep._job.collectives.mean import average_metrics, global_mean
from instep._job.collectives.objects import gather_objects
from instep._job.data.batches import Batches
from instep._job.data.sampler import DistributedSampler
from instep._job.job import init
from instep._job.launch import launch
from instep._job.sharding import shard
from instep._job.stats.time_table import stats
from instep._nn.batch_norm import SyncBatchNorm
from instep._nn.data_parallel import DataParallel

__all__ = [
    "Batches",
    "DataParallel",
    "DistributedDataParallel",
    "DistributedSampler",
    "DriftError",
    "InstepError",
    "InstepWarning",
    "MismatchError",
    "PeerError",
    "StallError",
    "SyncBatchNorm",
    "average_metrics",
    "gather",
    "gather_objects",
    "global_mean",
    "global_sum",
    "init",
    "launch",
    "load",
    "no_sync",
    "patch",
    "release",
    "replicate",
    "save",
    "shard",
    "skip",
    "stats",
    "sync",
    "verify",
]

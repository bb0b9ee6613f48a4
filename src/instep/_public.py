"""The public names. They need torch, so `instep` loads them at the first use of one."""

# Torch comes first: under `instep run`, importing it applies the patch, which itself imports the modules below.
import torch as _  # noqa: F401

from instep._api.collectives.gather import gather, gather_objects
from instep._api.collectives.reduce import average_metrics, global_mean, global_sum
from instep._api.job import Job, init
from instep._api.launch import launch
from instep._api.replica_control import no_sync, release, skip, sync, verify
from instep._api.replicate import replicate
from instep._api.shard import shard
from instep._api.stats.time_table import RankStats, Stats, stats
from instep._checkpoint.loading import load
from instep._checkpoint.saving import save
from instep._data.batches import Batches
from instep._data.sampler import DistributedSampler
from instep._dropin.ddp import DistributedDataParallel
from instep._dropin.patching import patch
from instep._nn.batch_norm import SyncBatchNorm
from instep._nn.data_parallel import DataParallel
from instep._parts.batch import Batch
from instep._utils.errors import DriftError, InstepError, InstepWarning, MismatchError, PeerError, StallError

__all__ = [
    "Batch",
    "Batches",
    "DataParallel",
    "DistributedDataParallel",
    "DistributedSampler",
    "DriftError",
    "InstepError",
    "InstepWarning",
    "Job",
    "MismatchError",
    "PeerError",
    "RankStats",
    "StallError",
    "Stats",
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

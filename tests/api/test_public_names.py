"""What is public stays. Add to these lists, and change nothing in them."""

import inspect
import pkgutil
from operator import attrgetter

import pytest

import instep

pytestmark = pytest.mark.devices("cpu")
SIGNATURES = {
    "replicate": "(module, *, process_group=None, ignore=(), on_drift='raise', timeout=None, bucket_cap_mb=None, "
    "overlap=True, buffers=None, reduce_dtype=None)",
    "shard": "(optimizer)",
    "stats": "(*, process_group=None)",
    "no_sync": "(*modules)",
    "sync": "(module, *others)",
    "verify": "(module)",
    "skip": "()",
    "release": "(module)",
    "patch": "()",
    "global_mean": "(total, count, *, process_group=None)",
    "global_sum": "(value, *, process_group=None)",
    "gather_objects": "(items, *, process_group=None)",
    "gather": "(tensor, *, process_group=None)",
    "average_metrics": "(metrics, count=1, *, process_group=None)",
    "init": "(seed=None)",
    "launch": "(function, n, *args, **kwargs)",
    "save": "(path, *, wait=True, **things)",
    "load": "(path, *, missing_ok=False, **things)",
    "Batches": "(dataset, batch_size=None, *, parts=None, shuffle=False, seed=None, drop_last=False, "
    "process_group=None, sampler=None, batch_sampler=None, count=None, device=None, bitwise=False, "
    "balance=False, check_purity=True, **options)",
    "Batches.state_dict": "(self)",
    "Batches.load_state_dict": "(self, state)",
    "DistributedDataParallel": "(module, device_ids=None, output_device=None, dim=0, broadcast_buffers=None, "
    "init_sync=True, process_group=None, bucket_cap_mb=None, find_unused_parameters=False, check_reduction=False, "
    "gradient_as_bucket_view=False, static_graph=False, delay_all_reduce_named_params=None, "
    "param_to_hook_all_reduce=None, mixed_precision=None, device_mesh=None, skip_all_reduce_unused_params=False, "
    "bucket_cap_mb_list=None, batched_grad_copy=False, forward_sync_buffers=None, lazy_bucket_allocation=False, "
    "*, on_drift=None)",
    "DistributedDataParallel.no_sync": "(self)",
    "DistributedDataParallel.join": "(self, divide_by_initial_world_size=True, enable=True, "
    "throw_on_early_termination=False)",
    "DistributedDataParallel.register_comm_hook": "(self, state, hook)",
    "SyncBatchNorm": "(num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True, "
    "process_group=None, device=None, dtype=None, *, bias=True)",
    "SyncBatchNorm.convert_sync_batchnorm": "(module, process_group=None)",
    "DataParallel": "(module, device_ids=None, output_device=None, dim=0)",
    "DistributedSampler": "(dataset, num_replicas=None, rank=None, shuffle=True, seed=0, drop_last=False, *, pad=True)",
    "DistributedSampler.set_epoch": "(self, epoch)",
    "DistributedSampler.state_dict": "(self, consumed=None)",
    "DistributedSampler.load_state_dict": "(self, state)",
}
TYPES = ("Batch", "Job", "Stats", "RankStats")  # for annotations, so their constructors are not public
BASES = {
    "InstepError": RuntimeError,
    "InstepWarning": UserWarning,
    **dict.fromkeys(("MismatchError", "DriftError", "PeerError", "StallError"), instep.InstepError),
}


def test_nothing_else_is_public():
    public = sorted(name for name in (*SIGNATURES, *TYPES, *BASES) if "." not in name)
    assert sorted(instep.__all__) == public == [name for name in dir(instep) if not name.startswith("_")]
    assert all(module.name.startswith("_") for module in pkgutil.iter_modules(instep.__path__))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(attrgetter(name)(instep)).parameters.values()
    assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == SIGNATURES[name]


@pytest.mark.parametrize("name", BASES)
def test_error_class(name):
    assert getattr(instep, name).__bases__ == (BASES[name],)

"""The ways of training in parallel that compare.py times, in suites that each answer one question."""

import dataclasses
import inspect
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

TUNED = {"gradient_as_bucket_view": True, "batched_grad_copy": True, "bucket_cap_mb": 5}
LEARNING_RATE = 1e-4


class NoSync:
    def wrap(self, model, workload):
        # Glibc keeps twice the largest block that it has seen freed. Without this, page faults would raise the floor.
        torch.empty(31 << 20, dtype=torch.uint8)
        return model

    def optimizer(self, kind, parameters):
        return kind(parameters, lr=LEARNING_RATE)


@dataclasses.dataclass
class Stock(NoSync):
    tuned: bool = False
    zero: bool = False
    bf16_hook: bool = False
    sparse: bool = False

    def wrap(self, model, workload):
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.sparse = self.sparse
        accepted = inspect.signature(DistributedDataParallel).parameters
        tuning = {key: value for key, value in TUNED.items() if key in accepted and self.tuned}
        wrapper = DistributedDataParallel(model, find_unused_parameters=workload.has_unused_parameters, **tuning)
        if self.bf16_hook:  # under its own name, stock DDP refuses it on Gloo
            wrapper.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))
        return wrapper

    def optimizer(self, kind, parameters):
        if self.zero:
            return ZeroRedundancyOptimizer(parameters, kind, parameters_as_bucket_view=True, lr=LEARNING_RATE)
        return super().optimizer(kind, parameters)


class Fsdp2(NoSync):
    """A unit for each of up to six layers. Weights stay gathered for backward, which is its fastest setting."""

    def wrap(self, model, workload):
        mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
        layers = [layer for layer in model.children() if list(layer.parameters())]
        for unit in [*(layers if 1 < len(layers) <= 6 else []), model]:
            fully_shard(unit, mesh=mesh, reshard_after_forward=False)
        return super().wrap(model, workload)


@dataclasses.dataclass
class Instep(NoSync):
    transport: str = "auto"
    sharded: bool = False
    bf16_hook: bool = False
    options: dict = dataclasses.field(default_factory=dict)
    source: str = ""  # the folder of another instep

    def wrap(self, model, workload):
        sys.path[:0] = [self.source] if self.source else []
        os.environ["INSTEP_TRANSPORT"] = self.transport
        import instep

        if not self.bf16_hook:
            return instep.replicate(model, **self.options)
        wrapper = instep.DistributedDataParallel(model, **self.options)
        wrapper.register_comm_hook(None, bf16_compress_hook)
        return wrapper

    def optimizer(self, kind, parameters):
        plain = super().optimizer(kind, parameters)
        return sys.modules["instep"].shard(plain) if self.sharded else plain


@dataclasses.dataclass
class Suite:
    """`ours` are compared with the fastest of `rivals`. The first rival's weights are the right ones."""

    rivals: dict
    ours: dict
    others: dict = dataclasses.field(default_factory=dict)
    optimizer: type = torch.optim.SGD
    compiles: bool = False
    tolerance: float = 1e-3  # of the weights' whole change
    for_embeddings: dict = dataclasses.field(default_factory=dict)  # further `others`, for workloads that have one

    def optimizers(self, engine, model):
        """Muon takes only matrices, and leaves the rest to AdamW."""
        kinds = {}
        for parameter in model.parameters():
            is_unfit = self.optimizer is torch.optim.Muon and parameter.dim() != 2
            kinds.setdefault(torch.optim.AdamW if is_unfit else self.optimizer, []).append(parameter)
        return [engine.optimizer(kind, parameters) for kind, parameters in kinds.items()]


def _sharding(optimizer):
    rivals = {"stock tuned": Stock(tuned=True), "stock ZeRO": Stock(tuned=True, zero=True)}
    ours = {"sharded": Instep(sharded=True), "sharded, group": Instep("group", sharded=True)}
    return Suite(rivals, ours, {"FSDP2": Fsdp2(), "instep": Instep()}, optimizer, tolerance=0.1)


_STOCK = {"stock": Stock(), "stock tuned": Stock(tuned=True)}
SUITES = {
    "sgd": Suite(
        _STOCK,
        {"instep": Instep(), "instep, group": Instep("group")},
        for_embeddings={"stock sparse": Stock(tuned=True, sparse=True)},
    ),
    "adamw": _sharding(torch.optim.AdamW),
    # Few engines, so that a large model fits the memory.
    "adamw-unsharded": Suite(
        {"stock tuned": Stock(tuned=True)},
        {"instep, group": Instep("group")},
        optimizer=torch.optim.AdamW,
        tolerance=0.1,
    ),
    "muon": _sharding(torch.optim.Muon),
    "bf16": Suite(
        {"stock": Stock(bf16_hook=True), "stock tuned": Stock(tuned=True, bf16_hook=True)},
        {
            "hook": Instep("group", bf16_hook=True),
            "hook tuned": Instep("group", bf16_hook=True, options={"bucket_cap_mb": TUNED["bucket_cap_mb"]}),
            "reduce_dtype": Instep("group", options={"reduce_dtype": torch.bfloat16}),
        },
        tolerance=0.1,
    ),
    "compiled": Suite(
        _STOCK,
        {"instep, group": Instep("group"), "no overlap": Instep("group", options={"overlap": False})},
        compiles=True,
    ),
}

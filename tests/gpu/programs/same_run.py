"""same_run.py DTYPE: one noisy job on 1 and 2 ranks, and stopped on 2 and resumed on 3. It saves the weights."""

import os
import sys

import torch
from torch import nn

import instep


def train(path, last, dtype, sharded):
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ.get('RANK')}"  # so that the ranks may share a GPU
    torch.set_default_dtype(dtype)
    job = instep.init(seed=1)
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0.2, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 50)).to(job.device)
    instep.replicate(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True)
    optimizer = instep.shard(optimizer) if sharded else optimizer
    data = torch.randint(50, (100, 12))
    options = {"num_workers": 1, "pin_memory": job.device.type == "cuda"} if job.size == 2 else {}
    batches = instep.Batches(data, 24, parts=6, shuffle=True, device=job.device, **options)
    state = {"model": model, "optimizer": optimizer, "batches": batches}
    steps = instep.load(path, missing_ok=True, steps=0, **state)["steps"]
    while batches.epoch < 2:
        for batch in batches:
            optimizer.zero_grad()
            batch.backward(lambda x: nn.functional.cross_entropy(model(x).flatten(0, 1), x.roll(1, 1).flatten()))
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            if (steps := steps + 1) == last:
                return instep.save(path, steps=steps, **state)
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


if torch.cuda.is_available():
    torch.ones(1, device="cuda")  # `launch` must work after this
dtype = getattr(torch, sys.argv[1])
weights = [instep.launch(train, size, "never.pt", 0, dtype, False)[0] for size in (1, 2)]
instep.launch(train, 2, "stopped.pt", 7, dtype, True)
torch.save([*weights, instep.launch(train, 3, "stopped.pt", 0, dtype, True)[0]], "weights.pt")

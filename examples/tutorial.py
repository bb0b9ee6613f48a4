"""The script that docs/tutorial.md ends with. Stop it with Ctrl-C, and resume it on any number of ranks.

torchrun --nproc-per-node 2 examples/tutorial.py 100
python examples/tutorial.py 100
"""

import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import instep

job = instep.init(seed=0)
device = job.device

inputs = torch.randn(1324, 16)
training, held_out = (TensorDataset(x, x[:, :4].argmax(1)) for x in inputs.split([1024, 300]))

model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4)).to(device)
instep.replicate(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
batches = instep.Batches(training, batch_size=64, parts=4, shuffle=True, device=device)


def loss_of(x, y):
    return F.cross_entropy(model(x), y)


@torch.no_grad()
def evaluate():
    model.eval()
    validation = instep.Batches(held_out, batch_size=128, device=device)
    results = [batch.map(lambda x, y: (model(x), y)) for batch in validation]
    logits, labels = (torch.cat(column) for column in zip(*results, strict=True))
    model.train()
    accuracy = (logits.argmax(1) == labels).float().mean()
    return f"held-out loss {F.cross_entropy(logits, labels):.4f}, accuracy {accuracy:.1%} of {len(labels)}"


state = {"model": model, "optimizer": optimizer, "batches": batches}
instep.load("run.pt", missing_ok=True, **state)

while batches.epoch < int(sys.argv[1]):
    for batch in batches:
        optimizer.zero_grad()
        batch.backward(loss_of)
        optimizer.step()
        if job.stop_requested():
            instep.save("run.pt", **state)
            job.print(f"stopped after {batch.step + 1} steps")
            sys.exit()
    job.print(f"epoch {batches.epoch}: {evaluate()}")
    instep.save("run.pt", **state)

"""The README's script, with a small model and made-up data. It prints the same on any number of ranks.

python examples/train.py
torchrun --nproc-per-node 3 examples/train.py
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import instep


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4))


inputs = torch.randn(1024, 16, generator=torch.Generator().manual_seed(1))
dataset = TensorDataset(inputs, inputs[:, :4].argmax(1))

job = instep.init(seed=0)
model = instep.replicate(Net().to(job.device))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
batches = instep.Batches(dataset, batch_size=64, parts=4, shuffle=True, device=job.device)

for epoch in range(3):
    for batch in batches:
        optimizer.zero_grad()
        loss = batch.backward(lambda x, y: F.cross_entropy(model(x), y))
        optimizer.step()
    job.print(f"epoch {epoch}: loss {loss:.4f}")

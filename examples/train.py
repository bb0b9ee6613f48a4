"""The README's script, with a small model and made-up data. It ends with the same weights on any number of ranks."""

import torch
from torch import nn

import instep

job = instep.init(seed=0)
inputs = torch.randn(1024, 16)
dataset = torch.utils.data.TensorDataset(inputs, inputs[:, :4].argmax(1))
model = instep.replicate(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4)).to(job.device))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

for batch in instep.Batches(dataset, batch_size=64, parts=8, shuffle=True):
    optimizer.zero_grad()
    for (x, y), weight in batch:  # this rank's parts of the batch
        (weight * nn.functional.cross_entropy(model(x.to(job.device)), y.to(job.device))).backward()
    optimizer.step()

job.print(f"the weights add up to {nn.utils.parameters_to_vector(model.parameters()).sum():.3f}")

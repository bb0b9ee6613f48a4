"""The README's script, with a small model and made-up data."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import instep


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))


inputs = torch.randn(1280, 16, generator=torch.Generator().manual_seed(1))
dataset, held_out = (torch.utils.data.TensorDataset(x, x[:, :4].argmax(1)) for x in inputs.split(1024))

job = instep.init(seed=0)
device = job.device
model = instep.replicate(Net().to(device))
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval()
optimizer, scaler, best = torch.optim.AdamW(model.parameters(), 0.01), torch.amp.GradScaler(device.type), 0
train = instep.Batches(dataset, batch_size=64, parts=4, shuffle=True)


@torch.autocast(device.type)
def loss_of(x, y):
    return F.cross_entropy(model(x.to(device)), y.to(device))


@torch.no_grad()
def is_right(x, y):
    return average(x.to(device)).argmax(1) == y.to(device)


for epoch in range(3):
    for batch in train:
        optimizer.zero_grad()
        loss = batch.backward(loss_of, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
        average.update_parameters(model)
    right = sum(batch.map(is_right).sum() for batch in instep.Batches(held_out, 256))
    job.print(f"epoch {epoch}: loss {loss:.2f}, accuracy {right / len(held_out):.0%}")
    if right > best:
        best = right
        instep.save("best.pt", average=average)

"""Learns without labels that two views of a digit belong together. Its negatives come from the whole batch.

torchrun --nproc-per-node 2 examples/contrastive.py
"""

import digits
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from tqdm import trange

import instep

EPOCHS = 30


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
        self.log_scale = nn.Parameter(torch.tensor(2.0))  # the inverse of the temperature

    def forward(self, images):
        return normalize(self.layers(images))

    def loss(self, first, second):
        similarities = first @ second.T * self.log_scale.exp()
        return cross_entropy(similarities, torch.arange(len(first), device=first.device))


def view(images):
    return images * (torch.rand_like(images) > 0.25) + 0.15 * torch.randn_like(images)


def main():
    job = instep.init(seed=0)
    training, held_out = digits.load()
    model = instep.replicate(Encoder().to(job.device))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    batches = instep.Batches(training, batch_size=128, parts=4, shuffle=True, device=job.device)

    for _ in (bar := trange(EPOCHS, unit="epoch", disable=job.rank != 0)):
        for batch in batches:
            first, second = batch.map(lambda images, _: (model(view(images)), model(view(images))))
            loss = model.loss(first, second)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        bar.set_postfix(loss=loss.item())

    images, labels = (tensor.to(job.device) for tensor in training.tensors)
    known = model(images).detach()
    accuracy = digits.accuracy(lambda images: labels[(model(images) @ known.T).argmax(1)], held_out, job.device)
    job.print(f"last loss: {loss.item():.4f}, temperature: {(-model.log_scale).exp().item():.4f}")
    job.print(f"held-out accuracy: {accuracy:.1%}, by the nearest neighbour")


if __name__ == "__main__":
    main()

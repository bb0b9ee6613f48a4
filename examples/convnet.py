"""A ConvNet that is trained only through its own methods, which stock DDP would not sync.

torchrun --nproc-per-node 2 examples/convnet.py [checkpoint.pt]

With a checkpoint, stop it with Ctrl-C, and start it again on any number of ranks.
"""

import sys

import digits
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import instep


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(64 * 4 * 4, 10))

    def feature_extractor(self, images):
        return self.second(self.first(images)).flatten(1)

    def classifier(self, features):
        return self.head(features)


def main(checkpoint=None, epochs=12):
    job = instep.init(seed=0)
    training, held_out = digits.load()
    model = instep.replicate(ConvNet().to(job.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    batches = instep.Batches(training, batch_size=64, parts=4, shuffle=True, device=job.device)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "batches": batches}
    if checkpoint:
        instep.load(checkpoint, missing_ok=True, **state)

    def scores(images):
        return model.classifier(model.feature_extractor(images))

    while batches.epoch < epochs:
        for batch in batches:
            optimizer.zero_grad()
            loss = batch.backward(lambda images, labels: cross_entropy(scores(images), labels))
            optimizer.step()
            if checkpoint and job.stop_requested():
                instep.save(checkpoint, **state)
                job.print(f"saved {checkpoint}")
                return
            if batch.step % 25 == 0:
                job.print(f"step {batch.step}: loss {loss:.3f}")
        schedule.step()

    model.eval()
    accuracy = digits.accuracy(lambda images: scores(images).argmax(1), held_out, job.device)
    job.print(f"held-out accuracy: {accuracy:.1%}")
    instep.verify(model)
    job.print(f"verified: the weights are identical on all {job.size} ranks")


if __name__ == "__main__":
    main(*sys.argv[1:2])

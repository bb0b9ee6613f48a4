"""A ConvNet that is trained only through its own methods, which stock DDP would not sync.

torchrun --nproc-per-node 2 examples/convnet.py
"""

import os

import digits
import torch
from torch import nn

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


def own_device():
    """This rank's GPU, if the host has one for each of its ranks."""
    ranks, accelerator = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "mps" or torch.accelerator.device_count() < ranks:
        return torch.device("cpu")
    torch.accelerator.set_device_index(index := int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device(accelerator.type, index)


def main(device, epochs=12):
    torch.manual_seed(digits.RANK)
    training, (test_images, test_labels) = digits.load()
    model = instep.replicate(ConvNet().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    for epoch in (bar := digits.epochs(epochs)):
        for images, labels in digits.batches(*training, epoch):
            images, labels = images.to(device), labels.to(device)
            loss = nn.functional.cross_entropy(model.classifier(model.feature_extractor(images)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
        bar.set_postfix(loss=loss.item())

    if digits.RANK == 0:
        model.eval()
        with torch.no_grad():
            guesses = model.classifier(model.feature_extractor(test_images.to(device))).argmax(1).cpu()
        print(f"held-out accuracy: {(guesses == test_labels).float().mean():.1%}")
    instep.verify(model)
    digits.say(f"verified: the weights are identical on all {digits.RANKS} ranks")


if __name__ == "__main__":
    main(own_device())

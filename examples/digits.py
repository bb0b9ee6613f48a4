"""Scikit-learn's handwritten digits, for the examples.

The data is the test part of Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
"""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

import instep


def load():
    """Training and held-out datasets of (image, label). Images are 1 x 8 x 8, from 0 to 1."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.get_default_dtype())[:, None] / 16
    labels = torch.tensor(digits.target)
    held_out, training = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).split([360, 1437])
    return TensorDataset(images[training], labels[training]), TensorDataset(images[held_out], labels[held_out])


@torch.no_grad()
def accuracy(classify, dataset, device):
    """The ranks share the work, and each image counts once. `classify` gives labels for images."""
    correct = 0
    for batch in instep.Batches(dataset, batch_size=256, device=device):
        correct += batch.map(lambda images, labels: classify(images) == labels).sum().item()
    return correct / len(dataset)

"""Scikit-learn's handwritten digits, shared out among the ranks.

The data is the test part of Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
"""

import os

import torch
from sklearn.datasets import load_digits
from tqdm import trange

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def load():
    """Training and held-out (images, labels). Images are 1 x 8 x 8, from 0 to 1."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    held_out, training = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).split([360, 1437])
    return (images[training], labels[training]), (images[held_out], labels[held_out])


def batches(images, labels, epoch, size=64):
    """This rank's share of each batch. All ranks shuffle alike, and get the same number of batches."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
    for batch in order[: len(order) // size * size].split(size):
        yield images[batch[RANK::RANKS]], labels[batch[RANK::RANKS]]


def epochs(count):
    return trange(count, unit="epoch", disable=RANK != 0)


def say(text):
    if RANK == 0:
        print(text, flush=True)

"""Pre-trains a small language model on streamed text, with a moving average, an evaluation and a resume.

The text is the source of Python's standard library. Stop it, and start it again on any number of ranks.
"""

import argparse
import functools
import itertools
import random
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import instep

FILES = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
LENGTH, WIDTH, PAD = 64, 64, 0


def pieces(files, index, count):
    """Cut one share of the files into rows of bytes. The last row of each file is padded."""
    for file in files[index::count]:
        text = file.read_bytes()
        for start in range(0, len(text) - 1, LENGTH):
            yield torch.tensor(list(text[start : start + LENGTH + 1].ljust(LENGTH + 1, bytes([PAD]))))


def shuffled(index, count):
    rows = pieces(FILES[8:], index, count)
    while buffer := list(itertools.islice(rows, 1000)):
        random.shuffle(buffer)
        yield from buffer


def tokens_in(rows):
    return (rows[:, 1:] != PAD).sum()


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, rows):
        """Give the mean loss of predicting each next byte."""
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, rows.device)
        logits = self.head(self.block(self.bytes(rows[:, :-1]) + self.places, mask))
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), ignore_index=PAD)


@torch.no_grad()
def evaluate(model, device):
    total = count = 0
    held_out = instep.Batches(functools.partial(pieces, FILES[:8]), 64, parts=4, count=tokens_in, device=device)
    for batch in itertools.islice(held_out, 10):
        total += batch.map(lambda rows: model(rows) * tokens_in(rows)).sum().item()
        count += batch.count
    return total / count


def main(steps, path):
    job = instep.init(seed=0)
    model = instep.replicate(LanguageModel().to(job.device))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    batches = instep.Batches(shuffled, batch_size=32, parts=4, count=tokens_in, device=job.device)
    state = {"model": model, "average": average, "optimizer": optimizer, "batches": batches}
    instep.load(path, missing_ok=True, **state)

    for batch in itertools.islice(batches, max(0, steps - batches.step)):
        optimizer.zero_grad()
        batch.backward(model)
        optimizer.step()
        average.update_parameters(model)
        if job.stop_requested():
            break
    instep.save(path, **state)
    job.print(f"held-out loss after {batches.step} steps: {evaluate(average, job.device):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", default="pretrain.pt")
    arguments = parser.parse_args()
    main(arguments.steps, arguments.checkpoint)

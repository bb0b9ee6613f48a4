"""Trains one job on 1, 2 and 3 ranks, and draws its loss curves.

python examples/curves.py [curves.png]
"""

import sys

import digits
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import cross_entropy

import instep

STYLES = {
    1: {"linewidth": 7, "color": "#c6dbef"},
    2: {"linewidth": 3.5, "color": "#fd8d3c"},
    3: {"linewidth": 1, "color": "black"},
}


def losses():
    torch.set_default_dtype(torch.float64)
    job = instep.init(seed=0)
    layers = nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)
    model = instep.replicate(nn.Sequential(*layers).to(job.device))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    batches, curve = instep.Batches(digits.load()[0], batch_size=100, parts=8, shuffle=True, device=job.device), []

    def loss_of(images, labels):
        return cross_entropy(model(images + 0.1 * torch.randn_like(images)), labels)

    while batches.epoch < 6:
        for batch in batches:
            optimizer.zero_grad()
            curve.append(batch.backward(loss_of).item())
            optimizer.step()
    return curve


def main(path="curves.png"):
    curves = torch.tensor([instep.launch(losses, ranks)[0] for ranks in STYLES], dtype=torch.float64)
    gap = f"largest difference: {(curves - curves[0]).abs().max():.0e}"
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.subplots()
    for (ranks, style), curve in zip(STYLES.items(), curves, strict=True):
        axes.plot(curve, label=f"{ranks} rank{'s' * (ranks > 1)}", **style)
    axes.set(xlabel="step", ylabel="training loss", yscale="log")
    axes.legend(title=gap)
    figure.savefig(path, dpi=110)
    print(f"{gap}; saved {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])

"""Trains one job in bfloat16 on 1, 2 and 3 ranks, with and without `bitwise`, and draws its loss curves.

python examples/curves.py [curves.png]
"""

import os
import sys

import digits
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import cross_entropy

import instep

STYLES = {
    1: {"linewidth": 6, "color": "#c6dbef"},
    2: {"linewidth": 3, "color": "#fd8d3c"},
    3: {"linewidth": 1, "color": "black"},
}


def losses(bitwise):
    job = instep.init(seed=0)
    layers = nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)
    model = instep.replicate(nn.Sequential(*layers).to(job.device, torch.bfloat16))
    optimizer, curve = torch.optim.AdamW(model.parameters(), 5e-2), []
    batches = instep.Batches(digits.load()[0], 100, parts=8, shuffle=True, device=job.device, bitwise=bitwise)

    def loss_of(images, labels):
        noisy = images + 0.1 * torch.randn_like(images)
        return cross_entropy(model(noisy.bfloat16()).float(), labels)

    while batches.epoch < 6:
        for batch in batches:
            optimizer.zero_grad()
            curve.append(batch.backward(loss_of).item())
            optimizer.step()
    return curve


def both_ways():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    return losses(bitwise=False), losses(bitwise=True)


def main(path="curves.png"):
    runs = torch.tensor([instep.launch(both_ways, ranks)[0] for ranks in STYLES])
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, title, curves in zip(
        figure.subplots(1, 2, sharey=True), ("By default", "bitwise=True"), runs.unbind(1), strict=True
    ):
        for (ranks, style), curve in zip(STYLES.items(), curves, strict=True):
            axes.plot(curve, label=f"{ranks} rank{'s' * (ranks > 1)}", **style)
        gap = f"largest difference: {(curves - curves[0]).abs().max():.2g}"
        axes.set(title=title, xlabel="step", ylabel="training loss", yscale="log")
        axes.label_outer()
        axes.legend(title=gap, ncols=3, fontsize="small")
        print(f"{title}: {gap}")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:2])

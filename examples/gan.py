"""Two models in one backward: a GAN that draws the digit it is asked for. It saves gan_samples.png.

torchrun --nproc-per-node 2 examples/gan.py
"""

import digits
import torch
from matplotlib.image import imsave
from torch import nn
from torch.nn.functional import one_hot, softplus

import instep

EPOCHS, NOISE = 120, 16


class Conditional(nn.Sequential):
    def __init__(self, inputs, outputs):
        hidden = (nn.Linear(inputs + 10, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2))
        super().__init__(*hidden, nn.Linear(128, outputs))

    def forward(self, x, labels):
        return super().forward(torch.cat([x.flatten(1), one_hot(labels, 10)], 1))


def draw(generator, labels):
    return generator(torch.randn(len(labels), NOISE), labels).sigmoid()


@torch.no_grad()
def recognised(generator, images, labels):
    """The share of drawings whose nearest real image is of the digit that was asked for."""
    asked = torch.arange(500) % 10
    nearest = torch.cdist(draw(generator, asked), images.flatten(1)).argmin(1)
    return (labels[nearest] == asked).float().mean().item()


def main():
    torch.manual_seed(digits.RANK)
    training, held_out = digits.load()
    generator, critic = instep.replicate(Conditional(NOISE, 64)), instep.replicate(Conditional(64, 1))
    for_generator, for_critic = (torch.optim.Adam(m.parameters(), 1e-3, (0.5, 0.99)) for m in (generator, critic))
    before = recognised(generator, *held_out)

    for epoch in digits.epochs(EPOCHS):
        for real, labels in digits.batches(*training, epoch):
            fake = draw(generator, labels)
            for_critic.zero_grad()
            (softplus(-critic(real, labels)) + softplus(critic(fake.detach(), labels))).mean().backward()
            for_critic.step()

            for_generator.zero_grad()
            softplus(-critic(fake, labels)).mean().backward()
            for_generator.step()

    instep.verify(generator)
    instep.verify(critic)
    if digits.RANK == 0:
        sheet = draw(generator, torch.arange(60) % 10).detach().view(6, 10, 8, 8)
        sheet = nn.functional.pad(sheet, (1, 1, 1, 1)).transpose(1, 2).reshape(60, 100)
        imsave("gan_samples.png", torch.kron(sheet, torch.ones(6, 6)).numpy(), cmap="gray_r")
        print(f"drawings recognised: {before:.1%} before, {recognised(generator, *held_out):.1%} after")
        print("saved gan_samples.png")


if __name__ == "__main__":
    main()

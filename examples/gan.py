"""Two models in one backward: a GAN that draws the digit it is asked for. It saves gan_samples.png.

torchrun --nproc-per-node 2 examples/gan.py
"""

import digits
import torch
from matplotlib.image import imsave
from torch import nn
from torch.nn.functional import one_hot, softplus
from tqdm import trange

import instep

EPOCHS, NOISE = 120, 16


class Conditional(nn.Sequential):
    def __init__(self, inputs, outputs):
        hidden = (nn.Linear(inputs + 10, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2))
        super().__init__(*hidden, nn.Linear(128, outputs))

    def forward(self, x, labels):
        return super().forward(torch.cat([x.flatten(1), one_hot(labels, 10)], 1))


def draw(generator, labels):
    return generator(torch.randn(len(labels), NOISE, device=labels.device), labels).sigmoid()


@torch.no_grad()
def recognised(generator, images, labels):
    """The share of drawings whose nearest real image is of the digit that was asked for."""
    asked = torch.arange(500, device=labels.device) % 10
    nearest = torch.cdist(draw(generator, asked), images.flatten(1)).argmin(1)
    return (labels[nearest] == asked).float().mean().item()


def save_sheet(generator, device):
    sheet = draw(generator, torch.arange(60, device=device) % 10).detach().cpu().view(6, 10, 8, 8)
    sheet = nn.functional.pad(sheet, (1, 1, 1, 1)).transpose(1, 2).reshape(60, 100)
    imsave("gan_samples.png", torch.kron(sheet, torch.ones(6, 6)).numpy(), cmap="gray_r")


def main():
    job = instep.init(seed=0)
    training, held_out = digits.load()
    held_out = [tensor.to(job.device) for tensor in held_out.tensors]
    generator = instep.replicate(Conditional(NOISE, 64).to(job.device))
    critic = instep.replicate(Conditional(64, 1).to(job.device))
    for_generator, for_critic = (torch.optim.Adam(m.parameters(), 1e-3, (0.5, 0.99)) for m in (generator, critic))
    batches = instep.Batches(training, batch_size=64, parts=2, shuffle=True, device=job.device)
    before = recognised(generator, *held_out)

    def critics_loss(real, labels):
        fake = draw(generator, labels).detach()
        return (softplus(-critic(real, labels)) + softplus(critic(fake, labels))).mean()

    def generators_loss(_, labels):
        return softplus(-critic(draw(generator, labels), labels)).mean()

    for _ in trange(EPOCHS, unit="epoch", disable=job.rank != 0):
        for batch in batches:
            for_critic.zero_grad()
            batch.backward(critics_loss)
            for_critic.step()

            for_generator.zero_grad()
            batch.backward(generators_loss, inputs=generator.parameters())  # the same data, with fresh noise
            for_generator.step()

    job.print(f"drawings recognised: {before:.1%} before, {recognised(generator, *held_out):.1%} after")
    if job.rank == 0:
        save_sheet(generator, job.device)
        print("saved gan_samples.png")


if __name__ == "__main__":
    main()

"""Architecture search: each part of a batch samples its own path, and the controller is rebuilt halfway.

torchrun --nproc-per-node 2 examples/search.py
"""

import digits
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from tqdm import trange

import instep

EPOCHS, DEPTH, WIDTH = 24, 3, 64
CHOICES = {
    "relu": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()),
    "tanh": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()),
    "bottleneck": lambda: nn.Sequential(nn.Linear(WIDTH, 1), nn.Linear(1, WIDTH)),
    "skip": nn.Identity,
}


class Supernet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleList(make() for make in CHOICES.values()) for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images, path):
        x = images.flatten(1)
        for choices, choice in zip(self.layers, path, strict=True):
            x = choices[choice](x)
        return self.head(x)


class Controller(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(DEPTH, len(CHOICES)))
        self.register_buffer("candidates", torch.arange(len(CHOICES)).repeat(DEPTH, 1))

    def sample(self):
        """A path, and its log-probability."""
        policy = torch.distributions.Categorical(logits=self.logits)
        picks = policy.sample()
        return self.path(picks), policy.log_prob(picks).sum()

    def path(self, picks):
        return self.candidates.gather(1, picks[:, None]).flatten().tolist()

    def keep_best(self, count):
        logits, picks = self.logits.detach().topk(count)
        self.logits, self.candidates = nn.Parameter(logits), self.candidates.gather(1, picks)


def main():
    job = instep.init(seed=0)
    training, held_out = digits.load()
    supernet, controller = instep.replicate(Supernet().to(job.device)), instep.replicate(Controller().to(job.device))
    for_weights = torch.optim.Adam(supernet.parameters(), 1e-2)
    for_controller = torch.optim.Adam(controller.parameters(), 5e-2)
    batches = instep.Batches(training, batch_size=64, parts=2, shuffle=True, device=job.device)
    usual_loss = 2.3

    def loss_of(images, labels):
        path, log_probability = controller.sample()
        loss = cross_entropy(supernet(images, path), labels)
        # The second term is zero. Its gradient makes a path likelier if it did better than usual.
        return loss + (loss.detach() - usual_loss) * (log_probability - log_probability.detach())

    for epoch in (bar := trange(EPOCHS, unit="epoch", disable=job.rank != 0)):
        if epoch == EPOCHS // 2:
            controller.keep_best(2)
            for_controller = torch.optim.Adam(controller.parameters(), 5e-2)
        for batch in batches:
            for_weights.zero_grad()
            for_controller.zero_grad()
            loss = batch.backward(loss_of)
            for_weights.step()
            for_controller.step()
            usual_loss += (loss.item() - usual_loss) / 20
        bar.set_postfix(loss=usual_loss)

    best = controller.path(controller.logits.argmax(1))
    accuracy = digits.accuracy(lambda images: supernet(images, best).argmax(1), held_out, job.device)
    job.print(f"found: {', '.join(list(CHOICES)[choice] for choice in best)}")
    job.print(f"held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()

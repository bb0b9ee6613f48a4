"""Architecture search: each rank samples its own path, and the controller is rebuilt halfway.

torchrun --nproc-per-node 2 examples/search.py
"""

import digits
import torch
from torch import nn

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
    torch.manual_seed(digits.RANK)
    training, (test_images, test_labels) = digits.load()
    supernet, controller = instep.replicate(Supernet()), instep.replicate(Controller())
    for_weights = torch.optim.Adam(supernet.parameters(), 1e-2)
    for_controller = torch.optim.Adam(controller.parameters(), 5e-2)
    usual_loss = 2.3

    for epoch in (bar := digits.epochs(EPOCHS)):
        if epoch == EPOCHS // 2:
            controller.keep_best(2)
            for_controller = torch.optim.Adam(controller.parameters(), 5e-2)
        for images, labels in digits.batches(*training, epoch):
            path, log_probability = controller.sample()
            loss = nn.functional.cross_entropy(supernet(images, path), labels)
            for_weights.zero_grad()
            for_controller.zero_grad()
            (loss + (loss.item() - usual_loss) * log_probability).backward()
            for_weights.step()
            for_controller.step()
            usual_loss += (loss.item() - usual_loss) / 20
        bar.set_postfix(loss=usual_loss)

    instep.verify(supernet)
    instep.verify(controller)
    best = controller.path(controller.logits.argmax(1))
    with torch.no_grad():
        accuracy = (supernet(test_images, best).argmax(1) == test_labels).float().mean()
    digits.say(f"found: {', '.join(list(CHOICES)[choice] for choice in best)}")
    digits.say(f"held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()

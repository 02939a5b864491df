"""Train a small residual network on scikit-learn's digits twice, in PyTorch and on dnnkit, from the same start.

    pip install '.[examples]'
    python examples/train_digits.py

Training magnifies any difference in rounding, so the two curves agree to many digits at first and then drift a little.
"""

import argparse
import copy
import sys
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import dnnkit.torch

BATCH, HELD_OUT = 100, 297  # which leaves 15 whole batches
TOLERANCE = 0.02  # of an epoch's mean loss, as a share of the first epoch's


def normalized(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = normalized(channels, channels), normalized(channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(x + self.second(functional.relu(self.first(x))))


def network(channels: int = 64) -> nn.Module:
    body = normalized(1, channels), nn.ReLU(), Residual(channels), nn.MaxPool2d(2), Residual(channels)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor, labels: torch.Tensor
) -> tuple[float, float]:
    """The mean loss, and the seconds that it took."""
    start, losses = time.perf_counter(), []
    for batch, wanted in zip(images.split(BATCH), labels.split(BATCH)):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(batch), wanted)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item(), time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    torch.backends.cudnn.allow_tf32 = False  # It would round PyTorch's factors to 10 bits.

    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=arguments.device)
    labels, shuffled = torch.tensor(digits.target, device=arguments.device), torch.randperm(len(images))
    held_out, seen = shuffled[:HELD_OUT], shuffled[HELD_OUT:]

    plain = network().to(arguments.device, memory_format=torch.channels_last)
    models = plain, dnnkit.torch.accelerate(copy.deepcopy(plain))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9) for model in models]

    print(f"{'':5}{'loss':>20}{'seconds':>20}\nepoch{2 * '   PyTorch    dnnkit'}")
    curve = []
    for epoch in range(arguments.epochs):
        order = seen[torch.randperm(len(seen))]
        losses, seconds = zip(*(train_epoch(*each, images[order], labels[order]) for each in zip(models, optimizers)))
        print(f"{epoch + 1:5}{losses[0]:10.5f}{losses[1]:10.5f}{seconds[0]:10.2f}{seconds[1]:10.2f}")
        curve.append(losses)

    with torch.no_grad():
        right = [(model.eval()(images[held_out]).argmax(1) == labels[held_out]).sum() for model in models]
    follows = all(abs(ours - theirs) < TOLERANCE * curve[0][0] for theirs, ours in curve)
    print(f"Of {HELD_OUT} digits held out, PyTorch's model reads {right[0]} and dnnkit's {right[1]}.")
    print(f"The loss curves {'agree' if follows else 'DIFFER'}.")
    return 0 if follows else 1


if __name__ == "__main__":
    sys.exit(main())

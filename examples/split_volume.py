"""Train a 3-D convolutional stack on a volume that is split between processes, beside one process that has all of it.

    torchrun --standalone --nproc-per-node 2 examples/split_volume.py

The network learns to remove noise from smooth random volumes. Each process holds a slab of the depth.
"""

import argparse
import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from dnnkit.torch.distributed import split_model, split_volume

TOLERANCE = 1e-4  # of the loss, and of the trained parameters


def denoiser(channels: int = 16) -> nn.Module:
    def block(inputs: int, **options: int) -> list[nn.Module]:
        return [nn.Conv3d(inputs, channels, 3, bias=False, **options), nn.BatchNorm3d(channels), nn.ReLU()]

    return nn.Sequential(
        *block(1, padding=1),
        nn.MaxPool3d(2),
        *block(channels, padding=2, dilation=2),
        nn.Upsample(scale_factor=2),
        nn.Conv3d(channels, 1, 3, padding=1),
    )


def noisy_and_clean(size: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    clean = functional.interpolate(torch.randn(2, 1, 4, 4, 4), size=size, mode="trilinear")
    return (clean + 0.3 * torch.randn_like(clean)).to(device), clean.to(device)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, noisy: torch.Tensor, clean: torch.Tensor, cells: int
) -> torch.Tensor:
    """The error is divided by the whole volume's cells, so the shards' losses add up to the whole one's."""
    optimizer.zero_grad()
    loss = (model(noisy) - clean).square().sum() / cells
    loss.backward()
    optimizer.step()
    return loss.detach()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=32, help="cells along each edge of the volume; even")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda takes a card for each process")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("run this under torchrun, as --help shows")
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.backends.cudnn.allow_tf32 = False  # It would round the one process's factors to 10 bits.
    dist.init_process_group("cpu:gloo,cuda:nccl" if arguments.device == "cuda" else "gloo")
    ranks, leads = dist.get_world_size(), dist.get_rank() == 0

    # Pooling halves each shard and upsampling doubles it, which gives the same shard back only if it is even.
    pairs = arguments.size // 2
    if arguments.size % 2 or pairs < 2 * ranks:
        parser.error(f"--size must be even, and at least {4 * ranks} for {ranks} processes")
    sizes = [2 * (pairs // ranks + (rank < pairs % ranks)) for rank in range(ranks)]

    torch.manual_seed(0)  # Every process makes the same model and the same data.
    whole = denoiser().to(arguments.device, memory_format=torch.channels_last_3d)
    split = split_model(copy.deepcopy(whole))
    whole_optimizer, split_optimizer = (torch.optim.SGD(each.parameters(), lr=0.003) for each in (whole, split))

    differences = []
    if leads:
        print(f"{arguments.size}^3 cells, in slabs of {sizes}\nstep  split loss  one process")
    for step in range(arguments.steps):
        noisy, clean = noisy_and_clean(arguments.size, arguments.device)
        shards = (split_volume(each, sizes=sizes) for each in (noisy, clean))
        loss = train_step(split, split_optimizer, *shards, clean.numel())
        dist.all_reduce(loss)  # Only to print it.
        if leads:
            expected = train_step(whole, whole_optimizer, noisy, clean, clean.numel())
            differences.append(abs(loss / expected - 1).item())
            print(f"{step:4}  {loss:10.6f}  {expected:11.6f}")
    dist.destroy_process_group()
    if not leads:
        return 0

    ours, theirs = (torch.cat([each.detach().flatten() for each in model.parameters()]) for model in (split, whole))
    worst = max([*differences, ((ours - theirs).norm() / theirs.norm()).item()])
    agrees = worst < TOLERANCE
    print(f"The losses and the trained parameters {'agree' if agrees else 'DIFFER'}: relative difference {worst:.1e}")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())

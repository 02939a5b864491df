"""Label a picture with the trained microsoft/resnet-50, in PyTorch and then on dnnkit.

    pip install '.[examples]'
    python examples/classify.py PICTURE

The first run downloads the model, about 100 MB, from Hugging Face.
"""

import argparse
import copy
import statistics
import sys
import time

import numpy as np
import torch
from PIL import Image, ImageOps

import dnnkit.torch

SIDE, CROP = 224, 0.875  # The model was trained on the middle of each picture.
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's pixels
ROUNDS = 15


def pixels_of(path: str) -> torch.Tensor:
    """A batch of one, channels-last."""
    with Image.open(path) as picture:
        upright = ImageOps.exif_transpose(picture).convert("RGB")
    square = ImageOps.fit(upright, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    return torch.tensor((np.array([square]) / 255 - MEAN) / DEVIATION, dtype=torch.float32).permute(0, 3, 1, 2)


@torch.inference_mode()
def classify(model: torch.nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Each label's probability, and the seconds that it took."""
    start = time.perf_counter()
    probabilities = model(x).logits[0].softmax(0).cpu()
    return probabilities, time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name on Hugging Face, or a folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    try:
        x = pixels_of(arguments.picture).to(arguments.device)
        from transformers import AutoModelForImageClassification  # which takes seconds, so the picture comes first

        plain = AutoModelForImageClassification.from_pretrained(arguments.model)
    except OSError as error:
        parser.error(str(error))
    plain.to(arguments.device, memory_format=torch.channels_last).eval()
    models = {"PyTorch": plain, "dnnkit": dnnkit.torch.accelerate(copy.deepcopy(plain))}

    # The sides take turns. The median leaves out the first call, which compiles kernels and packs weights.
    rounds = [{name: classify(model, x) for name, model in models.items()} for _ in range(ROUNDS)]
    theirs, ours = (probabilities for probabilities, _ in rounds[-1].values())
    times = [statistics.median(each[name][1] for each in rounds) * 1e3 for name in models]

    print(f"{'PyTorch':>9} {'dnnkit':>9}")
    for label in ours.argsort(descending=True)[:5].tolist():
        print(f"{theirs[label]:9.2%} {ours[label]:9.2%}  {plain.config.id2label[label]}")
    print(f"{times[0]:6.1f} ms {times[1]:6.1f} ms  dnnkit is {times[0] / times[1]:.2f}x as fast")
    return 0 if torch.allclose(ours, theirs, atol=2e-3) else 1


if __name__ == "__main__":
    sys.exit(main())

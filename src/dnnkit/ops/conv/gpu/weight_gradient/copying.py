"""The gradient of the weights from channels-last copies of images that lie otherwise.

Each element of an image is read for many weights, so a pass that puts it into vectors soon pays.
"""

from dataclasses import replace

from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.steps import Array
from dnnkit.backends.gpu.views import vector_length
from dnnkit.core.geometry import Axis
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.layer import arrays_of
from dnnkit.ops.conv.gpu.transforms import tiles
from dnnkit.ops.conv.gpu.variant import Recipe, Variant, Variants
from dnnkit.ops.conv.problem import ConvProblem


def variants(problem: ConvProblem, card: Card, settings: Settings, kernels: Variants) -> list[Variant]:
    """Those of `kernels`, if a copy would help."""
    if not (_would_gain(problem.x) or _would_gain(problem.out)):
        return []

    def with_copies() -> tuple[Recipe, Array, Array, Array]:
        recipe, (x, dw, _, _, dy) = Recipe(problem, settings), arrays_of(problem)
        return recipe, _add_copy(recipe, x, card), dw, _add_copy(recipe, dy, card)

    recipe, x, _, dy = with_copies()
    found = []
    for variant in kernels(replace(problem, x=x.spec, out=dy.spec), card, recipe.settings):
        recipe, x, dw, dy = with_copies()
        recipe.add(variant, x, dw, None, None, dy)
        found.append(recipe.variant(f"{variant.name} copied images"))
    return found


def _would_gain(image: ArraySpec) -> bool:
    vector = VECTOR_BYTES // image.dtype.size
    return image.shape[1] % vector == 0 and vector_length(image) < vector


def _add_copy(recipe: Recipe, image: Array, card: Card) -> Array:
    if not _would_gain(image.spec):
        return image
    copy, sizes = recipe.scratch(image.spec.shape, image.spec.dtype), image.spec.shape[2:]
    cells = copy.seen_as((*copy.spec.shape, *[1] * len(sizes)), (*copy.spec.steps, *[0] * len(sizes)))
    recipe.add(
        tiles.cutting(image.spec, cells.spec, [tiles.Cut(Axis(size), 1, 1) for size in sizes], card), image, cells
    )
    return copy

"""A convolution on channels-last copies of images that lie otherwise, in any direction.

Each element of an image meets many weights, so a pass that puts it into vectors soon pays. The fast kernels also need
such a result, which a last pass then copies back.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

from dnnkit.backends.gpu import cost, elementwise
from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.steps import Array
from dnnkit.backends.gpu.views import vector_length
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.data_gradient import phases
from dnnkit.ops.conv.gpu.data_gradient.folding import DataVariants
from dnnkit.ops.conv.gpu.layer import OUT, RESIDUAL, X, arrays_of
from dnnkit.ops.conv.gpu.variant import Recipe, Variant, Variants
from dnnkit.ops.conv.gradient_problems import DataGradientProblem
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.copy.gpu import unchanged

Arrays = list[Array | None]
Solve = Callable[[Arrays, Settings], list[Variant]]  # the variants for these arrays in place of the call's


def forward(problem: ConvProblem, card: Card, settings: Settings, kernels: Variants) -> list[Variant]:
    def solve(arrays: Arrays, room: Settings) -> list[Variant]:
        return kernels(_on(problem, arrays, x=X, residual=RESIDUAL, out=OUT), card, room)

    return _variants(problem, list(arrays_of(problem)), card, settings, solve, keeps_out=bool(problem.epilogue.beta))


def data(problem: DataGradientProblem, card: Card, settings: Settings, kernels: DataVariants) -> list[Variant]:
    def solve(arrays: Arrays, room: Settings) -> list[Variant]:
        return kernels(replace(problem, forward=_on(problem.forward, arrays, x=OUT, out=X)), card, room)

    arrays = list(phases.arrays_of(problem))
    return _variants(problem.forward, arrays, card, settings, solve, keeps_out=bool(problem.epilogue.beta))


def weights(problem: ConvProblem, card: Card, settings: Settings, kernels: Variants) -> list[Variant]:
    def solve(arrays: Arrays, room: Settings) -> list[Variant]:
        return kernels(_on(problem, arrays, x=X, out=OUT), card, room)

    return _copied(problem, list(arrays_of(problem)), card, settings, solve, "images", read=(X, OUT))


def _on(problem: ConvProblem, arrays: Arrays, **slots: int) -> ConvProblem:
    specs = {name: array.spec for name, slot in slots.items() if (array := arrays[slot])}
    return replace(problem, **specs)  # type: ignore[arg-type]


def _variants(
    problem: ConvProblem, arrays: Arrays, card: Card, settings: Settings, solve: Solve, *, keeps_out: bool
) -> list[Variant]:
    found = _copied(problem, arrays, card, settings, solve, "input", read=(X,))
    if not keeps_out and _would_gain(arrays[OUT]):
        found += _copied(problem, arrays, card, settings, solve, "images", read=(X, RESIDUAL), written=(OUT,))
    return found


def _copied(
    problem: ConvProblem,
    arrays: Arrays,
    card: Card,
    settings: Settings,
    solve: Solve,
    name: str,
    *,
    read: Collection[int],
    written: Collection[int] = (),
) -> list[Variant]:
    images = {slot: array for slot in (*read, *written) if (array := arrays[slot]) and _would_gain(array)}

    def begun() -> tuple[Recipe, dict[int, Array], Arrays]:
        recipe = Recipe(problem, settings)
        copies = {slot: recipe.scratch(image.spec.shape, image.spec.dtype) for slot, image in images.items()}
        return recipe, copies, [copies.get(slot, array) for slot, array in enumerate(arrays)]

    found, (recipe, _, moved) = [], begun()
    for variant in solve(moved, recipe.settings) if images else ():
        recipe, copies, moved = begun()
        for slot in images.keys() & read:
            recipe.add(copy(images[slot].spec, copies[slot].spec, card), images[slot], copies[slot])
        recipe.add(variant, *moved)
        for slot in written:
            recipe.add(copy(copies[slot].spec, images[slot].spec, card), copies[slot], images[slot])
        found.append(recipe.variant(f"{variant.name} copied {name}"))
    return found


def _would_gain(image: Array | None) -> bool:
    if image is None:
        return False
    vector = VECTOR_BYTES // image.spec.dtype.size
    return image.spec.shape[1] % vector == 0 and vector_length(image.spec) < vector


def copy(source: ArraySpec, target: ArraySpec, card: Card) -> Variant:
    program = functools.partial(elementwise.program, card, elementwise.TILINGS[0], unchanged, None, (source,), target)
    return Variant.on((source, target), "copy", cost.pass_seconds(card, 2.3 * source.nbytes), program)

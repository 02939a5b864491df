"""Workloads for the primitives whose own folders say how to profile them."""

import functools
import importlib
import importlib.util
import pkgutil
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dnnkit import ops
from dnnkit.core.command_lines import changed
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.spec import CPU, ArraySpec, Device
from dnnkit.dispatch import data
from dnnkit.dispatch.primitive import Primitive
from dnnkit.dispatch.recipe import Recipe
from dnnkit.profiler.workload import Arrays, Workload


@functools.cache
def recipes() -> dict[str, Recipe]:
    names = (f"{ops.__name__}.{each.name}.profiling" for each in pkgutil.iter_modules(ops.__path__) if each.ispkg)
    modules = (importlib.import_module(name) for name in names if importlib.util.find_spec(name))
    return {recipe.name: recipe for module in modules for recipe in module.RECIPES}


@dataclass(frozen=True)
class RecipeWorkload(Workload):
    recipe: Recipe
    input: tuple[int, ...]
    settings: tuple[tuple[str, Any], ...]  # the value of every flag, by name
    dtype: DType = FLOAT32
    layout: str = "channels_last"
    device: Device = CPU

    compute_dtype = None

    @property
    def primitive(self) -> Primitive:  # type: ignore[override]
        return self.recipe.primitive

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        return self.recipe.arguments(
            data.laid_out(self.input, self.layout, self.dtype, self.device), dict(self.settings)
        )

    @cached_property
    def problem(self) -> Any:
        """A blend needs an `out`, whose shape a first parse gives."""
        specs = {name: self._arguments.get(name) for name in self.primitive.arrays}
        plain = self.primitive.problem(specs, [None if name == "blend" else v for name, v in self.options.items()])
        problem: Any = self.primitive.problem(specs | {"out": plain.out}, list(self.options.values()))
        if self.primitive.parameters:
            problem.parameters(**self.parameters)
        return problem

    @property
    def specs(self) -> dict[str, ArraySpec]:
        given = {name: spec for name in self.primitive.arrays if (spec := self._arguments.get(name))}
        return given | {"out": self.problem.out}

    @property
    def options(self) -> dict[str, Any]:
        return {name: self._arguments.get(name) for name in self.primitive.options[:-1]}

    @property
    def parameters(self) -> dict[str, Any]:
        return {name: self._arguments[name] for name in self.primitive.parameters}

    @property
    def flags(self) -> list[str]:
        usual = {flag.name: flag.default for flag in self.recipe.flags if flag.name in self.primitive.parameters}
        return changed((name, value, usual[name]) for name, value in self.settings if name in usual)

    @property
    def blends(self) -> bool:
        return tuple(self._arguments.get("blend") or (1, 0)) != (1, 0)

    def other_results(self, arguments: Arrays, returned: Any) -> dict[str, Any]:
        return {name: getattr(returned, name) for name in getattr(self.problem, "results", ())}

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        values = {name: data.typical(spec, random) for name, spec in self.specs.items() if name != "out" or self.blends}
        for name, draw in self.primitive.draws.items():
            values[name][...] = draw(self.problem, random)
        return values

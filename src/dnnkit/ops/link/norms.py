"""Batch norm's steps as parts of a route."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from dnnkit.core import settings
from dnnkit.dispatch.algorithm import Run
from dnnkit.dispatch.choose import survey
from dnnkit.ops.batch_norm.api import TRAINING
from dnnkit.ops.batch_norm.problem import BatchNormProblem
from dnnkit.ops.link.route import Route

ROWS = ("mean", "mean_low", "variance", "inv_std")  # of a link's statistics


def names_of(problem: BatchNormProblem, renamed: Mapping[str, str]) -> list[str]:
    """In a route, an array has the name of its role unless it is `renamed`."""
    return [renamed.get(role, role) if role in problem.operands else "" for role in problem.slots]


def add_step(route: Route, problem: BatchNormProblem, eps: float, renamed: Mapping[str, str], *steps: str) -> None:
    candidate = survey(TRAINING.algorithms, "auto", replace(problem, steps=steps), settings.current())[0][0].candidate

    def build() -> Callable[[float], Run]:
        kernel = candidate.build()
        return lambda momentum: kernel.bind(problem.parameters(eps=eps, momentum=momentum))

    route.add(build, *names_of(problem, renamed))

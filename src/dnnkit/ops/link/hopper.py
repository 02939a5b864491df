"""Where Hopper's convolution can take batch norm's sums, that launch and the merge of its parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from dnnkit.backends.gpu import launch
from dnnkit.backends.gpu.card import card_of
from dnnkit.backends.gpu.program import Program
from dnnkit.core import settings
from dnnkit.core.dtypes import FLOAT64
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Problem, Run
from dnnkit.ops.batch_norm.gpu import two_stage
from dnnkit.ops.batch_norm.gpu.layer import KernelNumbers
from dnnkit.ops.batch_norm.problem import BatchNormProblem
from dnnkit.ops.conv.gpu import hopper
from dnnkit.ops.conv.gpu.data_gradient.phases import phases_of
from dnnkit.ops.conv.gpu.layer import flattened
from dnnkit.ops.conv.gradient_problems import DataGradientProblem
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.link.norms import names_of
from dnnkit.ops.link.route import Route


def measure(
    route: Route,
    conv: ConvProblem,
    names: Sequence[str],
    norm: BatchNormProblem,
    eps: float,
    renamed: Mapping[str, str],
) -> bool:
    """Add the convolution and the statistics of its result, if the kernel takes it."""
    if parts := _convolve(route, conv, (*names, "partials")):
        _merge(route, norm, "statistics", parts, eps, renamed)
    return bool(parts)


def sum_gradient(route: Route, gradient: DataGradientProblem, out: str, norm: BatchNormProblem) -> bool:
    """Add the data's gradient plus dy, taken back through the mask, and the sums of that; if the kernel takes it."""
    read = "x", "mask", "mean", "inv_std"
    if any(axis.stride > 1 for axis in gradient.forward.axes) or not all(route.specs[name].aligned for name in read):
        return False
    ((phase, _),) = phases_of(gradient)
    if parts := _convolve(
        route, replace(phase, residual=route.specs.get("dy")), ("dz", "weights", "", "dy", out, "partials", *read)
    ):
        _merge(route, norm, "sums", parts, 0.0, {"dy": out})
    return bool(parts)


def _convolve(route: Route, conv: ConvProblem, names: Sequence[str]) -> int:
    """Gives the number of parts that it leaves, or 0."""
    device = conv.out.device
    if not (found := hopper.tallying(flattened(conv), card_of(device))):
        return 0
    best = min(found, key=lambda each: each.seconds)
    shape = two_stage.PARTIALS, best.parts, conv.out_channels
    route.make("partials", ArraySpec.dense(shape, (0, 1, 2), FLOAT64, device))

    def build() -> Callable[[float], Run]:
        run = _launching(best.program(), conv)
        return lambda momentum: run

    route.add(build, *names)
    return best.parts


def _merge(route: Route, norm: BatchNormProblem, step: str, parts: int, eps: float, renamed: Mapping[str, str]) -> None:
    program = two_stage.merging(norm, card_of(norm.x.device), step, parts)

    def bind(momentum: float) -> Run:
        numbers = {"numbers": KernelNumbers.of(norm.parameters(eps=eps, momentum=momentum))}
        return _launching(replace(program, arguments=program.arguments | numbers), norm)

    route.add(lambda: bind, *names_of(norm, renamed), "partials")


def _launching(program: Program, problem: Problem) -> Run:
    card, debug = card_of(problem.out.device), settings.current().debug
    queue = launch.prepare(program, card, call=problem.command_line(), debug=debug)
    return lambda arrays, addresses: queue(addresses)

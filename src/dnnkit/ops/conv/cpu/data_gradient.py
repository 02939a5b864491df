"""Any forward algorithm as one for the data gradient."""

from dataclasses import replace

from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Algorithm, Candidate
from dnnkit.ops.conv.cpu.folding import Folding
from dnnkit.ops.conv.cpu.mirrored import MirroredProblem
from dnnkit.ops.conv.gradient_problems import DataGradientProblem


def why_not(forward: Algorithm, problem: DataGradientProblem, settings: Settings) -> str | None:
    return forward.why_not(MirroredProblem.of(problem), settings)


def candidates(forward: Algorithm, problem: DataGradientProblem, settings: Settings) -> list[Candidate]:
    if problem.forward.padding_mode == "zeros":
        return forward.candidates(MirroredProblem.of(problem), settings)
    folding, limit = Folding.of(problem, settings), settings.workspace_limit
    rest = settings if limit is None else replace(settings, workspace_limit=max(limit - folding.nbytes, 0))
    return [folding.after(each, settings) for each in forward.candidates(MirroredProblem.of(folding.padded), rest)]

"""The algorithm "standard": one variant for each register tile of the time loop."""

from collections.abc import Iterator

from dnnkit.backends.cpu import targets
from dnnkit.backends.cpu.launch import CLOCK
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.matmul.cpu.blocking import Blocking, blockings
from dnnkit.ops.rnn.cpu.backward import Backward
from dnnkit.ops.rnn.cpu.forward import Forward
from dnnkit.ops.rnn.problem import RnnBackwardProblem, RnnProblem

STRETCH_ROWS = 256  # that one product projects, and so repay a pass over w_ih


def candidates(problem: RnnProblem | RnnBackwardProblem, settings: Settings) -> Iterator[Candidate]:
    network = problem if isinstance(problem, RnnProblem) else problem.forward
    for blocking in blockings(targets.current(network.dtype), network.dtype, network.batch):
        driver = (
            _forward(problem, blocking, settings)
            if isinstance(problem, RnnProblem)
            else Backward(problem, blocking, settings)
        )
        yield Candidate(blocking.name, driver.cycles / CLOCK, driver.least_bytes, driver.build)


def _forward(problem: RnnProblem, blocking: Blocking, settings: Settings) -> Forward:
    """Under a workspace limit, stretches get shorter until they fit."""
    steps = min(ceil_div(STRETCH_ROWS, max(problem.batch, 1)), max(problem.steps, 1))
    while True:
        driver = Forward(problem, blocking, settings, steps)
        if steps == 1 or settings.workspace_limit is None or driver.least_bytes <= settings.workspace_limit:
            return driver
        steps //= 2

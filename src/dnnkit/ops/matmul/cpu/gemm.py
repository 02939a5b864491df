"""The algorithm "gemm": register tiles on panels of b, for every product."""

from collections.abc import Iterator, Sequence
from typing import Any

from dnnkit.backends.cpu.launch import CLOCK, threads_within
from dnnkit.backends.cpu.memory import borrow, give_back
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, Kernel
from dnnkit.ops.matmul.cpu.product import Product, products
from dnnkit.ops.matmul.problem import B, MatmulProblem


def candidates(problem: MatmulProblem, settings: Settings) -> Iterator[Candidate]:
    for product in products(problem, problem.dtype):
        yield candidate(product, settings)


def candidate(product: Product, settings: Settings) -> Candidate:
    packed_bytes, scratch_bytes = product.packed_bytes, product.work(1).scratch_bytes
    rows, terms = product.problem.matrices.rows.size, product.problem.matrices.terms.size

    def build() -> Kernel:
        launch = product.launch(threads_within(settings, product.cycles, packed_bytes, scratch_bytes), settings)
        packer, size = None if product.on_the_fly else product.packing.packer(settings), launch.scratch_bytes

        def run(arrays: Sequence[Any], at: list[int]) -> None:
            workspace = borrow(packed_bytes + size)
            if packer:
                at[B] = packer.panels(arrays[B], at[B], workspace.address)
            launch.run(workspace.address + packed_bytes, *at, rows, terms)
            give_back(workspace)

        return Kernel(run, packed_bytes + size)

    return Candidate(product.variant, product.cycles / CLOCK, packed_bytes + scratch_bytes, build)

"""The weights' gradient of a 1x1 layer of few outputs."""

import pytest

from tests.conv_cases import BASE
from tests.conv_gradient_cases import check_weights
from tests.cpu.variants import check_beside_a_guard_page, ending_in

HEAD = BASE.but(x=(2, 144, 9, 21), w=(3, 144, 1, 1), padding=0)
CASES = {
    "fewer_tasks_than_threads": HEAD,
    "several_splits": HEAD.but(x=(3, 144, 31, 35)),
    "strided_and_cropped": HEAD.but(w=(1, 144, 1, 1), stride=2, padding=[(-1, 0), (0, -2)], layout="channel_slice"),
}


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_named_cases(name, at_end):
    check_beside_a_guard_page(CASES[name], ending_in("in place"), check_weights, at_end)

"""Every CPU algorithm against the reference, with inputs, outputs and workspace against guard pages."""

import pytest

from tests.conv_cases import CASES
from tests.cpu.variants import check_variants


@pytest.mark.parametrize("name", CASES)
def test_named_cases(name):
    assert check_variants(CASES[name])

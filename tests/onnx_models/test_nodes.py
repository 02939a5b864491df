import re
from pathlib import Path

import pytest

from dnnkit.onnx.operators import OPERATORS
from tests.onnx_models.node_cases import cases, check_all, lacks_a_type


@pytest.mark.long
def test_onnxs_node_tests_pass():
    check_all(cases())
    assert sum(not lacks_a_type(case) for case in cases()) > 550


def test_the_manual_lists_every_operator():
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/onnx.md").read_text()))
    assert not {name.rpartition(".")[2] for name in OPERATORS} - words

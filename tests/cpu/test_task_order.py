"""What a thread keeps from one task for the next must be right in whatever order the tasks come."""

import pytest

import dnnkit as dk
from tests.shuffled import shuffled_tasks
from tests.soak.calls import Call, dense
from tests.soak.trial import Trial


def array(*shape, layout="channels_last"):
    return dense(shape, "float32", layout)


X = array(2, 37, 15, 17)
COLUMNS = array(2, 37 * 9, 15 * 17, layout="contiguous")

# Their last blocks of channels are short, and so have code of their own. Their boxes differ in size.
CALLS = {
    "conv": Call(dk.conv, array(1, 37, 3, 11), array(133, 37, 3, 3), padding=1),
    "data gradient": Call(dk.conv_backward_data, array(1, 37, 3, 11), array(37, 133, 3, 3), (1, 133, 3, 11), padding=1),
    "im2col": Call(dk.im2col, X, 3, padding=1, order="unfold"),
    "col2im": Call(dk.col2im, COLUMNS, X.shape, 3, padding=1, order="unfold"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_any_order_of_tasks(call):
    with dk.config(threads=4, transforms=False):
        candidate = call.offers()[0].candidate
        for seed in range(12):
            with shuffled_tasks(seed):
                assert Trial(call, seed).fault_of(candidate) is None

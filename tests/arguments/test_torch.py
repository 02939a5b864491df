"""`dnnkit.torch.functional` on odd arguments, by the eager route and through PyTorch's dispatcher."""

import contextlib
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dnnkit as dk
import dnnkit.torch
import dnnkit.torch.functional as ours
from tests.arguments import odd
from tests.arguments.trials import Trial, arrays_in, assert_alike, noting, share
from tests.profiler.calls import X

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


class Dispatched(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return operator(*arguments, **keywords or {})


each_function = pytest.mark.parametrize("name", ours.__all__)
each_route = pytest.mark.parametrize("route", [contextlib.nullcontext, Dispatched], ids=["eager", "dispatched"])


def trial_of(name):
    """On the reference, and without what the differentiable function lacks."""
    trial = Trial.of(name).unpacked()
    arguments = {key: value for key, value in trial.arguments.items() if key != "blend"}
    arrays = tuple(each for each in trial.arrays if each != "out")
    return Trial(trial.function, arguments | {"out": None, "algorithm": "reference"}, arrays)


def first_result(trial, route):
    arguments = {
        name: value for name, value in trial.changing(trial.arrays, odd.tensor).arguments.items() if name != "out"
    }
    with route():
        results = getattr(ours, trial.function.__name__)(**arguments)
    return arrays_in(results)[:1]


@each_function
@each_route
def test_any_value_of_an_option(name, route):
    trial = trial_of(name)
    assert_alike(first_result(trial, route), trial.expected()[:1])
    options = set(trial.options) - {"algorithm", "seed"}
    for option, value in share(itertools.product(sorted(options), odd.VALUES), name, 5):
        changed = trial.but(**{option: value})
        with noting(option, value), contextlib.suppress(dk.Error):
            if changed.is_small():
                assert_alike(first_result(changed, route), changed.expected()[:1])


@each_function
@each_route
def test_what_no_kernel_can_read_is_refused(name, route):
    trial = trial_of(name)
    kinds = ["list", "text", "buffer", "meta", "sparse", "nested", "conjugate_bit", "freed_storage"]
    for argument, kind in itertools.product(trial.arrays, kinds):
        changed = trial.changing([argument], odd.REFUSED[kind][0])
        if (argument, kind) != (trial.arrays[0], "meta"):  # which asks only for the result's shape
            with noting(argument, kind), pytest.raises(dk.Error):
                first_result(changed, route)


def test_a_list_that_changes_before_backward():
    x, axis = torch.randn(3, 3, requires_grad=True), [0]
    y = ours.softmax(x, axis)
    axis[0] = 1
    torch.testing.assert_close(*(torch.autograd.grad(each[0, 0], x) for each in (y, x.softmax(0))))


@pytest.mark.parametrize(
    "loss",
    [lambda y: y.sgn().sum(), lambda y: (torch.complex(torch.ones_like(y), y).conj() * 1j).real.sum()],
    ids=["zeros_without_memory", "negative_bit"],
)
def test_a_gradient_that_is_not_in_memory(loss):
    x, arrived = torch.randn(3, 3, requires_grad=True), []
    y = ours.softmax(x)
    y.register_hook(arrived.append)
    torch.testing.assert_close(*(torch.autograd.grad(loss(each), x) for each in (y, x.softmax(1))))
    assert arrived[0]._is_zerotensor() or arrived[0].is_neg()


@pytest.mark.parametrize("kind", ["negative_bit", "zeros_without_memory"])
@pytest.mark.parametrize("recorded", [False, True])
def test_an_accelerated_model_takes_what_pytorch_takes(kind, recorded):
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 4, 3), torch.nn.ReLU()).eval()
    x = odd.REFUSED[kind][0](X.copy())
    expected = model(x)
    dnnkit.torch.accelerate(model)
    with torch.set_grad_enabled(recorded):
        for _ in range(3):  # The later calls may find a tape.
            torch.testing.assert_close(model(x), expected)
            model(odd.tensor(X.copy()))

"""Batch norm's definition against PyTorch in float64, and its interface."""

import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import dnnkit as dk
from dnnkit.dispatch.find import subject_of
from dnnkit.dispatch.tuning import search
from tests.arguments.libraries import Foreign
from tests.batch_norm_cases import CASES, FUSED, draw, results_of
from tests.im2col_cases import on_cpu

PYTORCH = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "softplus": lambda x: functional.softplus(x, threshold=99),
    "abs": torch.abs,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "mish": functional.mish,
    "leaky_relu": functional.leaky_relu,
    "clipped_relu": lambda x, alpha: functional.hardtanh(x, 0, alpha),
    "elu": functional.elu,
    "tanh": lambda x, alpha, beta: beta * torch.tanh(alpha * x),
    "power": lambda x, alpha, beta, gamma: functional.threshold(alpha + beta * x, 1e-6, 0) ** gamma,
    "hardsigmoid": lambda x, alpha, beta: functional.hardtanh(alpha * x + beta, 0, 1),
    "linear": lambda x, alpha, beta: alpha * x + beta,
    "clip": functional.hardtanh,
}


def in_pytorch(case):
    """The kept axes are flattened into PyTorch's channels, and the others into its batch."""
    tensors = {name: torch.from_numpy(each) for name, each in draw(case).items()}
    axes = case.axes or (0, *range(2, len(case.x)))
    leaves = {
        name: tensors.get(name, torch.full(case.kept, value).double()) for name, value in (("scale", 1), ("shift", 0))
    }
    leaves |= {name: tensors[name] for name in ("x", "residual") if name in tensors}
    for leaf in leaves.values():
        leaf.requires_grad_()
    statistics = ("mean", "variance") if case.given else ("running_mean", "running_variance")
    per_channel = [(tensors | leaves)[name].view(-1) for name in (*statistics, "scale", "shift")]
    moved = tensors["x"].movedim(axes, tuple(range(len(axes))))
    y = functional.batch_norm(moved.reshape(-1, per_channel[0].numel()), *per_channel, training=not case.given)
    y = y.view(moved.shape).movedim(tuple(range(len(axes))), axes) + tensors.get("residual", 0)
    activation = (
        case.activation if isinstance(case.activation, dk.Activation) else dk.Activation(case.activation or "identity")
    )
    y = PYTORCH[activation.name](y, *activation.parameters)
    y.backward(tensors["dy"])
    return {"y": y, "inference": y, **{name: tensors[name] for name in statistics}} | {
        f"d{n}": t.grad for n, t in leaves.items()
    }


@pytest.mark.parametrize("algorithm", ["reference", "auto"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.dtype == "float32"])
def test_against_pytorch(name, algorithm):
    case = CASES[name].but(dtype="float64", parameter_dtype="float64")
    found = results_of(case, algorithm, on_cpu, np.asarray)
    for result, wanted in in_pytorch(case).items():
        assert_allclose(found[result], wanted.detach().numpy(), rtol=1e-12, atol=1e-12, err_msg=result)


@pytest.mark.parametrize("name", PYTORCH)
def test_slopes_are_pytorchs_even_at_the_kinks(name):
    activation = dk.Activation(name, *{"clip": (-1, 2), "power": (0.5, 2, 1.5), "tanh": (0.3, -2)}.get(name, ()))
    x = (torch.arange(-64, 65, dtype=torch.float64) / 8).requires_grad_()
    PYTORCH[name](x, *activation.parameters).sum().backward()
    assert_allclose(activation.slope(x.detach().numpy()), x.grad.numpy(), atol=1e-14)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, C = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32), ones(3)
READ_ONLY = np.broadcast_to(ones(3), 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"axes": (0, 2, -2)}, "none twice"),
        ({"axes": ()}, "at least one axis"),
        ({"axes": (0, 4)}, "each of axes must be at most 3, got 4"),
        ({"axes": (0.0, 2, 3)}, "each of axes must be an integer"),
        ({"x": ones(3)}, "x must have 2 to 5 dimensions"),
        ({"x": None}, "x must be an array"),
        ({"x": X.astype(np.int8)}, "x has type int8"),
        ({"x": dk.pack(X)}, "x comes from dk.pack"),
        ({"scale": ones(4)}, r"scale must have shape \(3,\)"),
        ({"shift": ones(1, 3, 1, 1)}, r"shift must have shape \(3,\)"),
        ({"shift": ones(3, dtype=np.int32)}, "shift has type int32"),
        ({"scale": [1, 1, 1]}, "scale must be a NumPy array"),
        ({"residual": X[:1]}, "residual must have the shape of x"),
        ({"residual": X.astype(np.float16)}, "residual has type float16"),
        ({"eps": -1e-5}, "eps must be finite and not negative"),
        ({"eps": "small"}, "eps must be a number"),
        ({"momentum": 1.5}, "momentum must be from 0 to 1"),
        ({"momentum": None}, "momentum must be a number"),
        ({"unbiased": "no"}, "unbiased must be True or False"),
        ({"mean": C}, "mean was given without variance"),
        ({"mean": C, "variance": C}, "running_mean cannot go with mean and variance"),
        ({"x": ones(1, 3, 1)}, "running_variance cannot be unbiased"),
        ({"running_variance": READ_ONLY}, "running_variance is read-only"),
        ({"running_variance": np.broadcast_to(np.float32(1), 3)}, "running_variance may overlap itself"),
        ({"running_variance": C, "scale": C}, "running_variance overlaps scale"),
        ({"statistics": (C, C)}, r"statistics must be a tuple \(mean, variance, count\)"),
        ({"statistics": (C, C, 39)}, "the count of statistics must be at least 40"),
        ({"statistics": (C, ones(2), 80)}, r"statistics\[1\] must have shape"),
        ({"out": X[::-1]}, "out overlaps x; it may be exactly x or residual"),
        ({"out": X.astype(np.float64)}, "out has type float64"),
        ({"activation": "swish"}, "activation must be one of"),
        ({"algorithm": "winograd"}, "algorithm must be one of"),
    ],
)
def test_a_refused_call_leaves_the_running_statistics(changes, message):
    running = {"running_mean": ones(3), "running_variance": ones(3)}
    with pytest.raises(dk.InvalidArgument, match=message):
        dk.batch_norm_training(**{"x": X} | running | changes)
    assert_array_equal(list(running.values()), 1)


def saved_by(x=X, **arguments):
    return dk.batch_norm_training(x, **arguments)[1]


def overwriting(name, activation):
    arrays = {"x": X.copy(), "residual": X.copy()}
    return saved_by(**arrays, out=arrays[name], activation=activation)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"saved": saved_by(X[:1])}, r"saved comes from an x of shape \(1, 3, 4, 5\)"),
        (lambda: {"saved": dk.BatchNormSaved(ones(4), ones(4))}, r"saved.mean must have shape \(3,\)"),
        (lambda: {"saved": dk.BatchNormSaved(C)}, "a variance or an inv_std"),
        (lambda: {"saved": (C, C)}, "saved must be a dk.BatchNormSaved"),
        (lambda: {"saved": saved_by(), "axes": 0}, "axes is 0, but saved has axes"),
        (lambda: {"saved": saved_by(), "eps": 0.1}, "eps is 0.1, but saved has eps"),
        (lambda: {"saved": saved_by(scale=C)}, "scale is None"),
        (lambda: {"saved": saved_by(statistics=(C, C, 80))}, "needs sums="),
        (lambda: {"saved": overwriting("x", "relu")}, "out=x"),
        (lambda: {"saved": overwriting("residual", "silu")}, "out=residual"),
        (lambda: {"sums": (C, None)}, "sums must be a tuple"),
        (lambda: {"dy": X[:1]}, "dy must have the shape of x"),
        (lambda: {"dy": X.astype(np.float64)}, "dy has type float64"),
        (lambda: {"eps": -1}, "eps must be finite and not negative"),
    ],
)
def test_backward_refuses(changes, message):
    with pytest.raises(dk.InvalidArgument, match=message):
        dk.batch_norm_backward(**{"dy": X, "x": X} | changes())


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "one or more tuples"),
        ((C, C, 3), "one or more tuples"),
        ([(C, C, 3), (ones(2), C, 3)], r"the mean of parts\[1\] is a ndarray of shape \(2,\)"),
        ([(C, C, -1)], r"the count of parts\[0\] must be at least 0"),
    ],
)
def test_merging_refuses(parts, message):
    with pytest.raises(dk.InvalidArgument, match=message):
        dk.merge_statistics(parts)


def test_int8_needs_given_statistics():
    with pytest.raises(dk.InvalidArgument, match="needs mean and variance"):
        dk.batch_norm(X.astype(np.int8))


def test_a_biased_running_variance():
    variance = ones(3)
    saved = saved_by(running_variance=variance, momentum=0.25, unbiased=False)
    assert_allclose(variance, 0.75 + 0.25 * saved.variance, rtol=1e-6)
    assert_array_equal(saved_by(ones(1, 3), running_variance=variance, unbiased=False).variance, 0)


def test_saved_holds_the_statistics_and_a_bit_an_element():
    x = dk.channels_last(ones(4, 64, 7, 7))
    saved = saved_by(x, residual=x, activation="relu")
    assert saved.mask.nbytes == x.size // 8
    assert len(pickle.dumps(saved)) < x.size // 8 + 4 * 64 * 4 + 1000
    assert saved_by(x).mask is None


def test_saved_is_a_snapshot_of_given_statistics_and_can_be_copied():
    mean = ones(3)
    saved = saved_by(mean=mean, variance=C, activation="relu")
    wanted = dk.batch_norm_backward(X, X, None, saved)
    mean += 5
    for same in (saved, copy.deepcopy(saved), pickle.loads(pickle.dumps(saved))):
        assert_array_equal(dk.batch_norm_backward(X, X, None, same)[1], wanted[1])


def test_results_are_of_the_first_arguments_kind_and_layout():
    x, running = torch.from_numpy(X).half(), torch.zeros(3)
    y, saved = dk.batch_norm_training(x, running_mean=running, residual=x)
    dx, dscale, _, dresidual = dk.batch_norm_backward(dk.channels_last(x.float()), x, None, saved)
    assert running._version == 1
    assert (y.dtype, y.is_contiguous(), saved.mean.dtype, dscale.dtype) == (torch.half, True, torch.float, torch.float)
    assert all(g.dtype == torch.float and g.is_contiguous(memory_format=torch.channels_last) for g in (dx, dresidual))
    assert dk.batch_norm_backward(torch.ones(()).expand(X.shape), x)[0].is_contiguous()


def test_other_libraries_arrays():
    running = ones(3)
    y, saved = dk.batch_norm_training(Foreign(X), running_mean=Foreign(running), momentum=1, activation="relu")
    gradients = dk.batch_norm_backward(Foreign(X), Foreign(X), None, saved)[:3]
    assert all(isinstance(each, Foreign) for each in (y, saved.mean, *gradients))
    assert_array_equal(running, saved.mean.array)
    assert_array_equal(gradients[0].array, dk.batch_norm_backward(X, X, None, saved_by(activation="relu"))[0])


def test_the_manuals_code_runs():
    page, names = (Path(__file__).parents[1] / "docs" / "batch-norm.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert_allclose(names["dx"], dk.batch_norm_backward(names["dy"], names["x"])[0][:3], atol=1e-5)


def test_results_with_several_parts_are_named():
    x = draw(FUSED)["x"]
    forward, statistics = dk.batch_norm_training(x), dk.batch_norm_statistics(x)

    assert forward._fields == ("y", "saved")
    assert statistics._fields == dk.merge_statistics([statistics])._fields == ("mean", "variance", "count")
    assert dk.batch_norm_backward(x, x, None, forward.saved)._fields == ("dx", "dscale", "dshift", "dresidual")
    assert dk.batch_norm_backward_sums(x, x, forward.saved)._fields == ("dscale", "dshift")


def test_plans():
    values = draw(FUSED)
    dy, x, scale, residual = (values[name] for name in ("dy", "x", "scale", "residual"))
    forward = dk.plan(dk.batch_norm_training, x, scale, residual=residual, activation="relu", eps=0.5)
    y, saved = forward(x, scale, residual=residual)
    wanted, same = dk.batch_norm_training(x, scale, residual=residual, activation="relu", eps=0.5)
    assert_array_equal(y, wanted)
    assert forward(x, scale, residual=residual, eps=0.25)[1].eps == 0.25

    backward = dk.plan(dk.batch_norm_backward, dy, x, scale, saved)
    for found, wanted in zip(backward(dy, x, scale, same), dk.batch_norm_backward(dy, x, scale, saved)):
        assert_array_equal(found, wanted)
    assert isinstance(backward(*map(torch.from_numpy, (dy, x, scale)), saved=saved)[0], torch.Tensor)
    with pytest.raises(dk.InvalidArgument, match="x was planned as"):
        forward(x[:1], scale, residual=residual)
    with pytest.raises(dk.InvalidArgument, match="this plan takes only"):
        forward(x, scale, residual=residual, activation=None)
    with pytest.raises(dk.InvalidArgument, match="was planned as"):
        backward(dy, x, scale, saved_by(x, scale=scale))


@pytest.mark.parametrize("algorithm", ["single_pass", "two_stage"])
def test_the_workspace_limit(algorithm):
    needed = dk.plan(dk.batch_norm, X, algorithm=algorithm).workspace_bytes
    with dk.config(workspace_limit=needed):
        assert_array_equal(dk.batch_norm(ones(*X.shape), algorithm=algorithm), 0)
    with dk.config(workspace_limit=needed - 1), pytest.raises(dk.Unsupported, match="workspace_limit"):
        dk.batch_norm(X, algorithm=algorithm)


def test_a_search_accepts_the_gradient_of_a_constant(monkeypatch):
    """It cancels to rounding errors, which the tiny variance then magnifies."""
    monkeypatch.setitem(search.TIME_ALLOWED, "cpu", 0)
    x = np.broadcast_to(np.float32(1), (3, 8, 50))
    findings = search.search(*subject_of(dk.batch_norm_backward, (x, x), {}))
    assert findings[0].seconds is not None and not any(each.wrong for each in findings)

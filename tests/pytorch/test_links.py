"""Training through links. They serve only a GPU, so here they are also forced onto the CPU's kernels."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dnnkit as dk
from dnnkit.torch import accelerate
from dnnkit.torch.fusion import linking
from tests.effort import THOROUGH
from tests.pytorch.models import Block, MobileNet, ResNet, made, trains_alike
from tests.pytorch.test_accelerate import TIGHT, checkpoints, shares_a_norm, tricky, uses_a_result_twice, with_input
from tests.pytorch.test_backend import compiled, fresh_dynamo, operators  # noqa: F401


@pytest.fixture(autouse=True)
def halves(monkeypatch):
    """Whether each link had a head, and a tail."""
    found, link = [], linking.link

    def noting(options, *tensors):
        results = link(options, *tensors)
        found.append((tensors[1] is not None, tensors[5] is not None))
        return results

    monkeypatch.setattr(linking, "pays", lambda x: True)
    monkeypatch.setattr(linking, "link", noting)
    return found


HEAD, TAIL, BOTH = (True, False), (False, True), (True, True)


def test_a_residual_network_is_cut_between_each_norms_passes(device, halves):
    ours, theirs, x = made(ResNet, device)
    accelerate(ours)
    for _ in range(2):
        trains_alike(ours, theirs, x, **TIGHT)
    assert halves == [TAIL, BOTH, BOTH, BOTH, TAIL, HEAD, HEAD] * 2


def test_biases_and_activations_without_a_mask(device, halves):
    ours, theirs, x = made(MobileNet, device)
    trains_alike(accelerate(ours), theirs, x, **TIGHT)
    assert halves == [TAIL, BOTH, HEAD, TAIL, HEAD]


def test_the_backend_links_too(device, operators):  # noqa: F811
    ours, theirs, x = made(ResNet, device)
    trains_alike(compiled(ours, fullgraph=True, dynamic=THOROUGH), theirs, x, **TIGHT)
    assert operators.count("link_backward") == 8 and "batch_norm_backward" not in operators


def writes_the_input_before_the_norm(self, x):
    y = F.leaky_relu(self.norm(self.conv(x)).detach())
    z = F.conv2d(y, self.other.weight.detach())
    y += 1
    return self.block.bn1(z) + y + x


def drops_the_convolution(self, x):
    y = F.relu(self.norm(self.conv(x)))
    self.block.bn1(self.other(y))
    return y


def activates_twice_and_adds(self, x):
    y = F.relu(self.norm(self.conv(x)))
    return self.block.bn1(self.other(torch.tanh(y))) + (y + x), self.block.conv1(y)


def normalizes_one_result_twice(self, x):
    z = self.conv(x)
    return self.block.bn1(self.other(F.relu(self.norm(z)))), self.block.bn2(z), z


@pytest.mark.parametrize(
    "forward",
    [
        *(writes_the_input_before_the_norm, drops_the_convolution),
        *(activates_twice_and_adds, normalizes_one_result_twice, uses_a_result_twice, shares_a_norm, checkpoints),
    ],
)
def test_any_code_keeps_its_meaning(forward, device, halves):
    ours, theirs, x = (each.to(device) for each in tricky(forward))
    accelerate(ours)
    for _ in range(2):
        trains_alike(ours, theirs, x, **TIGHT)
    assert halves


@pytest.mark.parametrize("frozen", ["conv1", "bn1", "conv2", "conv1 bn1"])
def test_frozen_parameters(frozen, device):
    ours, theirs, x = made(lambda: with_input(Block(8, 8, 1)), device)
    for model in (accelerate(ours), theirs):
        for name in frozen.split():
            getattr(model, name).requires_grad_(False)
        model(x).sin().sum().backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (ours, theirs)), **TIGHT)


def test_autocast_leaves_the_weights_to_the_link(device, halves):
    ours, theirs, x = made(lambda: with_input(Block(8, 8, 1), (8, 8, 6, 6)), device, torch.float32)
    with torch.autocast(device, torch.float16):
        y = accelerate(ours)(x.half())
    for result in (y, theirs(x.half().float())):
        result.float().square().sum().backward()
    assert y.dtype == torch.float16 and halves == [TAIL, BOTH, HEAD]
    for found, expected in zip(ours.parameters(), theirs.parameters()):
        assert found.grad.stride() == found.stride()
        assert (found.grad - expected.grad).norm() < 0.02 * expected.grad.norm()


def test_what_a_link_cannot_take_goes_the_usual_way(halves):
    ours, theirs, x = made(lambda: with_input(nn.Sequential(nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4))))
    trains_alike(accelerate(ours), theirs, x, **TIGHT)
    with pytest.raises(RuntimeError, match="should contain 8 elements"):
        accelerate(nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(4)).double())(x)
    assert not halves


def test_saved_tensors_may_come_back_in_another_layout_and_serve_twice(device):
    ours, theirs, x = made(ResNet, device)
    for model in (accelerate(ours), theirs):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().contiguous(), lambda saved: saved):
            loss = model(x).sin().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (ours, theirs)), **TIGHT)


def test_a_second_derivative_is_refused():
    model, _, x = made(lambda: with_input(Block(8, 8, 1)))
    (dx,) = torch.autograd.grad(accelerate(model)(x.requires_grad_()).square().sum(), x, create_graph=True)
    with pytest.raises(dk.Unsupported, match="second derivative"):
        dx.sum().backward()

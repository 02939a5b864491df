"""`accelerate` and `explain`, against the same model in PyTorch."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import dnnkit as dk
from dnnkit.torch import accelerate, explain, restore
from dnnkit.torch.fusion import packing
from tests.pytorch.models import NETWORKS, Block, ResNet, infers_alike, made, trains_alike

TIGHT = {"rtol": 1e-9, "atol": 1e-9}


def fused(model, *inputs):
    return [" + ".join(each.operations) for each in explain(model, *inputs).records if each.runs_on == "dnnkit"]


@pytest.mark.parametrize("kind", NETWORKS)
def test_networks_agree_with_eager(kind, device):
    ours, theirs, x = made(kind, device)
    assert accelerate(ours) is ours and list(ours.state_dict()) == list(theirs.state_dict())
    for _ in range(2):
        infers_alike(ours, theirs, x, **TIGHT)
        trains_alike(ours, theirs, x, **TIGHT)
    left = {each.operations[0] for each in explain(ours, x).records if each.runs_on == "PyTorch"}
    assert not any(part in name for name in left for part in ("conv", "norm", "pool", "lstm"))


def test_channels_last_models_stay_so_and_frozen_statistics_train(device):
    ours, theirs, x = made(lambda: with_input(Block(8, 8, 2)), device)
    ours, theirs = (model.to(memory_format=torch.channels_last) for model in (accelerate(ours), theirs))
    infers_alike(ours, theirs, x, **TIGHT)
    trains_alike(ours, theirs, dk.channels_last(x), training=False, **TIGHT)
    assert ours.float()(x.float()).is_contiguous(memory_format=torch.channels_last)


def test_autocast(device):
    ours, theirs, x = made(lambda: with_input(Block(8, 8, 1)), device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        infers_alike(accelerate(ours), theirs, x, rtol=0.03, atol=0.05)
        infers_alike(ours, theirs, x.bfloat16(), rtol=0.03, atol=0.05)
        y = ours.train()(x.bfloat16())
    y.sum().backward()
    assert (y.dtype, ours.conv1.weight.grad.dtype) == (torch.bfloat16, torch.float32)


def with_input(model, shape=(3, 8, 6, 6)):
    model.input = shape
    return model


def test_what_is_fused():
    model, _, x = made(ResNet)
    assert fused(model.blocks[0], x) == ["conv2d", "batch_norm + relu", "conv2d", "batch_norm + add + relu"]
    with torch.no_grad():
        assert fused(model.eval(), x) == [
            *("conv2d + relu", "local_response_norm", "max_pool2d"),
            *("conv2d + batch_norm + relu", "conv2d + batch_norm + add + relu"),
            *("conv2d + batch_norm + relu", "conv2d + batch_norm", "conv2d + batch_norm + add + relu"),
        ]


def test_explain_gives_reasons_and_changes_nothing():
    model = nn.Sequential(nn.BatchNorm2d(8), nn.AvgPool2d(2, divisor_override=3), nn.ReLU(), nn.Dropout(), Hidden())
    x = torch.randn(2, 8, 6, 6, dtype=torch.float64)
    before, state = copy.deepcopy(model.double().state_dict()), torch.get_rng_state()
    table = explain(model, x)
    assert [(each.module, each.runs_on) for each in table.records][:3] == [
        ("0", "dnnkit"),
        ("1", "PyTorch"),
        ("2", "PyTorch"),
    ]
    assert all(text in table for text in ("divisor of its own", "cannot follow", "dnnkit runs 1 operations"))
    assert (duplicate := copy.deepcopy(table)) == table and duplicate.records == table.records
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (before, state))
    assert not any("forward" in vars(module) for module in model.modules())


class Hidden(nn.Module):
    def forward(self, x):
        return F.max_pool2d(x, 2) if isinstance(x, torch.Tensor) else None


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


class Tricky(nn.Module):
    input = 3, 8, 6, 6

    def __init__(self):
        super().__init__()
        self.conv, self.other, self.norm = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)
        self.block, self.double_it, self.flag = Block(8, 8, 1), Double.apply, True
        self.offset = nn.Parameter(torch.randn(8, 1, 1))
        self.register_buffer("tally", torch.zeros(1))


def writes_an_input_late(self, x):
    x = self.other(x).detach()
    y = F.conv2d(x, self.conv.weight.detach())
    x.view(-1).mul_(2)
    return F.relu(y) + x + self.offset


def uses_a_result_twice(self, x):
    y = self.norm(self.conv(x))
    return F.relu(y), y, y + y


def drops_a_result(self, x):
    self.norm(x)
    return self.conv(x)


def shares_a_norm(self, x):
    first, second = self.norm(x), self.norm(self.conv(x))
    return torch.cat([second, first])


def broadcasts_and_scales(self, x):
    return torch.add(self.conv(x), x, alpha=2), self.norm(x) + self.offset, 1 + self.other(x)


def writes_through_a_view(self, x):
    y = self.conv(x)
    flat = y.view(3, -1)
    y += 1
    return flat, y[:, :2].transpose(1, 2)


def writes_after_an_activation(self, x):
    y = F.leaky_relu(self.conv(x))
    y += x
    return y


def calls_a_function_of_its_own(self, x):
    return self.double_it(self.norm(self.conv(x))) if self.flag else x


def checkpoints(self, x):
    return checkpoint(self.block, self.conv(x), use_reentrant=False).view(3, -1)


def changes_the_gradient_mode(self, x):
    y = self.conv(x)
    with torch.no_grad():
        z = self.other(x)
    return y + z


def has_no_batch(self, x):
    return self.conv(x[0]), F.max_pool2d(x[1], 2), F.max_pool2d(x, 2, return_indices=True)[0]


def branches_on_its_data(self, x):
    return self.conv(x) if x.sum() > 0 else self.other(x)


def selects_by_its_data(self, x):
    y = self.conv(x)
    chosen = y[y > 0]
    return chosen.view(chosen.size(0), 1)


def writes_a_buffer(self, x):
    y = self.norm(self.conv(x))
    if not self.training:
        self.tally.add_(1)
    return y + self.tally


def returns_pieces(self, x):
    first, second = self.conv(x).chunk(2, 1)
    return second, torch.stack([first, second]), x


TRICKS = (
    *(branches_on_its_data, selects_by_its_data, writes_a_buffer, returns_pieces),
    *(writes_an_input_late, uses_a_result_twice, drops_a_result, shares_a_norm, broadcasts_and_scales),
    *(writes_through_a_view, writes_after_an_activation, calls_a_function_of_its_own, has_no_batch),
    *(checkpoints, changes_the_gradient_mode),
)


def tricky(forward):
    names = dict.fromkeys(("weight", "bn1", "bn2", "conv1", "num_batches_tracked"))  # Code may read only its module's.
    return made(type("Model", (Tricky,), {"forward": forward, **names}))


@pytest.mark.parametrize("forward", TRICKS)
def test_any_code_keeps_its_meaning(forward):
    ours, theirs, x = tricky(forward)
    assert ("forward" in vars(accelerate(ours))) == (forward not in TRICKS[-2:])
    infers_alike(ours, theirs, x, **TIGHT)
    for _ in range(2):
        trains_alike(ours, theirs, x, **TIGHT)


def test_a_mistake_gets_pytorchs_error():
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        accelerate(Block(8, 8, 1))(torch.ones(2, 3, 6, 6))
    with pytest.raises(dk.InvalidArgument, match="got function"):
        accelerate(fused)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.conv2d(x, self.conv.weight, stride=2, padding="same"),
        lambda self, x: F.conv2d(x, self.conv.weight, padding=(0, -1)),
        lambda self, x: F.conv1d(x, self.conv.weight),
        lambda self, x: F.conv2d(x[0], self.conv.weight[..., 0].expand(8, 8, 2)[:, :6]),
        lambda self, x: F.conv2d(x.to(torch.bfloat16), self.conv.weight.to(torch.bfloat16), self.norm.weight.float()),
        lambda self, x: F.max_pool2d(x, 2, padding=2),
        lambda self, x: F.avg_pool2d(x, 3, padding=(1, 2)),
    ],
    ids=["strided_same", "crop", "rank", "rank_of_weights", "wide_bias", "max_pool", "avg_pool"],
)
def test_so_does_one_that_our_primitives_would_take(forward):
    ours, theirs, x = tricky(forward)
    with pytest.raises(RuntimeError) as expected:
        theirs(x)
    assert "forward" in vars(accelerate(ours))
    with pytest.raises(RuntimeError) as found:
        ours(x)
    assert str(found.value) == str(expected.value)


def test_hooks_see_what_pytorch_would_show():
    ours, theirs, x = made(ResNet)
    seen = {ours: [], theirs: []}
    for model in (accelerate(ours), theirs):
        model.blocks[0].conv2.register_forward_hook(lambda _, x, y, to=seen[model]: to.append(y.view(-1).clone()))
        model.blocks[1].bn1.register_forward_pre_hook(lambda _, x: 2 * x[0])
        model.blocks[1].register_full_backward_hook(lambda _, dx, dy, to=seen[model]: to.append(dx[0]))
    infers_alike(ours, theirs, x, **TIGHT)
    trains_alike(ours, theirs, x, **TIGHT)
    torch.testing.assert_close(seen[ours], seen[theirs])
    assert len(seen[ours]) == 4


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_accelerated_and_has_its_own_parameters(duplicate):
    ours, theirs, x = made(ResNet)
    other = duplicate(accelerate(ours))
    nn.init.zeros_(ours.stem[0].weight)
    infers_alike(other, theirs, x, **TIGHT)
    assert other.forward.module is other and other._replicate_for_data_parallel().forward.module is not other
    assert not any("forward" in vars(module) for module in restore(other).modules())


def fused_step(model):
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


def through_data(model):
    model.conv1.weight.data.mul_(2)
    if "forward" in vars(model):
        accelerate(model)


def native_update(model):
    x = torch.arange(16.0, dtype=torch.float64).view(2, 8)
    F.batch_norm(x, model.bn1.running_mean, model.bn1.running_var, training=True)


CHANGES = {
    "fused_step": fused_step,
    "load_state_dict": lambda model: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}),
    "in_place": lambda model: nn.init.constant_(model.bn2.bias, 3),
    "to": lambda model: model.half().double(),
    "eps": lambda model: setattr(model.bn1, "eps", 0.5),
    "through_data": through_data,
    "native_update": native_update,
    "new_parameter": lambda model: setattr(model.bn1, "bias", nn.Parameter(model.bn1.weight.detach() * 2)),
    "new_module": lambda model: setattr(model, "downsample", nn.Tanh()),
    "hook": lambda model: model.conv2.register_forward_hook(lambda _, x, y: 2 * y),
    "parametrization": lambda model: nn.utils.parametrize.register_parametrization(model.conv2, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_packed_weights_follow_changes(change):
    ours, theirs, x = made(lambda: with_input(Block(8, 8, 1)))
    infers_alike(accelerate(ours), theirs, x, **TIGHT)
    for model in (ours, theirs):
        CHANGES[change](model)
    infers_alike(ours, theirs, x, **TIGHT)


@pytest.mark.parametrize("kind", NETWORKS[:3])
def test_a_repeated_inference_runs_none_of_the_models_code(kind, monkeypatch):
    ours, theirs, x = made(kind)
    for each in (x, x[:1]):
        infers_alike(accelerate(ours) if each is x else ours, theirs, each, **TIGHT)
    monkeypatch.setattr("dnnkit.torch.walking._Walk", None)
    for each in (x, x[:1]):
        infers_alike(ours, theirs, each, **TIGHT)


@pytest.mark.parametrize("kind", NETWORKS[:3])
def test_nor_does_a_repeated_training_step(kind, monkeypatch):
    ours, theirs, x = made(kind)
    trains_alike(accelerate(ours), theirs, x, **TIGHT)
    monkeypatch.setattr("dnnkit.torch.walking._Walk", None)
    for _ in range(2):
        trains_alike(ours, theirs, x, **TIGHT)


def reads_the_count(self, x):
    return x + self.norm.num_batches_tracked, self.norm(self.conv(x))


def test_a_training_tape_follows_counts_hooks_and_frozen_parameters():
    ours, theirs, x = tricky(reads_the_count)
    assert "forward" in vars(accelerate(ours))
    for _ in range(3):
        trains_alike(ours, theirs, x, **TIGHT)

    ours, theirs, x = made(lambda: with_input(Block(8, 8, 1)))
    changes = (
        lambda model: None,
        lambda model: model.conv2.requires_grad_(False),
        lambda model: setattr(model.bn1, "momentum", None),
        lambda model: setattr(model.bn1, "momentum", 0.5),
        lambda model: model.bn1.register_full_backward_pre_hook(lambda _, dy: (2 * dy[0],)),
    )
    accelerate(ours).relu.inplace = theirs.relu.inplace = False
    for change in changes:
        change(ours), change(theirs)
        for _ in range(2):
            trains_alike(ours, theirs, x, **TIGHT)


def test_a_frozen_trunk_keeps_its_tape_while_the_head_learns(monkeypatch):
    models, x = made(ResNet)[:2], torch.randn(ResNet.input, dtype=torch.float64)
    for model in (accelerate(models[0]), models[1]):
        model.eval().requires_grad_(False).fc.requires_grad_()
        for _ in range(3):
            model(x).sin().sum().backward()
            torch.optim.SGD(model.fc.parameters(), 0.1).step()
            monkeypatch.setattr("dnnkit.torch.walking._Walk", None)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), **TIGHT)


GAIN = 2


def test_a_tape_follows_what_the_code_reads_outside_its_module(monkeypatch):
    gains = [3]

    class Model(Tricky):
        own_gain, listed_gain = 1, property(lambda _: gains[0])

        def forward(self, x):
            return self.conv(x) * GAIN * (self.own_gain if self.flag else self.listed_gain)

    ours, theirs, x = made(Model)
    infers_alike(accelerate(ours), theirs, x)
    for table, name, value in (globals(), "GAIN", 5), (Model, "own_gain", 7):
        (monkeypatch.setitem if isinstance(table, dict) else monkeypatch.setattr)(table, name, value)
        infers_alike(ours, theirs, x)
    ours.flag = theirs.flag = False
    for gains[0] in (3, 4):
        infers_alike(ours, theirs, x)


def test_weights_are_packed_once_and_freed_with_the_model(monkeypatch):
    import gc

    model, _, x = made(lambda: with_input(Block(8, 8, 1)))
    monkeypatch.setattr(packing, "_entries", {})
    with torch.inference_mode():
        accelerate(model.eval())(x)
        forms = [entry.form for entry in packing._entries.values()]
        model(x)
    assert len(forms) == 2 and all(a is b.form for a, b in zip(forms, packing._entries.values()))
    del model
    gc.collect()
    assert not packing._entries


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN, nn.LSTM])
def test_recurrent_modules_take_every_form_of_input(kind):
    theirs = kind(4, 4, 2, bias=kind is not nn.RNN, **{"proj_size": 2} if kind is nn.LSTM else {}).double()
    ours, x = accelerate(copy.deepcopy(theirs)), torch.randn(5, 3, 4, dtype=torch.float64)
    for given in (x[:, 0], pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)):
        with torch.no_grad():
            torch.testing.assert_close(ours(given), theirs(given))
    assert ("projections" in explain(ours, x)) == (kind is nn.LSTM)


def test_tracers_see_pytorchs_operators():
    ours, theirs, x = made(lambda: with_input(Block(8, 8, 1)))
    accelerate(ours.eval())
    exported = torch.export.export(ours, (x,)).module()
    for traced in (exported, torch.fx.symbolic_trace(ours), torch.vmap(lambda each: ours(each[None])[0])):
        torch.testing.assert_close(traced(x), theirs.eval()(x))

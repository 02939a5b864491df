"""`torch.compile(backend="dnnkit")`. Inductor compiles for seconds a graph, so most cases stop after AOTAutograd."""

from importlib import metadata

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from dnnkit.backends.cpu import compiler
from dnnkit.torch import backend
from tests.effort import THOROUGH
from tests.pytorch.models import NETWORKS, Block, ResNet, infers_alike, made, trains_alike
from tests.pytorch.test_accelerate import CHANGES, TIGHT, TRICKS, checkpoints, tricky, with_input

USUAL_TRICKS = "writes_an_input_late", "uses_a_result_twice", "writes_through_a_view", "changes_the_gradient_mode"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    backend.register()
    torch._dynamo.reset()


@pytest.fixture
def operators(monkeypatch):
    """The names of ours in the graphs that reach Inductor. Eager stands in for that, but on a card or when thorough."""
    import torch._inductor.compile_fx as inductor

    found, original = [], inductor.compile_fx

    def record(graph, inputs):
        names = (str(node.target).split(".") for node in graph.graph.nodes)
        found.extend(name[1] for name in names if name[0] == "dnnkit")
        return graph

    def compile_fx(graph, inputs, **options):
        if THOROUGH or any(each.is_cuda for each in inputs if torch.is_tensor(each)):

            def inner(graph, inputs, **options):
                return inductor.compile_fx_inner(record(graph, inputs), inputs, **options)

            return original(graph, inputs, inner, **options)
        return aot_eager(graph, inputs, record, record)

    monkeypatch.setattr(inductor, "compile_fx", compile_fx)
    with torch._inductor.config.patch(fallback_random=True, force_disable_caches=True):
        yield found


def compiled(model, **options):
    return torch.compile(model, backend="dnnkit", **options)


def test_the_entry_point_names_the_backend():
    try:
        entry_points = metadata.distribution("dnnkit").entry_points
    except metadata.PackageNotFoundError:
        pytest.skip("dnnkit is not installed")
    assert [each.load() for each in entry_points.select(group="torch_dynamo_backends")] == [backend.compile_graph]


@pytest.mark.parametrize("kind", NETWORKS)
def test_networks_agree_with_eager(kind, device, operators):
    ours, theirs, x = made(kind, device)
    for layer in (*ours.modules(), *theirs.modules()):
        if isinstance(layer, torch.nn.Dropout) and x.is_cuda:
            layer.p = 0  # Eager's fused kernel draws other masks than a compiled graph.
    ours = compiled(ours, fullgraph=True)
    for _ in range(2):
        infers_alike(ours, theirs, x, **TIGHT)
        trains_alike(ours, theirs, x, **TIGHT)
    gradients = {"rnn_backward"}, {"conv_backward_weights", "batch_norm_backward"}, {"link_backward"}
    assert any(each <= set(operators) for each in gradients)


def test_a_block_is_one_call_for_each_convolution_and_new_sizes_compile_no_kernel(operators, monkeypatch):
    ours, theirs, x = made(lambda: with_input(Block(8, 8, 2), (4, 8, 12, 10)))
    ours = compiled(ours, dynamic=True)
    infers_alike(ours, theirs, x, **TIGHT)
    monkeypatch.setattr(compiler, "compile_module", pytest.fail)
    infers_alike(ours, theirs, torch.randn(3, 8, 12, 14, dtype=x.dtype), **TIGHT)
    assert operators == ["folded_conv"] * 3
    for change in ("fused_step", "native_update", "load_state_dict"):
        for model in (ours._orig_mod, theirs):
            CHANGES[change](model)
        infers_alike(ours, theirs, x, **TIGHT)


@pytest.mark.parametrize("forward", TRICKS if THOROUGH else [each for each in TRICKS if each.__name__ in USUAL_TRICKS])
def test_any_code_keeps_its_meaning(forward, operators):
    ours, theirs, x = tricky(forward)
    # Recomputing a checkpoint updates running statistics again in eager, and not under torch.compile.
    trains_alike(compiled(ours), theirs, x, training=forward is not checkpoints, **TIGHT)
    assert operators


def test_without_a_compiler_the_rest_runs_eagerly(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", pytest.fail)
    ours, theirs, x = made(ResNet)
    trains_alike(compiled(ours), theirs, x, **TIGHT)


def test_inductor_takes_the_rest_and_the_mode():
    ours, theirs, x = made(lambda: with_input(Block(8, 8, 1)))
    ours, theirs, x = (each.to(memory_format=torch.channels_last) for each in (ours, theirs, x))
    with torch._inductor.config.patch(implicit_fallbacks=False):  # which would never end on a deep graph in 2.11
        infers_alike(compiled(ours, mode="reduce-overhead"), theirs, x, **TIGHT)
    with pytest.raises(Exception, match="Unrecognized mode=quick"):
        compiled(ours, mode="quick")(x)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")
def test_cuda_graphs_replay_with_the_present_weights():
    from torch._dynamo.utils import counters

    counters.clear()
    ours, theirs, x = made(ResNet, "cuda")
    ours = compiled(ours, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        trains_alike(ours, theirs, x, **TIGHT)
        infers_alike(ours, theirs, x, **TIGHT)
    assert not counters["inductor"]["cudagraph_skips"]

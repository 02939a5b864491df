import pytest

from dnnkit.profiler.suites import SUITES

# Convolutions, and the weights in them: each network's well-known count, less its classifier, biases and norms.
SIZES = {
    "resnet50": (53, 25_557_032 - 2_049_000 - 53_120),
    "resnext101": (104, 44_177_704 - 2_049_000 - 137_856),
    "mobilenet_v2": (52, 3_504_872 - 1_281_000 - 34_112),
    "vgg19": (16, 20_024_384 - 5_504),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_suite_has_its_networks_layers_and_weights(name):
    layers = SUITES[name].layers()

    weights = sum(layer.repeats * layer.workload.problem.w.size for layer in layers)
    assert (sum(layer.repeats for layer in layers), weights) == SIZES[name]


@pytest.mark.parametrize(
    ("name", "last_output"),
    [
        ("resnet50", (2048, 7, 7)),
        ("resnext101", (2048, 7, 7)),
        ("mobilenet_v2", (1280, 7, 7)),
        ("vgg19", (512, 14, 14)),
        ("unet3d", (3, 28, 44, 44)),
        ("resnext3d", (2048, 1, 4, 4)),
        ("csn152", (2048, 4, 7, 7)),
    ],
)
def test_a_network_ends_at_its_known_size_and_its_layers_are_distinct(name, last_output):
    *_, (_, last) = SUITES[name].convolutions()
    layers = SUITES[name].layers()

    assert last.problem.out.shape[1:] == last_output
    assert len({layer.name for layer in layers}) == len(layers)
    assert len({layer.workload.problem.command_line() for layer in layers}) == len(layers)


@pytest.mark.parametrize(
    ("selection", "distinct", "in_all", "flag"),
    [
        ("resnet50 --match 3x3s1", 4, 13, ",3,3 --padding 1"),
        ("resnet50 --match 3x3s2", 3, 3, ",3,3 --stride 2"),
        ("resnext101 --match grouped", 7, 33, "--groups 32"),
        ("mobilenet_v2 --match depthwise", 10, 17, ",1,3,3"),
        ("vgg19 --batch-size 8", 9, 16, "--input 8,"),
        ("resnet50 --dtype int8", 23, 53, "--bias int32 --activation relu"),
        ("fbgemm-layers --match grouped --batch-size 50", 7, 7, "quantized_conv --input 50,"),
        ("col2im-layers --order unfold", 5, 5, "--order unfold --layout contiguous"),
        ("resnet50 --direction data,weights", 46, 106, "conv --direction"),
        ("grouped-layers --match 3d.*depthwise", 7, 50, ",1,3,3,3"),
        ("grouped-layers --direction weights", 31, 133, "--groups"),
        ("long-windows --match 1d", 2, 2, ",1024"),
        ("vgg19", 9, 16, "--activation relu --bias"),
        ("unet3d --dtype float16 --layout contiguous", 15, 15, "--dtype float16 --layout contiguous"),
    ],
)
def test_selecting_and_changing_layers(dnnkit, selection, distinct, in_all, flag):
    rows = dnnkit(f"profile {selection} --list --json").rows

    assert (len(rows), sum(row["repeats"] for row in rows)) == (distinct, in_all)
    assert all(flag in row["problem"] for row in rows)

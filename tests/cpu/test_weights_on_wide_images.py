"""The weights' gradient where whole rows would make a box too flat, and what "auto" picks there."""

from unittest import mock

import pytest

import dnnkit as dk
from dnnkit.backends.cpu import targets
from tests.conv_cases import BASE, GROUPS_OF_4
from tests.conv_gradient_cases import check_weights
from tests.cpu.variants import check_beside_a_guard_page, one_of_each_kind
from tests.soak.calls import Call, dense

NARROW = GROUPS_OF_4.but(x=(2, 32, 19, 101), w=(32, 4, 3, 3))
CASES = {
    "short_last_boxes": NARROW,
    "several_images_in_a_box": NARROW.but(x=(5, 32, 3, 101), dtype="bfloat16"),
    "several_planes_in_a_box": NARROW.but(x=(1, 32, 5, 3, 83), w=(32, 4, 3, 3, 3), padding_mode="reflect"),
    "strided": BASE.but(x=(1, 16, 37, 203), w=(16, 16, 5, 5), stride=2, padding=2),
    "in_zones": BASE.but(x=(2, 16, 5, 131), w=(16, 16, 3, 3), dilation=(3, 1), padding=(3, 1)),
}
each_x86 = pytest.mark.parametrize("isa", ["avx2", "avx512"])


def direct(names):
    return one_of_each_kind([name for name in names if name[0] == "direct" and name[1] != "unbuffered"])


def offers(isa, batch, side, group_inputs=4, dtype="float32"):
    """Nothing is compiled, so the host need not have that instruction set."""
    target = next(each for each in targets.FAMILIES["x86_64"] if each.name == isa)
    image, shape = dense((batch, 256, side, side), dtype, "channels_last"), (256, group_inputs, 3, 3)
    with mock.patch.object(targets, "current", return_value=target):
        return Call(dk.conv_backward_weights, image, image, shape, groups=256 // group_inputs, padding=1).offers()


def cheapest_direct(offers):
    return next(offer.candidate for offer in offers if offer.algorithm == "direct")


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_named_cases(name, at_end):
    check_beside_a_guard_page(CASES[name], direct, check_weights, at_end)


@each_x86
def test_a_wide_image_costs_no_more_for_each_pixel(isa):
    small, wide = cheapest_direct(offers(isa, 64, 28)), cheapest_direct(offers(isa, 4, 112))
    assert wide.variant == small.variant
    assert wide.seconds <= small.seconds


@each_x86
@pytest.mark.parametrize(("group_inputs", "algorithm"), [(4, "direct"), (64, "winograd")])
def test_only_wide_groups_repay_winograds_wait_for_memory(isa, group_inputs, algorithm):
    assert offers(isa, 16, 112, group_inputs)[0].algorithm == algorithm


@pytest.mark.parametrize(("isa", "is_fast"), [("avx512_bf16", True), ("amx", False)])
def test_images_are_paired_only_where_the_dot_product_is_fast(isa, is_fast):
    found = offers(isa, 16, 112, 16, "bfloat16")
    assert any(offer.candidate.variant.endswith("paired") for offer in found)
    assert cheapest_direct(found).variant.endswith("paired") == is_fast

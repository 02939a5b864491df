"""What users have written against keeps working, and the reference describes it."""

import numpy as np
import pytest

import dnnkit as dk
from tests.manual import pins, reference


def test_nothing_public_was_removed_or_changed():
    assert not list(pins.breaks(pins.pinned(), pins.present()))


@pytest.mark.parametrize(
    ("changed", "is_broken"),
    [
        (lambda x, y=1, z=2, *, mode="a", more=None: None, False),
        (lambda x, y=1: None, True),
        (lambda x, y=2, *, mode="a": None, True),
        (lambda x, z=2, y=1, *, mode="a": None, True),
        (lambda x, *, y=1, mode="a": None, True),
        (lambda x, y=1, *, mode="a", more: None, True),
    ],
    ids=["added", "removed", "other_default", "moved", "now_a_keyword", "newly_required"],
)
def test_the_pins_allow_only_additions(changed, is_broken):
    old, new = ({"f": list(pins.of_member(each))} for each in (lambda x, y=1, *, mode="a": None, changed))
    assert bool(list(pins.breaks(old, new))) == is_broken


def test_what_dnnkit_hands_out_keeps_its_attributes():
    x = np.ones((2, 2, 3), np.float32)
    for instance, names in [
        (dk.plan(dk.conv, x, x, algorithm="reference"), "algorithm variant workspace_bytes output_shape"),
        (dk.pack(x), "shape dtype"),
        (dk.Activation("relu"), "name alpha beta gamma"),
        (dk.BatchNormSaved(x[0, 0], x[0, 0]), "mean variance inv_std mask axes eps constant_statistics"),
    ]:
        assert [name for name in names.split() if not hasattr(instance, name)] == []


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run `make reference`"

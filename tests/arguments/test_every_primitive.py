"""Every argument of every primitive, replaced by odd things. Each outcome is a right result or a `dk.Error`.

What needs no kernel runs on the reference, which passes through the same checks and the same plan cache.
"""

import itertools
import re

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.dispatch.find import subject_of
from dnnkit.dispatch.tuning import search
from tests.arguments import odd
from tests.arguments.trials import Trial, arrays_in, assert_alike, noting, share
from tests.effort import THOROUGH
from tests.profiler.calls import CALLS

pytestmark = [
    pytest.mark.parametrize("name", CALLS),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning", "error::dnnkit.TuningWarning"),
]


def planned(trial):
    """The same call, through a plan of it that takes the arrays alone."""
    plan = dk.plan(trial.function, **trial.arguments)
    taken = {*trial.arrays, *getattr(trial.primitive, "bundles", ())} & trial.arguments.keys()
    return lambda other: plan(**{name: other.arguments[name] for name in taken})


def test_any_view_gives_the_right_result(name):
    trial = Trial.of(name).with_out()
    inputs = set(trial.arrays) - set(trial.written)
    views = [(kind, trial.arrays) for kind in odd.VIEWS] + [(kind, inputs) for kind in odd.UNWRITABLE]
    for kind, names in share(views, name, 13):
        with noting(kind):
            changed = trial.copied().changing(names, (odd.VIEWS | odd.UNWRITABLE)[kind])
            expected = (trial if kind in odd.VIEWS else changed).expected()
            assert_alike(changed.run(), expected)


def test_what_is_no_array_is_refused_with_its_cause_before_anything_is_written(name):
    trial = Trial.of(name).unpacked().with_out().but(algorithm="reference")
    plan, written = planned(trial), [trial.arguments[each] for each in trial.written]
    plan(trial)
    for argument in (each for each in trial.arrays if arrays_in(trial.arguments[each])[0].size):
        trial.run(), trial.changing([argument], odd.tensor).run()  # so that plans are there to be mistaken
        before = [each.tobytes() for each in written]
        for kind, (change, cause) in share(odd.REFUSED.items(), name, 3):
            changed = trial.changing([argument], change)
            with noting(argument, kind):
                assert re.search(cause, changed.refusal() or "")
                with pytest.raises(dk.InvalidArgument):
                    plan(changed)
                assert [each.tobytes() for each in written] == before


def test_what_cannot_be_written_is_refused(name):
    trial = Trial.of(name).with_out().but(algorithm="reference")
    trial.run()
    for argument, (kind, change) in itertools.product(trial.written, odd.UNWRITABLE.items()):
        changed = trial.changing([argument], change)
        if kind == "read_only" or changed.arguments[argument].size > 1 < changed.arguments[argument].shape[-1]:
            with noting(argument, kind):
                assert re.search(f"{argument} (is read-only|may overlap itself)", changed.refusal() or "")


def test_an_output_that_overlaps_an_input_is_refused_or_harmless(name):
    trial = Trial.of(name).with_out()
    pairs = itertools.product(trial.written, trial.arrays, (0, 1))
    for target, source, shift in pairs:
        old, given = trial.arguments[target], trial.arguments[source]
        if source == target or not isinstance(given, np.ndarray) or min(old.size, given.size) <= shift:
            continue
        memory = np.zeros(old.nbytes + given.nbytes + 8, np.uint8)
        shared = {
            argument: np.ndarray(like.shape, like.dtype, memory, start, like.strides)
            for argument, like, start in ((target, old, shift * given.itemsize), (source, given, 0))
        }
        shared[source][...] = given
        with noting(target, source, shift):
            if error := trial.copied().but(**shared).check():
                assert "overlaps" in error
            else:
                assert (target, shift) == ("out", 0) and source in trial.primitive.may_be_out


def test_any_shape_or_type(name):
    trial = Trial.of(name)
    groups = [[each] for each in trial.arrays] + [trial.arrays]
    for names, (kind, change) in share(itertools.product(groups, odd.OTHERS.items()), name, 5):
        with noting(names, kind):
            trial.copied().changing(names, change).check()


def test_any_dimension_may_be_empty_or_is_refused(name):
    """All arrays lose the dimensions of one size together, so that they still fit each other."""
    trial = Trial.of(name)
    shapes = [each for each in trial.options if each.endswith("_shape")]
    for size in {size for array in arrays_in([trial.arguments[each] for each in trial.arrays]) for size in array.shape}:

        def emptied(array, size=size):
            return array[(..., *[slice(0 if each == size else None) for each in array.shape])]

        fitting = {shape: tuple(each * (each != size) for each in trial.arguments[shape]) for shape in shapes}
        with noting(size):
            trial.copied().changing(trial.arrays, emptied).but(**fitting).check()


def test_any_value_of_an_option(name):
    trial = Trial.of(name)
    for option, value in share(itertools.product(trial.options, odd.VALUES), name, 9):
        changed = trial.copied().but(**{option: value})
        with noting(option, value):
            if (option, value is None) != ("seed", True) and changed.is_small():
                changed.check()


def test_a_cached_plan_changes_no_verdict(name):
    """1, 1.0 and True hash alike, also within a tuple or a list."""
    trial = Trial.of(name).but(algorithm="reference")
    axes = len(trial.arguments.get("x_shape") or np.shape(trial.arguments[trial.arrays[0]])) - 2
    for option in trial.options:
        given = trial.arguments[option]
        per_axis = [(given,) * axes] * (option in ("stride", "padding", "dilation", "window") and type(given) is int)
        for value in [given, *per_axis] if isinstance(given, int | float | tuple | list) else ():
            for other in odd.lookalikes(value):
                changed = trial.but(**{option: other})
                trial.primitive.forget_plans()
                first = changed.refusal()
                trial.primitive.forget_plans()
                assert trial.but(**{option: value}).refusal() is None
                assert changed.refusal() == first, (option, other)


def test_options_at_their_limits(name):
    trial = Trial.of(name)
    for options in share(odd.EXTREMES, name, 2):
        changed = trial.copied().with_geometry(options)
        if changed and changed.is_small():
            with noting(options):
                changed.check()


@pytest.mark.skipif(not THOROUGH, reason="compiles every algorithm")
def test_find_takes_any_view(name, monkeypatch):
    monkeypatch.setitem(search.TIME_ALLOWED, "cpu", 0)
    trial, views = Trial.of(name), odd.VIEWS | odd.UNWRITABLE
    for kind in list(views)[list(CALLS).index(name) % 4 :: 4]:
        changed = trial.changing(set(trial.arrays) - set(trial.written), views[kind])
        with noting(kind):
            assert search.search(*subject_of(changed.function, (), changed.arguments))[0].seconds is not None

"""`dk.find`: timing every way to run a call, and keeping the fastest."""

from collections.abc import Callable
from typing import Any

from dnnkit.core.errors import InvalidArgument
from dnnkit.core.forking import import_module
from dnnkit.dispatch.plan import bind_all
from dnnkit.dispatch.tuning.finding import Finding


def find(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Finding]:
    """Check and time the algorithms for the call `function(*args, **kwargs)`, and store the winner for "auto".

    It gives a Finding for each algorithm: the fastest first, and those that did not run last. It works on scratch
    arrays of the same form, so it neither reads nor changes the values of those given. With `algorithm=`, it tries
    only that one's variants, and so pins the call to it.
    """
    return import_module("dnnkit.dispatch.tuning.search").search_and_store(*subject_of(function, args, kwargs))


def subject_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, str]:
    """The checked call, and the algorithm that it names."""
    primitive, arrays, options, values = bind_all(function, args, kwargs)
    specs = primitive.describe(primitive.adopt(arrays))
    problem, name = primitive.problem(specs, options), primitive.algorithm_named(options[-1], "reference")
    if name == "reference":
        raise InvalidArgument("find times kernels, and algorithm='reference' is what it checks them against")
    return primitive.subject(problem, specs, values), name

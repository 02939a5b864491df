"""A call of any primitive without its data: each array is an ArraySpec."""

from functools import cached_property

import dnnkit as dk
from dnnkit.core import settings
from dnnkit.core.dtypes import ARRAY_DTYPES
from dnnkit.core.spec import CPU
from dnnkit.dispatch import data
from dnnkit.dispatch.algorithm import OpenKernel
from dnnkit.dispatch.choose import survey
from dnnkit.dispatch.plan import bind_all
from dnnkit.dispatch.tuning.subject import Subject
from dnnkit.ops.batch_norm.saved import Record


class Call:
    def __init__(self, function, *positional, **named):
        self.function, self.positional, self.named = function, positional, named
        self.primitive, arrays, self.options, self.values = bind_all(function, positional, named)
        self.given = dict(zip(self.primitive.names(arrays), arrays))
        self.in_place = None  # the name of the input that `out` is

    def but(self, *, in_place=None, **changes):
        call = Call(self.function, *self.positional, **self.named | changes)
        call.in_place = in_place
        return call

    @cached_property
    def problem(self):
        return self.primitive.problem(self.given, self.options)

    @property
    def operands(self):
        """The names and specs of a kernel's arrays: the inputs, and then the results, `out` first."""
        operands = Subject(self.primitive, self.problem, self.given, self.values, settings.current()).operands
        return operands[: len(self.given) - 1], operands[len(self.given) - 1 :]

    @cached_property
    def parameters(self):
        names = self.primitive.parameters
        return self.problem.parameters(**dict(zip(names, self.values))) if names else None

    def bound(self, candidate):
        """What runs that candidate on a kernel's arrays and their addresses."""
        kernel = self.primitive.build(self.problem, candidate)
        return kernel.bind(self.parameters) if isinstance(kernel, OpenKernel) else kernel.run

    def offers(self):
        """Every variant of every algorithm that takes it, with those that "auto" prefers first."""
        algorithms = self.primitive.algorithms
        found = survey(algorithms, "auto", self.problem, settings.current())[0]
        for name in {each.name for each in algorithms if each.only_by_name}:
            try:
                found += survey(algorithms, name, self.problem, settings.current())[0]
            except dk.Unsupported:
                continue
        return found

    def saved(self):
        """What this forward call of batch norm or of a recurrent network would leave for the backward one."""
        problem = self.problem
        if self.function is dk.rnn:
            defaults = dict.fromkeys(("h0", "c0", "seed", "lengths", "peepholes")) | {"dropout": 0.0}
            network, stack = self.options[0], list(self.given.values())[3:-1]
            flat = defaults | dict(zip(("x", "weights"), self.positional)) | self.named
            return dk.RnnSaved(flat | {"network": network, "stack": stack}, problem.reserve.spec)
        kept = {f"saved.{role}": problem.operands[role] for role in problem.kept_roles}
        return dk.BatchNormSaved._restored(kept, Record.of(problem), self.named.get("eps", 1e-5))

    def __str__(self):
        arrays = [f"  {name}: {_text(spec)}" for name, spec in self.given.items() if spec]
        in_place = [f"  out is {self.in_place}"] * bool(self.in_place)
        return "\n".join([self.problem.command_line(), *arrays, *in_place])


def dense(shape, dtype, layout="contiguous", device=CPU):
    return data.laid_out(tuple(shape), layout, ARRAY_DTYPES[dtype], device)


def _text(spec):
    notes = " packed" * spec.packed + " unaligned" * (not spec.aligned)
    return f"{spec.dtype} {spec.shape}, steps {spec.steps}{notes}"

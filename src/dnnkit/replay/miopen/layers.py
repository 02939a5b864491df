"""MIOpenDriver softmax, lrn, activ and dropout."""

from typing import Any

from dnnkit.core.activation import DEFAULTS, PARAMETERS, Activation
from dnnkit.core.errors import InvalidArgument
from dnnkit.replay import building
from dnnkit.replay.job import Job
from dnnkit.replay.miopen.command import SHAPE, Command, Flags

_ACTIVATIONS = (
    *("identity", "sigmoid", "tanh", "relu", "softplus", "abs"),
    *("power", "clipped_relu", "leaky_relu", "elu", "clip"),
)
_REGIONS = {"within": "within", "cross": "across", "0": "within", "1": "across"}  # Logs have the numbers.


def softmax(command: Command) -> list[Job]:
    flags = command.flags(f"{SHAPE}, a algorithm 1, m mode 1, A alpha 1, B beta 0")
    forms = ("softmax", "fast"), ("softmax", "auto"), ("log_softmax", "auto")
    primitive, algorithm = forms[flags.integer("algorithm", 0, 2)]
    options = {"axis": 1 if flags.switch("mode") else (1, 2, 3), "blend": (flags.real("alpha"), flags.real("beta"))}
    return _both_directions(flags, primitive, "Softmax", flags.shape(), options, algorithm=algorithm)


def lrn(command: Command) -> list[Job]:
    flags = command.flags(
        f"{SHAPE}, m mode within, N lrnN 5, A alpha 0.001, B beta 0.75, K lrnK 1, b back, P printconv"
    )
    options = {"size": flags.integer("lrnN", 1), "region": flags.chosen("mode", _REGIONS), "k": flags.real("lrnK")}
    options |= {name: flags.real(name) for name in ("alpha", "beta")}
    options["extra"] = "before" if flags.integer("lrnN") % 2 else "after"
    return _both_directions(flags, "lrn", "LRN", flags.shape(), options)


def activation(command: Command) -> list[Job]:
    flags = command.flags(f"{SHAPE}, m mode 3, A alpha 1, B beta 1, G gamma 1")
    return _both_directions(flags, "activate", "Activation", flags.shape(), {"activation": activation_of(flags)})


def activation_of(flags: Flags, prefix: str = "") -> Activation:
    name = _ACTIVATIONS[flags.integer(f"{prefix}mode", 0, len(_ACTIVATIONS) - 1)]
    return Activation(name, *(flags.real(prefix + each) for each in PARAMETERS[: len(DEFAULTS[name])]))


def dropout(command: Command) -> list[Job]:
    flags = command.flags(
        "d input_dim 4, p dropout 0.5, l seed_low 0, m seed_high 0, e use_mask 0, f gen_file, o dump_output"
    )
    if len(lengths := flags.integers("input_dim", 1)) > 5:
        raise InvalidArgument(f"--input_dim takes up to 5 lengths, got {len(lengths)}")
    low, high = (flags.integer(name, -(2**31), 2**32 - 1) % 2**32 for name in ("seed_low", "seed_high"))
    options = {"p": flags.real("dropout"), "masked": flags.switch("use_mask"), "generator": "xorwow"}
    note = "MIOpen logs the rank in place of the lengths, so these are not the call's" if command.logged else None
    shape = command.overrides.batched(lengths) if len(lengths) > 1 else tuple(lengths)
    return _both_directions(flags, "dropout", "Dropout", shape, options | {"seed": high << 32 | low}, note)


def _both_directions(
    flags: Flags,
    primitive: str,
    label: str,
    shape: tuple[int, ...],
    options: dict[str, Any],
    note: str | None = None,
    algorithm: str = "auto",
) -> list[Job]:
    """`algorithm` is the forward pass's."""
    command, jobs = flags.command, []
    for direction in flags.directions("Forward", "Backward"):
        name, chosen = (primitive, algorithm) if direction == "Forward" else (f"{primitive}_backward", "auto")
        layer = building.from_recipe(command.base, name, shape, command.dtype, command.overrides.device, **options)
        jobs.append(flags.job(layer, f"{direction} {label}", note, algorithm=chosen))
    return jobs

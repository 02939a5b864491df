"""The operator of a link (see ops/link), and its gradient."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dnnkit.core import settings
from dnnkit.core.dtypes import DTYPES, as_dtype
from dnnkit.core.spec import channels_last_order
from dnnkit.dispatch.primitive import MOST_PLANS
from dnnkit.ops.link import backward, forward, norms
from dnnkit.ops.link.route import Route, planned
from dnnkit.torch.functional import autocast, shapes
from dnnkit.torch.functional.convolution import BIAS_GRADIENT
from dnnkit.torch.functional.layouts import arranged, layout_of, result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import ACTIVATION, DTYPE, FLAG, GEOMETRY, REAL, SIZES, Kind, Options, activation_of

NO_TAIL = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "eps": 0.0, "momentum": 0.0}


def pays(x: Tensor) -> bool:
    """On the CPU a link would run the same kernels, and its host time does not matter."""
    return x.is_cuda


def link(options: Options, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    """From the tensors of `forward.ARRAYS`: y if there is a head, and then z and its statistics if there is a tail."""
    results = _LINK(*tensors, **options)
    return results[tensors[1] is None : 1 if tensors[5] is None else 3]


def _geometry(options: Options) -> tuple[Any, ...]:
    return options["stride"], options["padding"], options["dilation"], options["groups"]


def _like_image(x: Tensor, shape: Sequence[int] | None = None, dtype: Any = None) -> Tensor:
    return result_like(x, shape, order=channels_last_order(x.dim()), dtype=dtype)


class _Link(Operator):
    name = "link"
    tensors = (
        "Tensor x",
        *(f"Tensor? {name}" for name in forward.ARRAYS[1:-2]),
        *("Tensor(a!)? running_mean", "Tensor(b!)? running_variance"),
    )
    options: Mapping[str, Kind] = {"activation": ACTIVATION, **GEOMETRY, "eps": REAL, "momentum": REAL}
    results, differentiable = "(Tensor, Tensor, Tensor, Tensor, Tensor)", 2

    def run(self, *tensors: Any, **options: Any) -> Any:
        results = planned(forward.lay_out, forward.ARRAYS, tensors, self._fixed(options))(tensors, options["momentum"])
        if updated := [each for each in tensors[-2:] if each is not None]:
            torch.autograd.graph.increment_version(updated)
        return results

    def predict(self, *tensors: Any, **options: Any) -> Any:
        (x, statistics, *_, w), activation = tensors[:6], activation_of(options["activation"])
        _rehearse(forward.lay_out, forward.ARRAYS, tensors, self._fixed(options))
        y = z = measured = mask = weights = None
        if statistics is not None:
            y, mask = _like_image(x), x.new_empty(x.numel() // 8, dtype=torch.uint8) if activation.window else None
        if w is not None:
            z = _like_image(x, shapes.conv_shape(x, w, options))
            measured = x.new_empty((len(norms.ROWS), w.shape[0]), dtype=torch.promote_types(x.dtype, torch.float32))
            weights = None if w.dtype == x.dtype else _like_image(w, dtype=x.dtype)
        return y, z, measured, mask, weights

    def _fixed(self, options: Options) -> tuple[Any, ...]:
        return activation_of(options["activation"]), options["eps"], *_geometry(options)

    def cast(self, device: str, tensors: Sequence[Any], options: Options) -> Sequence[Any]:
        """Float32 weights are left to the link, which also writes their gradient in float32."""
        x, statistics, scale, shift, residual, w, bias, *running = tensors
        if w is None:
            return tensors
        x, _, bias = autocast.cast_layer(device, x, None, bias)
        w = w if w.dtype is torch.float32 else autocast.cast(w, x.dtype)
        return x, statistics, scale, shift, residual, w, bias, *running

    def keep(self, ctx: Any, results: Any, *tensors: Any) -> None:
        (x, statistics, scale, shift, residual, w, bias), (y, z, _, mask, weights) = tensors[:7], results
        needs, activation = ctx.needs_input_grad, activation_of(ctx.options["activation"])
        head, tail = statistics is not None, w is not None
        recomputes = activation.window is None and activation.name != "identity"
        kept = (
            *(x, y if head and tail else None),
            (w if w.dtype == x.dtype else weights) if tail and (head or needs[0]) else None,
            *(statistics, scale, shift if recomputes else None, residual if recomputes else None),
            mask if head and activation.window else None,
        )
        ctx.save_for_backward(*kept)
        ctx.z, ctx.residual = tail and layout_of(z), needs[4] and layout_of(residual)
        ctx.w, ctx.wide_bias = needs[5] and (layout_of(w), w.dtype), needs[6] and bias.dtype is not z.dtype
        if _is_new(x, tail and w.shape, residual is None):
            # A block's result is likely to have a second user: the next block's addition.
            dy, dz = y if head and (residual is not None or not tail) else None, z if tail else None
            _BACKWARD.rehearse((*kept, dy, dz), _backward_options(ctx, tail))

    def backward(self, ctx: Any, dy: Tensor | None, dz: Tensor | None) -> Sequence[Any]:
        needs, options, kept = ctx.needs_input_grad, _backward_options(ctx, dz is not None), list(ctx.saved_tensors)
        dz = None if dz is None else arranged(dz, ctx.z)
        if kept[3] is not None:  # A hook on saved tensors may have changed the layout, which the mask follows.
            kept[0] = arranged(kept[0], ctx.result)
        if options["w_shape"] and options["of_residual"]:
            # With two large results to allocate, it pays to finish with y first, and free it.
            dw = _BACKWARD(kept[1], *[None] * 8, dz, **options | {"of_residual": False})[-1]
            kept[1] = None
            ctx.maybe_clear_saved_tensors()
            dx, dscale, dshift, dresidual, _ = _BACKWARD(*kept, dy, dz, **options | {"w_shape": ()})
        else:
            dx, dscale, dshift, dresidual, dw = _BACKWARD(*kept, dy, dz, **options)
        return (
            *(dx if needs[0] else None, None, dscale if needs[2] else None, dshift if needs[3] else None),
            arranged(dresidual if options["of_residual"] else dy, ctx.residual) if needs[4] else None,
            dw if options["w_shape"] else None,
            BIAS_GRADIENT(dz, wide=ctx.wide_bias) if needs[6] and dz is not None else None,
            *(None, None),
        )


def _backward_options(ctx: Any, has_dz: bool) -> Options:
    given = ctx.options
    passes_on = not has_dz and activation_of(given["activation"]).name == "identity"
    w, dtype = ctx.w if has_dz and ctx.w else (None, torch.float32)
    return {
        **{name: given[name] for name in ("activation", *GEOMETRY)},
        "of_residual": bool(ctx.residual) and not passes_on,
        "w_shape": w.shape if w else (),
        "w_strides": w.strides if w else (),
        "w_dtype": dtype,
    }


class _Backward(Operator):
    name = "link_backward"
    tensors = ("Tensor x", *(f"Tensor? {name}" for name in backward.ARRAYS[1:]))
    options: Mapping[str, Kind] = {
        **{"activation": ACTIVATION, **GEOMETRY, "of_residual": FLAG},
        **{"w_shape": SIZES, "w_strides": SIZES, "w_dtype": DTYPE},
    }
    results, differentiable = "(Tensor, Tensor, Tensor, Tensor, Tensor)", 5

    def run(self, *tensors: Any, **options: Any) -> Any:
        return planned(backward.lay_out, backward.ARRAYS, tensors, self._fixed(options))(tensors, 0.0)

    def predict(self, *tensors: Any, **options: Any) -> Any:
        (x, _, weights, statistics), dtype = tensors[:4], as_dtype("w_dtype", options["w_dtype"], DTYPES.values()).torch
        self.rehearse(tensors, options)
        return (
            None if statistics is None and weights is None else _like_image(x),
            *(None if statistics is None else statistics.new_empty(x.shape[1]) for _ in range(2)),
            _like_image(x) if options["of_residual"] else None,
            x.new_empty_strided(options["w_shape"], options["w_strides"], dtype=dtype) if options["w_shape"] else None,
        )

    def rehearse(self, tensors: Sequence[Any], options: Options) -> None:
        _rehearse(backward.lay_out, backward.ARRAYS, tensors, self._fixed(options))

    def _fixed(self, options: Options) -> tuple[Any, ...]:
        of_weights = options["w_shape"], options["w_strides"], options["w_dtype"]
        return activation_of(options["activation"]), options["of_residual"], of_weights, *_geometry(options)


_seen: set[Any] = set()


def _is_new(x: Tensor, *others: Any) -> bool:
    if type(x) is not Tensor or (key := (x.shape, x.dtype, *others)) in _seen:
        return False
    if len(_seen) >= MOST_PLANS:
        _seen.clear()
    _seen.add(key)
    return True


def _rehearse(lay_out: Callable[..., Route], names: Sequence[str], tensors: Sequence[Any], options: Any) -> None:
    """Raise what the call would, and have a GPU's kernels compile meanwhile. A large network has hundreds."""
    specs = tuple(shapes.spec_of(name, tensor, shapes.traced_value) for name, tensor in zip(names, tensors))
    with settings.config(search=False) as current:
        _compile_ahead(lay_out, names, specs, shapes.traced_value(options), current)


@functools.lru_cache(maxsize=MOST_PLANS)
def _compile_ahead(lay_out: Callable[..., Route], names: Any, specs: Any, options: Any, current: Any) -> None:
    route = lay_out(dict(zip(names, specs)), *options)
    if specs[0].device.kind == "gpu":
        route.build()


_LINK, _BACKWARD = _Link(), _Backward()

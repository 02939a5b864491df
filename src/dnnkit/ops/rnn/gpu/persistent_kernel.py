"""The whole loop over time in one launch, with w_hh in registers, in Gluon.

A team of programs holds one direction's w_hh, each the rows of a few units, and each warp a share of the terms. On
every step a program needs the factors that its whole team wrote on the step before. There is no barrier between
programs: each warp loads its factors straight into the registers that it multiplies from, until they have been
written. Small layers are bound by that one trip through the L2 cache, and large batches by its bandwidth.

The wait always ends. The launch is cooperative, so the whole team is running; its programs take steps and tiles in the
same order; and no value that they store looks unwritten.

Gluon changes between releases, so persistent.py imports this only for those that it knows.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.ops.rnn.gpu.cell_gradients import fetch_gradients, retreat
from dnnkit.ops.rnn.gpu.cells import advance, constants, fetch
from dnnkit.ops.rnn.gpu.layer import Layer, Place, entry, factor_rows, has_work, locate, weight_at
from dnnkit.ops.rnn.gpu.waiting import load_when_written


class Tiling(NamedTuple):
    teams: Any  # in each direction; they share the tiles of sequences
    rows: Any  # sequences in a tile
    units: Any
    gates: Any  # sums for each unit, rounded up to a power of two
    depth: Any  # terms that a warp has in one chunk
    chunks: Any
    overhangs: Any  # whether the last one reaches past the terms
    run: Any  # terms that lie together in a thread
    vector: Any  # of those, how many one load may take
    count: Any  # factors that a thread has in one chunk
    tensor_cores: Any  # whether they multiply, as they do 16-bit types
    prefetches: Any


@gluon.constexpr_function
def _product_layout(role: str, tensor_cores: bool, run: int, warps: int) -> Any:
    """Factors are warp, term, sequence, and shares are warp, sum, sequence.

    Weights are warp, sum, term for the tensor cores, and otherwise warp, term, sum.
    """
    if tensor_cores:
        shares = gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])
        return shares if role == "shares" else gl.DotOperandLayout(int(role == "factors"), shares, run)
    products = gl.BlockedLayout([1, run, 1, 1], [1, 4, 8, 1], [warps, 1, 1, 1], [1, 2, 3, 0])
    return gl.SliceLayout({"shares": 1, "factors": 2, "weights": 3}[role], products)


@gluon.constexpr_function
def _loading_layout(across: bool, units: int, run: int, warps: int) -> Any:
    """Of the weights on their way in, with a warp's threads along memory."""
    if not across:
        return gl.BlockedLayout([1, 1, run], [1, 8, 4], [warps, 1, 1], [2, 1, 0])
    lanes = min(max(units // run, 1), 32)
    return gl.BlockedLayout([1, min(run, units), 1], [1, lanes, 32 // lanes], [warps, 1, 1], [1, 2, 0])


@gluon.constexpr_function
def _shares_layout(rows: int, units: int, gates: int, warps: int) -> Any:
    """Warp, gate, sequence, unit: a thread has every warp's share of all gates of its cells."""
    vector = max(min(rows * units // (32 * warps), 2), 1)
    lanes = min(units // vector, 32)
    beside = min(max(units // (lanes * vector), 1), warps)
    return gl.BlockedLayout(
        [warps, gates, 1, vector], [1, 1, 32 // lanes, lanes], [1, 1, warps // beside, beside], [3, 2, 1, 0]
    )


@gluon.jit
def _indices(COUNT: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Along one of three axes."""
    if AXIS == 0:
        indices = gl.arange(0, COUNT, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        indices = gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        indices = gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    return indices


@gluon.jit
def persistent_sweep(grid: Grid, layer: Layer, tiling: Tiling) -> None:
    SHARES: gl.constexpr = _shares_layout(tiling.rows, tiling.units, tiling.gates, gl.num_warps())
    CELLS: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(0, SHARES))
    program, members = begin(grid), gl.cdiv(layer.hidden, tiling.units)
    first_unit, team = program % members * tiling.units, program // members % tiling.teams
    direction = layer.first_direction + program // (members * tiling.teams)
    unit = first_unit + gl.arange(0, tiling.units, gl.SliceLayout(0, CELLS))[None, :]
    row = gl.arange(0, tiling.rows, gl.SliceLayout(1, CELLS))[:, None]
    fixed, weights = constants(layer, direction, unit), _resident(layer, tiling, direction, first_unit)

    for step in range(layer.timeline.first, layer.timeline.end + (1 if layer.backward else 0)):
        for top in range(team * tiling.rows, layer.timeline.batch, tiling.teams * tiling.rows):
            if has_work(layer, direction, step, top):
                at = locate(layer, direction, step, top + row)
                fetched = fetch_gradients(layer, at, unit) if layer.backward else fetch(layer, at, unit)
                shares = _multiply(layer, tiling, weights, direction, step, top)
                if tiling.prefetches:
                    _prefetch(layer, locate(layer, direction, step + 1, top + row), step, unit)
                sums = _by_gate(shares, layer.product.sums, tiling, SHARES)
                if layer.backward:
                    retreat(layer, at, unit, fixed[2], fetched, sums[0])
                else:
                    advance(layer, at, step, unit, fixed, fetched, sums)


@gluon.jit
def _resident(layer: Layer, tiling: Tiling, direction: gl.tensor, first_unit: gl.tensor) -> gl.tuple:
    """This program's weights, chunk by chunk. All are asked for before any is waited for."""
    WARPS: gl.constexpr = gl.num_warps()
    LOADING: gl.constexpr = _loading_layout(layer.product.across, tiling.units, tiling.run, WARPS)
    term = _indices(WARPS, 0, LOADING) * tiling.depth + _indices(tiling.depth, 2, LOADING)
    index = _indices(tiling.gates * tiling.units, 1, LOADING)
    gate, unit = index // tiling.units, first_unit + index % tiling.units
    exists = (gate < layer.product.sums) & (unit < layer.hidden)
    loaded: gl.tuple = ()
    for chunk in gl.static_range(tiling.chunks):
        own = term + chunk * WARPS * tiling.depth
        pointers = weight_at(layer.product.w, direction, gate * layer.hidden + unit, own)
        loaded += (gl.load(pointers, mask=exists & (own < layer.product.terms), other=0.0),)
    weights: gl.tuple = ()
    for chunk in gl.static_range(tiling.chunks):
        turned = loaded[chunk] if tiling.tensor_cores else loaded[chunk].permute(0, 2, 1)
        weights += (gl.convert_layout(turned, _product_layout("weights", tiling.tensor_cores, tiling.run, WARPS)),)
    return weights


@gluon.jit
def _multiply(
    layer: Layer, tiling: Tiling, weights: gl.tuple, direction: gl.tensor, step: gl.tensor, top: gl.tensor
) -> gl.tensor:
    """Each warp's share of the sums, as warp, sum, sequence."""
    WARPS: gl.constexpr = gl.num_warps()
    FACTORS: gl.constexpr = _product_layout("factors", tiling.tensor_cores, tiling.run, WARPS)
    SUM: gl.constexpr = layer.gates.start.dtype.element_ty
    SHARES: gl.constexpr = _product_layout("shares", tiling.tensor_cores, tiling.run, WARPS)
    shares = gl.zeros((WARPS, tiling.gates * tiling.units, tiling.rows), SUM, SHARES)
    first_row, has_any = factor_rows(layer, locate(layer, direction, step, top))
    if has_any:
        # Nothing would ever write the row of an absent sequence, so it reads the first one's, and its sums go unused.
        rows, has_row = factor_rows(layer, locate(layer, direction, step, top + _indices(tiling.rows, 2, FACTORS)))
        rows = gl.where(has_row, rows, first_row)
        term = _indices(WARPS, 0, FACTORS) * tiling.depth + _indices(tiling.depth, 1, FACTORS)
        for chunk in gl.static_range(tiling.chunks):
            own = term + chunk * WARPS * tiling.depth
            if tiling.overhangs and chunk + 1 == tiling.chunks:
                factors = load_when_written(
                    rows + gl.where(own < layer.product.terms, own, 0), tiling.vector, tiling.count
                )
                factors = gl.where(own < layer.product.terms, factors, gl.zeros_like(factors))
            else:
                factors = load_when_written(rows + own, tiling.vector, tiling.count)
            if tiling.tensor_cores:
                shares = mma_v2(weights[chunk], factors, shares)
            else:
                shares += gl.sum(weights[chunk][:, :, :, None] * factors[:, :, None, :], 1)
    return shares


@gluon.jit
def _prefetch(layer: Layer, at: Place, step: gl.tensor, unit: gl.tensor) -> None:
    """Bring what the next step fetches into the L2 cache. Loads return in order, so a slow one holds up the factors."""
    text: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0"
    wanted = (at.runs & (unit < layer.hidden) & (step + 1 < layer.timeline.end)).to(gl.int32)
    for plane in gl.static_range(layer.gate_count):
        gl.inline_asm_elementwise(
            text, "=r,l,r", [entry(layer, layer.gates, at, at.row, plane, unit), wanted], gl.int32, False, 1
        )


@gluon.jit
def _by_gate(shares: gl.tensor, COUNT: gl.constexpr, tiling: Tiling, LAYOUT: gl.constexpr) -> gl.tuple:
    """The sums of each gate, as sequence, unit."""
    shares = shares.reshape(gl.num_warps(), tiling.gates, tiling.units, tiling.rows).permute(0, 1, 3, 2)
    total = gl.sum(gl.convert_layout(shares, LAYOUT), 0)
    gate = _indices(tiling.gates, 0, gl.SliceLayout(0, LAYOUT))
    sums: gl.tuple = ()
    for index in gl.static_range(COUNT):
        sums += (gl.sum(gl.where(gate == index, total, -0.0), 0),)
    return sums

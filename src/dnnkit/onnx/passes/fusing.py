"""Letting a node absorb the one that alone reads its result: factors for each channel, a residual, an activation."""

from typing import Any

import numpy as np

from dnnkit.core.activation import Activation
from dnnkit.onnx.elements import is_floating, wide
from dnnkit.onnx.graph import Graph, Node, blaming
from dnnkit.onnx.operators.activations import ACTIVATIONS, activation_of
from dnnkit.onnx.operators.arithmetic import OPERATIONS
from dnnkit.onnx.operators.normalization import EPSILON

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_TAKE_AN_ACTIVATION = (*_CONVOLUTIONS, "BatchNormalization", "Gemm", "MatMul", *OPERATIONS)
_KEEP_THE_RANK = ("BatchNormalization", "Concat", "MaxPool", "AveragePool", "Pad", "Resize", *ACTIVATIONS)


def fuse(graph: Graph) -> None:
    _name_gated_activations(graph)
    _pad_within_convolutions(graph)
    graph.prune()
    _Fuser(graph).run()
    graph.prune()


def known_activation(graph: Graph, node: Node) -> Activation | None:
    if not all(name in graph.constants for name in node.inputs[1:] if name):
        return None
    with blaming(node):
        return activation_of(node.operator, [graph.constants.get(name) for name in node.inputs[1:]], node.attributes)


def _name_gated_activations(graph: Graph) -> None:
    """Exporters spell SiLU and hardswish as x times its gate."""
    gates = {node.outputs[0]: node for node in graph.nodes if node.operator in ("Sigmoid", "HardSigmoid")}
    for node in graph.nodes:
        for x, other in (node.inputs, node.inputs[::-1]) if node.operator == "Mul" else ():
            if (gate := gates.get(other)) and gate.inputs == [x] and (found := known_activation(graph, gate)):
                if found.name == "sigmoid":
                    node.operator, node.inputs = "Swish", [x]
                elif (np.float32(found.alpha), found.beta) == (np.float32(1 / 6), 0.5):
                    node.operator, node.inputs = "HardSwish", [x]


def _pad_within_convolutions(graph: Graph) -> None:
    pads = {node.outputs[0]: node for node in graph.nodes if node.operator == "Pad"}
    for node in graph.nodes:
        if node.operator != "Conv" or not (pad := pads.get(node.inputs[0])) or pad.input(3):
            continue
        value = graph.constants.get(pad.input(2), 1) if pad.input(2) else pad.attributes.get("value", 0)
        if pad.attributes.get("mode", "constant") == "constant" and not np.any(value):
            node.inputs[0] = pad.inputs[0]
            node.set_input(4, pad.input(1) or graph.add_constant(np.array(pad.attributes["pads"], np.int64)))


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses = graph, graph.uses()
        self._producers: dict[str, Node] = {}
        self._ranks = {name: value.ndim for name, value in graph.constants.items()}  # where they are known
        self._ranks |= {each.name: len(each.shape) for each in graph.inputs if each.shape is not None}

    def run(self) -> None:
        """A node that absorbs another takes its turn, since a residual may not be ready before."""
        turns: dict[Node, int] = {}
        for turn, node in enumerate(self._graph.nodes):
            candidates = [self._producers[name] for name in node.inputs if self._is_only_use(name)]
            with blaming(node):
                latest_first = sorted(candidates, key=lambda each: -turns[each])
                absorber = next((each for each in latest_first if self._absorbs(each, node)), node)
            self._note_rank(absorber, node.outputs[0])
            absorber.outputs, turns[absorber] = node.outputs, turn
            if not any(node.outputs[1:]):
                self._producers[node.outputs[0]] = absorber
        self._graph.nodes = sorted(turns, key=turns.__getitem__)

    def _is_only_use(self, name: str) -> bool:
        return name in self._producers and self._uses[name] == 1

    def _note_rank(self, node: Node, name: str) -> None:
        if node.operator in _CONVOLUTIONS and node.inputs[1] in self._graph.constants:
            rank, residual = self._graph.constants[node.inputs[1]].ndim, node.input(3)
            if not residual or residual in self._ranks:  # Any other residual may broadcast to more dimensions.
                self._ranks[name] = max(rank, self._ranks.get(residual, 0))
        elif node.operator in _KEEP_THE_RANK and node.inputs[0] in self._ranks:
            self._ranks[name] = self._ranks[node.inputs[0]]

    def _absorbs(self, first: Node, second: Node) -> bool:
        if "activation" in first.attributes or first.attributes.get("training_mode") or any(second.outputs[1:]):
            return False
        leads, others = second.inputs[0] == first.outputs[0], [n for n in second.inputs if n != first.outputs[0]]
        if leads and first.operator in _TAKE_AN_ACTIVATION and (activation := known_activation(self._graph, second)):
            first.attributes["activation"] = activation
            return True
        if all(name in self._graph.constants for name in others) and self._rescales(first, second, others, leads):
            return True
        if second.operator not in ("Add", "Sum") or len(others) != 1:
            return False
        if first.operator == "Conv" and not first.input(3):
            first.set_input(3, others[0])
            return True
        w, bias = (self._graph.constants.get(name) for name in (first.input(1), others[0]))
        if first.operator != "MatMul" or w is None or bias is None or w.ndim != 2 or bias.shape != w.shape[1:]:
            return False
        first.operator, first.inputs = "Gemm", [*first.inputs, others[0]]
        return True

    def _rescales(self, first: Node, second: Node, others: list[str], leads: bool) -> bool:
        """Whether `second` is a factor and a term for each channel, which are now in the parameters of `first`."""
        constants, is_norm = self._graph.constants, first.operator == "BatchNormalization"
        if not is_norm and (first.operator not in _CONVOLUTIONS or first.input(3)):
            return False
        if first.inputs[1] not in constants or (first.input(2) and first.inputs[2] not in constants):
            return False
        w, groups = constants[first.inputs[1]], first.attributes.get("group", 1)
        channels = w.shape[1] * groups if first.operator == "ConvTranspose" else len(w)
        given, rank = [constants[name] for name in others], self._ranks.get(first.outputs[0])
        bias = constants[first.inputs[2]] if first.input(2) else np.zeros(channels)
        if bias.shape != (channels,) or not (affine := _as_affine(second, given, leads, channels, rank)):
            return False
        factor, term = affine
        if second.operator not in ("Add", "Sub"):
            if first.operator == "ConvTranspose":
                by_filter = np.repeat(factor.reshape(groups, -1), len(w) // groups, 0)
            else:
                by_filter = factor
            scaled = w * by_filter[(..., *[None] * (w.ndim - by_filter.ndim))].astype(wide(w.dtype))
            self._replace(first, 1, scaled.astype(w.dtype, copy=False))
        self._replace(first, 2, (bias.astype(np.float64) * factor + term).astype(wide(w.dtype)))
        return True

    def _replace(self, node: Node, place: int, value: np.ndarray) -> None:
        """The old array goes at once, so that the weights are never held twice."""
        if old := node.input(place):
            self._uses[old] -= 1
            if not self._uses[old]:
                del self._graph.constants[old]
        node.set_input(place, name := self._graph.add_constant(value))
        self._uses[name] = 1


def _as_affine(node: Node, given: list[np.ndarray], leads: bool, channels: int, rank: int | None) -> Any:
    """A finite factor and term for each channel, or None."""
    if not given or not all(is_floating(each.dtype) for each in given):
        return None
    with np.errstate(all="ignore"):
        if node.operator == "BatchNormalization" and leads and not node.attributes.get("training_mode"):
            if any(each.shape != (channels,) for each in given):
                return None
            scale, shift, mean, variance = (each.astype(np.float64) for each in given)
            factor = scale / np.sqrt(variance + node.attributes.get("epsilon", EPSILON))
            found = factor, shift - mean * factor
        elif (node.operator in ("Add", "Mul") or (node.operator in ("Sub", "Div") and leads)) and rank:
            shape = (1,) * (rank - given[0].ndim) + given[0].shape
            if len(shape) > rank or shape not in ((1,) * rank, (1, channels, *[1] * (rank - 2))):
                return None
            c, ones = np.resize(given[0].astype(np.float64), channels), np.ones(channels)
            found = {"Add": (ones, c), "Sub": (ones, -c), "Mul": (c, 0 * ones), "Div": (1 / c, 0 * ones)}[node.operator]
        else:
            return None
    return found if np.isfinite(found).all() else None

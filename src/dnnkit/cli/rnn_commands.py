"""The subcommands of `dnnkit profile` for recurrent networks."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Option

from dnnkit.cli import values
from dnnkit.cli.flags import DTypeOption, MatchOption, PackOption
from dnnkit.cli.options import LayerOptions, RunOptions
from dnnkit.core.errors import InvalidArgument
from dnnkit.ops.rnn.problem import GATES
from dnnkit.profiler.primitives.rnn import DROPOUT, RnnBackwardWorkload, RnnWorkload
from dnnkit.profiler.suites import recurrent
from dnnkit.profiler.workload import Layer


@dataclass(frozen=True, kw_only=True)
class RnnFlags:
    cell: Annotated[str | None, Option(metavar="NAME", help=f"{', '.join(GATES)}.")] = None
    input_shape: Annotated[str | None, Option("--input", metavar="SHAPE", help="T,N,C, in either layout.")] = None
    hidden: Annotated[int | None, Option(metavar="N", help="The hidden size; by default C.")] = None
    layers: Annotated[int, Option(metavar="N", help="Layers.")] = 1
    bidirectional: Annotated[bool, Option("--bidirectional", help="Both directions.")] = False
    biases: Annotated[int, Option(metavar="N", help="0, 1 for b_ih alone, or 2.")] = 2
    batch_first: Annotated[bool, Option("--batch-first", help="Lay the sequences out as N,T,C.")] = False
    skip_input: Annotated[bool, Option("--skip-input", help="Add x itself to the first layer's gates.")] = False
    peepholes: Annotated[bool, Option("--peepholes", help="For an LSTM.")] = False
    reset_first: Annotated[bool, Option("--reset-first", help="A GRU that is not linear_before_reset.")] = False
    states: Annotated[bool, Option("--states", help="Give initial states.")] = False
    ragged: Annotated[bool, Option("--ragged", help="Give lengths, from T down to half of it.")] = False
    drops: Annotated[bool, Option("--drops", help="In training, drop out between layers.")] = False
    dropout: Annotated[float, Option(metavar="X", help="The share that --drops drops.")] = DROPOUT
    batches: Annotated[str, Option(metavar="N,..", help="Give lengths, as the sequences that reach each step.")] = ""
    dtype: DTypeOption = "float32"

    def fields(self, options: LayerOptions) -> dict[str, Any]:
        """Those of an RnnWorkload. Without --input they leave out the cell and the sizes, which a suite gives."""
        fields: dict[str, Any] = asdict(self) | {
            "dtype": values.dtype(self.dtype),
            "device": values.device(options.device),
            "batches": values.shape("--batches", self.batches) if self.batches else (),
        }
        cell, text, hidden = map(fields.pop, ("cell", "input_shape", "hidden"))
        if text is None and cell is None and hidden is None:
            return fields
        if text is None or cell is None:
            raise InvalidArgument("one network needs both --cell and --input")
        if len(shape := values.shape("--input", text)) != 3:
            raise InvalidArgument(f"--input must be T,N,C; got {text}")
        shape = shape[0], options.batch_size or shape[1], shape[2]
        return fields | {"cell": cell, "input": shape, "hidden": shape[2] if hidden is None else hidden}


def rnn(
    network: RnnFlags,
    *,
    training: Annotated[bool, Option("--training", help="Keep what backward needs.")] = False,
    pack: PackOption = None,
    match: MatchOption = "",
    options: RunOptions,
) -> list[Layer]:
    """The suite and the primitive share the name rnn, and so one subcommand."""
    if "input" not in (fields := network.fields(options)):
        chosen = recurrent.layers(options.batch_size, pack=pack, **fields)
        return values.matching([each for each in chosen if each.name.endswith("training") or not training], match)
    return [Layer("rnn", RnnWorkload(**fields, training=training, pack=not training if pack is None else pack))]


def rnn_backward(network: RnnFlags, *, pack: PackOption = None, options: RunOptions) -> list[Layer]:
    """One backward pass of a recurrent network. The options describe its forward pass."""
    if "input" not in (fields := network.fields(options)):
        raise InvalidArgument("one network needs both --cell and --input")
    return [Layer("rnn_backward", RnnBackwardWorkload(**fields, pack=bool(pack)))]

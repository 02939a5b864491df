"""Making sure that all ranks are in the same call, so that a mistake on one is an error on each and not a hang.

Each rank states facts about its call, which must be the same everywhere, or else why its own arguments are wrong. Only
a digest of that travels, unless something is amiss. Whatever is refused later follows from agreed facts, and so is
refused on every rank too.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import torch

from dnnkit.core import checks
from dnnkit.core.errors import Error, InvalidArgument
from dnnkit.torch.distributed.ranks import HOST, Ranks

Facts = dict[str, Any]

_DIGEST_BYTES = 6  # exact in float64


def agree(ranks: Ranks, call: str, state: Callable[[], tuple[Facts, torch.Tensor]], width: int) -> torch.Tensor:
    """One collective, which also gives every rank's numbers, as a row of `width` on the host.

    `state` gives this rank's facts and float64 numbers, or raises.
    """
    try:
        facts, numbers = state()
        statement = {"the call": call} | {name: str(value) for name, value in facts.items()}
    except Error as error:
        if ranks.alone:
            raise
        statement, numbers = {"refusal": str(error)}, _on_host(*[0] * width)
    text = json.dumps(statement).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest())
    rows = ranks.gather(torch.cat([_on_host(digest, len(text)), numbers.to(HOST)]))
    digests, lengths = rows[:, :2].T.tolist()
    if len(set(digests)) > 1 or "refusal" in statement:
        texts = ranks.gather(torch.frombuffer(bytearray(text.ljust(int(max(lengths)))), dtype=torch.uint8))
        raise InvalidArgument(f"{call}: {_cause([json.loads(bytes(each)) for each in texts.tolist()])}")
    return rows[:, 2:]


def agree_on_count(ranks: Ranks, call: str, state: Callable[[], tuple[Facts, int]]) -> tuple[int, ...]:
    """The same with one integer. All these messages have one size, so even ranks in different calls find that out."""

    def state_as_tensor() -> tuple[Facts, torch.Tensor]:
        facts, count = state()
        return facts, _on_host(count)

    return tuple(int(count) for (count,) in agree(ranks, call, state_as_tensor, 1).tolist())


def _on_host(*numbers: float) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device=HOST)


def tensor_facts(name: str, tensor: Any, *, free_dims: tuple[int, ...] = ()) -> Facts:
    """The sizes along `free_dims` may differ between ranks."""
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgument(f"{name} must be a tensor, got {type(tensor).__name__}")
    sizes = ("*" if dim in free_dims else str(size) for dim, size in enumerate(tensor.shape))
    return {
        f"the shape of {name}": f"({', '.join(sizes)})",
        f"the type of {name}": tensor.dtype,
        f"the device of {name}": tensor.device.type,
        # A rank that records no gradient would be missing from the backward pass.
        f"whether {name} needs a gradient": tensor.requires_grad and torch.is_grad_enabled(),
    }


def shard_facts(name: str, shard: Any, dim: Any) -> Facts:
    facts = {"dim": checks.integer("dim", dim, 2, 4)} | tensor_facts(name, shard, free_dims=(dim,))
    if dim >= shard.dim():
        raise InvalidArgument(f"dim is {dim}, which is no spatial dimension of {name}, of shape {tuple(shard.shape)}")
    return facts


def _cause(statements: list[dict[str, str]]) -> str:
    for rank, statement in enumerate(statements):
        if "refusal" in statement:
            return f"on rank {rank}, {statement['refusal']}"
    first = statements[0]
    rank, other = next((rank, each) for rank, each in enumerate(statements) if each != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    return f"the ranks disagree on {name}: {first.get(name)} on rank 0, but {other.get(name)} on rank {rank}"

"""An operator under `torch.vmap`: one call for each entry of the batch.

PyTorch's fallback does the same, but refuses an operator that takes a list of tensors or updates one.
"""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from dnnkit.core.errors import InvalidArgument, Unsupported


def call_for_each(overload: Any, info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """A rule for `torch.library.register_vmap`. `dims` has the mapped dimension of each argument, or None."""
    if not info.batch_size:
        raise Unsupported(f"torch.vmap cannot map {overload.name()} over a dimension of size 0")
    for declared, argument, dim in zip(overload._schema.arguments, arguments, dims):
        if declared.alias_info and argument is not None and dim is None:
            raise InvalidArgument(
                f"{declared.name} is updated in place, so torch.vmap must map over it too; or leave it out"
            )

    def entry(index: int) -> Any:
        return pytree.tree_map(lambda each, dim: each if dim is None else each.select(dim, index), arguments, dims)

    results = [overload(*entry(index)) for index in range(info.batch_size)]
    stacked = pytree.tree_map(lambda *each: torch.stack(each), *results)
    return tuple(stacked) if isinstance(stacked, list) else stacked, 0

"""Moving tensors between the ranks of a process group, with gloo or NCCL."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from dnnkit.core.errors import InvalidArgument

HOST = torch.device("cpu")

_connected: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()  # for each group, the kinds of device


class Ranks:
    """A process group, with ranks counted within it. Where `torch.distributed` is not in use, this process alone."""

    def __init__(self, process_group: Any = None) -> None:
        self.group, self.own, self.count = None, 0, 1
        self._backends = {"cpu": "gloo"}
        if process_group is None and not (dist.is_available() and dist.is_initialized()):
            return
        self.group = dist.group.WORLD if process_group is None else process_group
        self.own, self.count = dist.get_rank(self.group), dist.get_world_size(self.group)
        if self.own < 0:
            raise InvalidArgument(f"this process, rank {dist.get_rank()} of the job, is not in process_group")
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(self.group).split(","))

    @property
    def alone(self) -> bool:
        return self.count == 1

    def carrier(self, device: torch.device) -> torch.device:
        """Where a tensor must be to travel. Gloo sends only from the host, and NCCL only from a card."""
        if device.type == "cuda" and self._backends.get("cuda", "gloo") != "gloo":
            return device
        return HOST if "cpu" in self._backends else torch.device("cuda", torch.cuda.current_device())

    def gather(self, own: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, along a new first dimension. They have one shape."""
        if self.group is None:
            return own[None]
        sent = own.to(self.carrier(own.device)).contiguous()
        every = sent.new_empty((self.count, *own.shape))
        if own.numel():
            dist.all_gather(list(every.unbind()), sent, group=self.group)
        return every.to(own.device)

    def start_sum(self, own: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Gives a function that waits for the sum over the ranks. `own` is contiguous, and may be overwritten."""
        if self.group is None:
            return lambda: own
        total = own.to(self.carrier(own.device))
        work = dist.all_reduce(total, group=self.group, async_op=True)

        def wait() -> torch.Tensor:
            work.wait()
            return total.to(own.device)

        return wait

    def start_exchange(
        self, sends: Sequence[tuple[int, torch.Tensor]], receives: Sequence[tuple[int, torch.Size]], like: torch.Tensor
    ) -> Callable[[], list[torch.Tensor]]:
        """Gives a function that waits for what was to be received, which has the type and device of `like`.

        NCCL sets the rules. It has no tags, so two ranks list the messages between them in one order. A send can block
        until it is received, so all go in one batch. That runs on a stream of its own, behind what the current stream
        holds now, and waiting for it holds back the current stream and not the host. Every rank must call this, even
        with no message.
        """
        carrier = self.carrier(like.device)
        self._connect(carrier)
        outgoing = [(peer, tensor.to(carrier).contiguous()) for peer, tensor in sends]
        incoming = [(peer, like.new_empty(shape, device=carrier)) for peer, shape in receives]
        if self.alone and carrier == HOST:  # Gloo cannot send to itself.
            return lambda: [tensor.to(like.device) for _, tensor in outgoing]
        batch = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=peer)
            for operation, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensor in messages
            if tensor.numel()
        ]
        works = dist.batch_isend_irecv(batch) if batch else []

        def wait() -> list[torch.Tensor]:
            for work in works:
                work.wait()
            batch.clear()  # It has kept the buffers alive.
            return [tensor.to(like.device) for _, tensor in incoming]

        return wait

    def _connect(self, carrier: torch.device) -> None:
        """NCCL's first call needs every rank, and a batch of messages may leave some out."""
        if self.group is not None and carrier.type not in _connected.setdefault(self.group, set()):
            dist.all_reduce(torch.zeros(1, device=carrier), group=self.group)
            _connected[self.group].add(carrier.type)

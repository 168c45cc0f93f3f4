"""`zero.offload_activations`: the inputs that gradient checkpointing keeps for each block wait in pinned host memory.

A block's inputs are copied out on a side stream while that block runs. In the backward pass they come back while the
block after it runs. So the GPU holds those of two blocks at most, and the host never waits.

The GPU's memory is always allocated and freed on the stream that computes, once that has waited for the copy.
`record_stream` would instead keep it reserved for as long as the host is ahead of the GPU.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from zlaunch.compat.huggingface import checkpoint_function, set_checkpoint_function
from zlaunch.compat.pytorch import tensor_version

# Pinned memory comes in pages, which are used again by every pass. Pinning is slow, and torch either rounds a size up
# to a power of two, or does not keep it.
PAGE = 1 << 23


def offload_activations(models: Iterable[nn.Module]) -> None:
    """Offloads what these transformers or diffusers models checkpoint. Turn their checkpointing on first."""
    offloader = _Offloader()
    for module in {module for model in models for module in model.modules()}:
        if stock := checkpoint_function(module):
            set_checkpoint_function(module, partial(offloader.checkpoint, stock))


class _Link:
    """The side stream, and the pages that are free. All copies are on that stream, so a page needs no other order."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.pages: list[torch.Tensor] = []

    def page(self) -> torch.Tensor:
        return self.pages.pop() if self.pages else torch.empty(PAGE, dtype=torch.uint8, pin_memory=True)

    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> torch.cuda.Event:
        """Copies each second tensor to the first, after all that the current stream has been given."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self.stream.record_event()


class _Storage:
    """The memory of a saved tensor, and of any other views of it. Whole, it gives each of them its strides back."""

    def __init__(self, tensor: torch.Tensor, link: _Link) -> None:
        self._link = link
        self._device = tensor.device
        self._computing = torch.cuda.current_stream()
        self._copied: torch.cuda.Event | None = None
        self._pages: list[torch.Tensor] = []
        self._size = tensor.untyped_storage().nbytes()
        self._bytes: torch.Tensor | None = _bytes_of(tensor)
        self._is_shared = False
        self.readers = 0  # the saved tensors that the backward pass has yet to ask for
        self._pages += (link.page() for _ in range(0, self._size, PAGE))
        self._copied = link.copy(self._pieces(self._bytes))

    def __del__(self) -> None:
        self._wait()  # A pass that is given up may leave a copy running, in memory that is about to be used again.
        self._link.pages += self._pages

    def share(self, tensor: torch.Tensor) -> None:
        """A second block takes it too, as all take the rotary tables or the text's states. So it stays on the GPU."""
        self._wait()
        self._is_shared = True
        self._bytes = _bytes_of(tensor)

    def release(self) -> None:
        self._wait()
        if not self._is_shared:
            self._bytes = None

    def prefetch(self) -> torch.Tensor:
        if self._bytes is None:
            self._bytes = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            self._copied = self._link.copy((piece, page) for page, piece in self._pieces(self._bytes))
        return self._bytes

    def read(self) -> torch.UntypedStorage:
        storage = self.prefetch().untyped_storage()
        self._wait()
        self.readers -= 1
        if self.readers <= 0:
            self.release()
        return storage

    def _pieces(self, on_device: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return ((page[: len(piece)], piece) for page, piece in zip(self._pages, on_device.split(PAGE), strict=True))

    def _wait(self) -> None:
        if self._copied:
            self._computing.wait_event(self._copied)
            self._copied = None


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@dataclass
class _Call:
    """One call of a block. Only its saved tensors keep it, and its storages, alive."""

    earlier: Callable[[], "_Call | None"]
    storages: list[_Storage] = field(default_factory=list)  # those that it was the first to save

    def prefetch(self) -> None:
        for storage in self.storages:
            if storage.readers > 0:
                storage.prefetch()


class _Saved(NamedTuple):
    call: _Call
    storage: _Storage
    emptied: torch.Tensor  # It has the tensor's type and device, and counts its changes, but holds no memory.
    version: int
    layout: tuple[Any, ...]  # the offset, shape and strides


class _Offloader:
    def __init__(self) -> None:
        self._link: _Link | None = None  # The models are not on their GPU yet.
        self._latest: Callable[[], _Call | None] = lambda: None
        self._known = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_Storage]]()

    def checkpoint(self, stock: Callable[..., Any], block: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Inside the block, checkpointing's own hooks take the place of these, which so see only its inputs."""
        if earlier := self._latest():  # The last block's inputs thus stay, for the backward pass to begin with.
            for storage in earlier.storages:
                storage.release()
        call = _Call(self._latest)
        self._latest = weakref.ref(call)
        if isinstance(block, partial):  # Checkpointing saves only what it is given by position.
            named = {name: value for name, value in block.keywords.items() if torch.is_tensor(value)}
            others = {name: value for name, value in block.keywords.items() if name not in named}
            block = partial(_with_named, partial(block.func, *block.args, **others), list(named))
            args = (*named.values(), *args)
        with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
            return stock(block, *args, **options)

    def _pack(self, tensor: torch.Tensor) -> _Saved | torch.Tensor:
        call = self._latest()
        is_plain = type(tensor) is torch.Tensor and not tensor.is_conj() and not tensor.is_neg()
        if not (call and is_plain and tensor.is_cuda and tensor.numel()):
            return tensor.detach()
        self._link = self._link or _Link(tensor.device)
        known = self._known.get(tensor.untyped_storage())
        if not (storage := known and known()):
            storage = _Storage(tensor, self._link)
            self._known[tensor.untyped_storage()] = weakref.ref(storage)
            call.storages.append(storage)
        elif storage not in call.storages:
            storage.share(tensor)
        storage.readers += 1
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        emptied = tensor.detach()
        emptied.data = tensor.new_empty(0)
        return _Saved(call, storage, emptied, tensor_version(tensor), layout)


def _unpack(saved: _Saved | torch.Tensor) -> torch.Tensor:
    if isinstance(saved, torch.Tensor):
        return saved
    if tensor_version(saved.emptied) != saved.version:  # torch leaves this check to the hooks.
        raise RuntimeError("A checkpointed block's input has been modified by an inplace operation.")
    saved.call.prefetch()
    tensor = saved.emptied.new_empty(0).set_(saved.storage.read(), *saved.layout)
    if earlier := saved.call.earlier():
        earlier.prefetch()
    return tensor


def _with_named(block: Callable[..., Any], names: list[str], *args: Any) -> Any:
    return block(*args[len(names) :], **dict(zip(names, args, strict=False)))

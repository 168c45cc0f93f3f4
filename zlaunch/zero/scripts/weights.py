"""Gives a script the whole weights wherever it reads or sets them, on any of its ranks."""

import inspect
import re
from collections.abc import Iterable, Mapping
from copy import copy
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import nn

from zlaunch.compat import wrap
from zlaunch.compat.pytorch import set_torch_function, storage_users, tree_leaves, tree_map_only, without_torch_function
from zlaunch.errors import ZlaunchError
from zlaunch.zero.internals import is_partitioned, whole
from zlaunch.zero.scripts.sync_points import SyncPoints

# These know of partitions, and gather what they need themselves.
_LIBRARIES = ("accelerate", "bitsandbytes", "deepspeed", "peft", "transformers", "trl", "zlaunch")
_OF_THE_SHAPE = ("__len__", "dim", "ndim", "ndimension", "nelement", "numel", "shape", "size")
_VIEWS = ("H", "T", "data", "mH", "mT")
_WITHOUT_VALUES = (
    "element_size", "get_device", "is_complex", "is_floating_point", "register_hook",
    "register_post_accumulate_grad_hook", "requires_grad_",
)  # fmt: skip
_SAVING = ("save_pretrained", "_save", "state_dict", "get_peft_model_state_dict", "get_base_model_state_dict")
_IN_A_BLOCK = re.compile(r"\.\d+\.")


class WatchedParameter(nn.Parameter):
    """The class of a partitioned parameter. While it is not watched, it behaves as its base, at no cost."""

    ds_shape: torch.Size


class WholeWeights:
    """Gathers parameters for the ranks that ask, and writes their changes back into the partitions."""

    def __init__(self, sync_points: SyncPoints) -> None:
        self._sync_points = sync_points
        self._known: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()
        self._prepared: set[int] = set()
        self._in_fp32: set[int] = set()
        self._held: dict[int, whole.Held] = {}
        self._lent: list[int] = []  # held for the script's last operations, and not yet found in further use
        self._viewed: list[tuple[torch.Tensor, int]] = []  # released while the script had a view, with checksums
        sync_points.services |= {
            "read": self._serve_read,
            "hold": self._serve_hold,
            "release": lambda *_: self.release(),
            "unpartition": self._serve_unpartition,
            "write": self._serve_write,
        }

    def install(self) -> None:
        wrap(nn.Module, "state_dict", self._state_dict)
        wrap(nn.Module, "load_state_dict", self._load_state_dict)
        wrap(nn.Module, "__getstate__", _module_state)
        wrap(nn.Parameter, "__reduce_ex__", lambda stock, parameter, protocol: stock(self._plain(parameter), protocol))
        wrap(nn.Parameter, "__deepcopy__", self._deepcopy)
        self._sync_points.on_script_running = self._watch
        self._watch(True)
        whole.before_gathering_for_a_module(self._release_for_a_part)

    def add(self, parameters: Iterable[Any], is_prepared: bool) -> None:
        found = _by_id(parameters)
        self._known.update(found)
        for parameter in found.values():
            if type(parameter) is nn.Parameter:
                parameter.__class__ = WatchedParameter
        if is_prepared:
            self._prepared.update(found)
        else:
            self._prepared.difference_update(found)

    def save_in_fp32(self, parameters: Iterable[Any]) -> None:
        """The script had these parameters in fp32, and would save them so under plain mixed precision."""
        self._in_fp32 |= _by_id(parameters).keys()

    def is_prepared(self, parameter: Any) -> bool:
        return is_partitioned(parameter) and parameter.ds_id in self._prepared

    def make_whole(self, parameters: Iterable[Any]) -> None:
        """An engine's parameters are whole on this rank until `release`. Any others become plain on all ranks."""
        self._lent.clear()
        found = _by_id(parameters)
        unprepared = [number for number in found if number not in self._prepared]
        unprepared = [number for number in unprepared if number in self._held or _is_at_rest(found[number])]
        if unprepared:
            self._sync_points.request("unpartition", unprepared)
        self._hold(parameter for parameter in found.values() if self.is_prepared(parameter))

    def _hold(self, parameters: Iterable[Any], with_masters: bool = False) -> list[int]:
        found = _by_id(parameters)
        self._reconcile(found)
        wanted = [
            number
            for number, parameter in found.items()
            if not whole.is_gathered(parameter) or (number not in self._held and _is_at_rest(parameter))
        ]
        if wanted:
            self._sync_points.request("hold", wanted, with_masters)
        return wanted

    def _reconcile(self, numbers: Iterable[int]) -> None:
        for number in self._held.keys() & numbers:
            self._held[number].reconcile()

    def _watch(self, is_on: bool) -> None:
        """Turns watching on or off. It is off within the engine's passes, which touch every parameter many times."""
        set_torch_function(WatchedParameter, self._on_operation if is_on else None)

    def _on_operation(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes parameters whole where the script touches them, as through `.data`, an index or a formula.

        A partitioned parameter is an empty tensor, on which most operations succeed and do nothing.
        """
        kwargs = kwargs or {}
        with without_torch_function():
            is_property = function.__name__ in ("__get__", "__set__")
            name = function.__self__.__name__ if is_property else function.__name__
            uses_values = name in _VIEWS if is_property else name not in _WITHOUT_VALUES
            is_watched = uses_values or name in _OF_THE_SHAPE
            if not (is_watched and _is_called_by_the_script() and self._sync_points.can_sync):
                return function(*args, **kwargs)
            found = [one for one in tree_leaves((args, kwargs)) if isinstance(one, WatchedParameter)]
            found = [one for one in found if is_partitioned(one)]
            if name in _OF_THE_SHAPE and found:
                return function(torch.empty(found[0].ds_shape, device="meta"), *args[1:], **kwargs)
            masters = self._lend(found)
            if function.__name__ == "__set__":
                return function(*args, **kwargs)
            needs_graph = torch.is_grad_enabled() and name not in ("data", "detach")
            given = args[0] if args else None
            stand_in = partial(_stand_in, masters, needs_graph)
            args, kwargs = tree_map_only(WatchedParameter, stand_in, (args, kwargs))
            result = function(*args, **kwargs)
            is_in_place = name.endswith("_") and args and result is args[0]
            return given if is_in_place else result

    def _lend(self, parameters: list[Any]) -> dict[int, torch.Tensor]:
        """Holds parameters for one operation, and returns the master weights that stand in for any, by `id`.

        A loop that only reads every parameter must not fill the GPU, so earlier ones are let go.
        """
        needed = _by_id(parameters)
        for number in self._lent:
            if number not in needed and self._held[number].is_unused():
                self._held.pop(number).release()
        self._lent = [number for number in self._lent if number in needed]
        self._lent = list({*self._lent, *self._hold(parameters, with_masters=True)})
        held = (self._held[number] for number in self._held.keys() & needed)
        return {id(one.parameter): one.values for one in held if one.is_master}

    def release(self) -> None:
        """Writes what any rank has changed back into the partitions. All ranks call it, right after a sync point."""
        if any(whole.checksum(values) != checksum for values, checksum in self._viewed):
            raise ZlaunchError(
                "The script writes to a view of a parameter, such as its `.data`, that it took before the model last "
                "ran. Partitioned weights have moved since then. Take the view anew each time, or set zero.stage: 2."
            )
        self._viewed = [(values, checksum) for values, checksum in self._viewed if storage_users(values) > 1]
        if self._sync_points.any_holds_weights:
            self._write_back(list(self._held))
            self._sync_points.holds_weights = self._sync_points.any_holds_weights = False

    def _release_for_a_part(self) -> None:
        """A script may call a part of its model, such as the embedding. DeepSpeed then frees that part's weights."""
        if self._held and self._sync_points.can_sync:
            self._sync_points.request("release")

    def _write_back(self, numbers: list[int]) -> None:
        self._lent.clear()
        held = {number: self._held.pop(number) for number in numbers if number in self._held}
        changed = {number: value for number, one in held.items() if (value := one.release()) is not None}
        self._viewed += [
            (one.values, whole.checksum(one.values)) for one in held.values() if storage_users(one.values) > 1
        ]
        with self._sync_points.suspended(), torch.inference_mode(False), torch.no_grad():
            written: set[int] = set()
            for rank, theirs in enumerate(self._sync_points.share(_dtypes(changed))):
                self._broadcast(rank, changed, [(number, dtype) for number, dtype in theirs if number not in written])
                written |= {number for number, _ in theirs}

    def _values(self, parameters: Iterable[Any]) -> dict[int, torch.Tensor]:
        """Copies of the whole parameters, on the host."""
        found = _by_id(parameters)
        values = self._sync_points.request("read", list(found)) if found else {}
        self._reconcile(found)
        for number, parameter in found.items():
            if not (parameter.requires_grad and number in self._in_fp32):
                values[number] = values[number].to(parameter.dtype)
            if whole.is_gathered(parameter):  # the script may have changed this copy
                current = (self._held[number].values if number in self._held else parameter.data).to("cpu", copy=True)
                if not torch.equal(current, values[number].to(current.dtype)):
                    values[number] = current
        return values

    def _state_dict(self, stock: Any, module: nn.Module, *args: Any, **options: Any) -> Any:
        if self._sync_points.is_busy or args or options.get("destination") is not None:
            return stock(module, *args, **options)
        caller = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
        assert caller
        if _needs_no_values(caller) or not _by_id(module.parameters()):
            return stock(module, **options)
        state = stock(module, **options | {"keep_vars": True})
        wanted = _adapter_part(module, state) if caller.f_code.co_name == "get_peft_model_state_dict" else state
        values = self._values(wanted.values())
        for name, value in state.items():
            if is_partitioned(value) and value.ds_id in values:
                state[name] = values[value.ds_id]
            elif torch.is_tensor(value) and not options.get("keep_vars"):
                state[name] = value.detach()
        return state

    def _load_state_dict(self, stock: Any, module: nn.Module, state_dict: Any, *args: Any, **options: Any) -> Any:
        if self._sync_points.is_busy:
            return stock(module, state_dict, *args, **options)
        parameters: dict[str, Any] = dict(module.named_parameters(remove_duplicate=False))
        given = {
            name: parameter
            for name, parameter in parameters.items()
            if is_partitioned(parameter) and getattr(state_dict.get(name), "shape", None) == parameter.ds_shape
        }
        if given:
            values = {parameter.ds_id: state_dict[name] for name, parameter in given.items()}
            self._sync_points.request("write", _dtypes(values), payload=values)
            state_dict = copy(state_dict)
            state_dict.update({name: parameter.data for name, parameter in given.items()})
        return stock(module, state_dict, *args, **options)

    def _plain(self, parameter: Any) -> nn.Parameter:
        if self._sync_points.is_busy or not is_partitioned(parameter):
            return parameter
        return nn.Parameter(self._values([parameter])[parameter.ds_id], parameter.requires_grad)

    def _deepcopy(self, stock: Any, parameter: Any, memo: dict[int, Any]) -> Any:
        if id(parameter) in memo or (plain := self._plain(parameter)) is parameter:
            return stock(parameter, memo)
        plain.data = plain.data.to(parameter.device, torch.float32 if parameter.ds_id in self._in_fp32 else None)
        memo[id(parameter)] = plain
        return plain

    def _serve_read(self, _asker: int, has_asked: Any, numbers: list[int]) -> dict[int, torch.Tensor]:
        values = {}
        for number in numbers:
            value = whole.gather(self._find(number), in_fp32=True)
            if has_asked:
                values[number] = value.to("cpu", copy=True)
        return values

    def _serve_hold(self, _asker: int, has_asked: Any, numbers: list[int], with_masters: bool) -> None:
        for number in numbers:
            parameter = self._find(number)
            is_rounded = parameter.requires_grad and number in self._in_fp32 and parameter.dtype != torch.float32
            is_master = with_masters and is_rounded
            value = whole.gather(parameter, in_fp32=is_master)
            if has_asked:
                value = parameter.data if whole.is_gathered(parameter) and not is_master else value
                self._held[number] = whole.Held(parameter, value, is_master)
                self._sync_points.holds_weights = True

    def _serve_unpartition(self, _asker: int, _payload: Any, numbers: list[int]) -> None:
        if self._sync_points.any_holds_weights:
            self._write_back(numbers)
        for number in numbers:
            parameter = self._find(number)
            whole.unpartition(parameter, whole.gather(parameter, in_fp32=False))
            del self._known[number]

    def _serve_write(self, asker: int, payload: Any, dtypes: list[tuple[int, str]]) -> None:
        self.release()
        self._broadcast(asker, payload, dtypes)

    def _broadcast(self, source: int, values: Mapping[int, torch.Tensor], dtypes: list[tuple[int, str]]) -> None:
        for number, dtype in dtypes:
            parameter = self._find(number)
            value = torch.empty(parameter.ds_shape, dtype=getattr(torch, dtype), device=whole.device())
            if dist.get_rank() == source:
                value.copy_(values[number].detach())
            dist.broadcast(value, source)
            whole.write(parameter, value)

    def _find(self, number: int) -> Any:
        if (parameter := self._known.get(number)) is None:
            raise ZlaunchError(
                f"Another rank uses a partitioned model that rank {dist.get_rank()} has deleted, with its share of the "
                "weights. Keep the model until `accelerator.wait_for_everyone()`."
            )
        return parameter


def _stand_in(masters: dict[int, torch.Tensor], needs_graph: bool, parameter: Any) -> torch.Tensor:
    """The parameter itself is empty again by the backward pass, and must be gathered to take its gradient."""
    master = masters.get(id(parameter))
    if not (needs_graph and parameter.requires_grad and is_partitioned(parameter)):
        return parameter if master is None else master
    view = parameter.view_as(parameter)
    view.register_hook(lambda _gradient: whole.gather_in_place(parameter))
    return view if master is None else master + (view - view.detach())  # the master's values, with the view's gradient


def _is_called_by_the_script() -> bool:
    """The call may come through torch's functions, but not through a module's methods, such as `to`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("torch.nn.modules.", "torch.optim.optimizer", "torch._dynamo.")):
            return False
        if module != __name__ and (package := module.partition(".")[0]) != "torch":
            return package not in _LIBRARIES
    return False


def _by_id(tensors: Iterable[Any]) -> dict[int, Any]:
    return {tensor.ds_id: tensor for tensor in tensors if is_partitioned(tensor)}


def _is_at_rest(parameter: Any) -> bool:
    """Whether neither a running module nor the script has had DeepSpeed gather it. Small ones are always gathered."""
    return not whole.is_gathered(parameter) or whole.is_persistent_and_idle(parameter)


def _dtypes(values: Mapping[int, torch.Tensor]) -> list[tuple[int, str]]:
    return [(number, str(value.dtype).removeprefix("torch.")) for number, value in values.items()]


def _needs_no_values(caller: FrameType) -> bool:
    """transformers and peft also take a state dict for its keys, or on a rank that will not write it."""
    if not caller.f_globals.get("__name__", "").startswith(("peft.", "transformers.")):
        return False
    return caller.f_code.co_name not in _SAVING or caller.f_locals.get("save_on_this_rank") is False


def _adapter_part(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """peft takes a whole state dict, and drops the base's blocks from it. Those may not fit the host's memory."""
    return {
        name: value
        for name, value in state.items()
        if not _IN_A_BLOCK.search(name)
        or getattr(value, "requires_grad", False)
        or name.endswith(".bias")
        or model.peft_config.keys() & name.split(".")
    }


def _module_state(stock: Any, module: nn.Module) -> dict[str, Any]:
    return whole.plain_module_state(stock(module))

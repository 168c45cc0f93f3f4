"""Loads and runs a script's models: prepared or not, on all ranks or on some alone."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import convert_to_fp32
from torch import nn
from torch.utils.hooks import RemovableHandle

from zlaunch.compat import wrap
from zlaunch.compat.huggingface import without_zero3
from zlaunch.compat.pytorch import tree_leaves
from zlaunch.zero.internals import is_partitioned, whole, without_gathering
from zlaunch.zero.scripts.sync_points import Call, SyncPoints
from zlaunch.zero.scripts.weights import WholeWeights

_PIPELINE_PART = re.compile(r"text_encoder(_\d+)?|image_encoder|safety_checker")


class _Running(NamedTuple):
    """The outermost call of a prepared model."""

    module: nn.Module
    contexts: ExitStack
    is_autocast: bool


class Models:
    def __init__(self, sync_points: SyncPoints, weights: WholeWeights) -> None:
        # Other ranks may need this one's share of an engine, so it is kept until all of them destroy it.
        self.engines: list[Any] = []
        self.at_step_start: Callable[[], None] = lambda: None
        self._sync_points = sync_points
        self._weights = weights
        self._hooks: WeakKeyDictionary[nn.Module, list[RemovableHandle]] = WeakKeyDictionary()
        self._running: _Running | None = None
        self._has_updated = False  # since the last forward pass that trains

    def install(self) -> None:
        from peft.tuners.tuners_utils import BaseTuner
        from transformers import GenerationMixin, PreTrainedModel

        whole.on_partitioned_module(self._add_unprepared)
        wrap(PreTrainedModel, "from_pretrained", self._from_pretrained)
        wrap(DeepSpeedPlugin, "zero3_init_context_manager", _zero3_init_context)
        wrap(Accelerator, "prepare", _prepare)
        wrap(deepspeed.DeepSpeedEngine, "__init__", self._start_engine)
        wrap(deepspeed.DeepSpeedEngine, "destroy", self._destroy_engine)
        wrap(deepspeed.DeepSpeedEngine, "backward", self._backward)
        wrap(deepspeed.DeepSpeedEngine, "step", self._step)
        wrap(deepspeed.zero.GatheredParameters, "__enter__", self._gather_parameters)
        wrap(GenerationMixin, "generate", self._generate)
        for name in ("merge_and_unload", "merge_adapter", "unmerge_adapter"):
            wrap(BaseTuner, name, self._on_whole_model)
        if training_utils := sys.modules.get("diffusers.training_utils"):
            # It imports DeepSpeed only if accelerate was set up before it.
            vars(training_utils)["deepspeed"] = deepspeed

    def _from_pretrained(self, stock: Any, model_class: type, *args: Any, **options: Any) -> Any:
        """Loading into partitions takes every rank. A pipeline's encoders run whole, so they are loaded whole."""
        from transformers.integrations import is_deepspeed_zero3_enabled

        if not self._sync_points.can_sync or not is_deepspeed_zero3_enabled():
            return stock(model_class, *args, **options)
        path = Path(
            str(args[0] if args else options.get("pretrained_model_name_or_path")), options.get("subfolder") or ""
        )
        partitions = not _PIPELINE_PART.fullmatch(path.name) and self._sync_points.sync(Call.OPTIONAL, ("load", path))
        with self._sync_points.suspended(), nullcontext() if partitions else without_zero3():
            return stock(model_class, *args, **options)

    def _add_unprepared(self, module: nn.Module) -> None:
        """If the module runs with no engine to gather its weights, they are made whole for good."""

        def before(module: nn.Module, _inputs: Any) -> None:
            self._weights.make_whole(one for one in module.parameters() if not self._weights.is_prepared(one))
            if not any(map(is_partitioned, module.parameters())):
                self._remove_hooks(module.modules())

        self._weights.add(module.parameters(recurse=False), is_prepared=False)
        self._remove_hooks([module])
        self._hooks[module] = [module.register_forward_pre_hook(before)]

    def _start_engine(self, stock: Any, engine: Any, *args: Any, **options: Any) -> None:
        self._sync_points.sync(Call.TRAINING, "start")
        self._weights.release()
        root = inspect.signature(stock).bind(engine, *args, **options).arguments["model"]
        in_fp32 = [parameter for parameter in root.parameters() if parameter.dtype == torch.float32]
        with self._sync_points.suspended():
            stock(engine, *args, **options)
        self.engines.append(engine)
        self._weights.save_in_fp32(in_fp32)
        self._weights.add(root.parameters(), is_prepared=True)
        self._remove_hooks(root.modules())

        @torch.compiler.disable
        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            if self._sync_points.can_sync:
                with ExitStack() as stack:
                    stack.enter_context(self._forward(engine))
                    if isinstance(root, _SeveralModels):
                        stack.enter_context(whole.gathering_on_access(module))
                    if dtype := _autocast_dtype(engine, (args, kwargs)):
                        stack.enter_context(torch.autocast(engine.device.type, dtype))
                    self._running = _Running(module, stack.pop_all(), is_autocast=bool(dtype))

        @torch.compiler.disable
        def after(module: nn.Module, _inputs: Any, output: Any) -> Any:
            if (running := self._running) and running.module is module:
                self._running = None
                running.contexts.close()
                if running.is_autocast:
                    return convert_to_fp32(output)
            return None

        # Scripts also call the model inside a wrapper, such as peft's.
        inner = [module for module in root.modules() if hasattr(module, "save_pretrained")]
        for module in {root, *inner, *(root if isinstance(root, _SeveralModels) else ())}:
            self._hooks[module] = [
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
                module.register_forward_hook(after, always_call=True),
            ]

    def _destroy_engine(self, stock: Any, engine: Any) -> None:
        if engine not in self.engines or not self._sync_points.can_sync:
            stock(engine)
        elif self._all_ranks_call(("destroy", self.engines.index(engine))):
            self.engines.remove(engine)
            stock(engine)
            if not any(other.module is engine.module for other in self.engines):
                for module in engine.module.modules():
                    self._add_unprepared(module)

    def _forward(self, engine: Any) -> AbstractContextManager[None]:
        """Below stage 3 the weights are whole, so the ranks need to sync only at the start of a step."""
        has_partitions = engine.zero_optimization_stage() == 3
        starts_step = torch.is_grad_enabled() and self._has_updated
        if has_partitions or starts_step:
            call = Call.FORWARD if torch.is_grad_enabled() else Call.OPTIONAL
            if not self._all_ranks_call(("forward", self.engines.index(engine)), call):
                return self._alone(engine.module)
        if starts_step:
            self._has_updated = False
            self.at_step_start()
        return self._sync_points.suspended()

    def _generate(self, stock: Any, model: nn.Module, *args: Any, **options: Any) -> Any:
        """Under ZeRO-3, `generate` has collectives of its own."""
        from transformers.integrations import is_deepspeed_zero3_enabled

        if not self._sync_points.can_sync or not is_deepspeed_zero3_enabled() or self._all_ranks_call("generate"):
            return stock(model, *args, **options)
        with self._alone(model):
            return stock(model, *args, **options | {"synced_gpus": False})

    def _all_ranks_call(self, about: object, call: Call = Call.OPTIONAL) -> bool:
        is_together = self._sync_points.sync(call, about)
        if is_together:
            self._weights.release()
        return is_together

    @contextmanager
    def _alone(self, model: nn.Module) -> Iterator[None]:
        self._weights.make_whole(model.parameters())
        with self._sync_points.suspended(), without_zero3(), ExitStack() as stack:
            for engine in self.engines:
                if engine.zero_optimization_stage() == 3:
                    stack.enter_context(without_gathering(engine))
            yield

    def _gather_parameters(self, stock: Any, context: Any) -> None:
        if not context.enabled or not self._sync_points.can_sync:
            stock(context)
        elif self._all_ranks_call([parameter.ds_id for parameter in context.params]):
            with self._sync_points.suspended():
                stock(context)
        else:
            self._weights.make_whole(context.params)
            context.enabled = False

    def _backward(self, stock: Any, engine: Any, *args: Any, **options: Any) -> Any:
        if self._sync_points.can_sync:
            self._sync_points.sync(Call.TRAINING, "backward")
            self._weights.release()
        self._has_updated = False
        with self._sync_points.suspended():
            return stock(engine, *args, **options)

    def _step(self, stock: Any, engine: Any, *args: Any, **options: Any) -> None:
        steps = engine.global_steps
        with self._sync_points.suspended():
            stock(engine, *args, **options)
        self._has_updated = engine.global_steps > steps

    def _on_whole_model(self, stock: Any, model: nn.Module, *args: Any, **options: Any) -> Any:
        self._weights.make_whole(model.parameters())
        with without_zero3():
            return stock(model, *args, **options)

    def _remove_hooks(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for handle in self._hooks.pop(module, ()):
                handle.remove()


class _SeveralModels(nn.ModuleList):
    """Several models in one engine. The script calls each of them by itself."""


def models_in(engine: Any) -> list[nn.Module]:
    return list(engine.module) if isinstance(engine.module, _SeveralModels) else [engine.module]


def _autocast_dtype(engine: Any, inputs: Any) -> torch.dtype | None:
    """Scripts give fp32 data to a model in mixed precision, and accelerate adds no autocast under DeepSpeed."""
    if not any(torch.is_tensor(one) and one.dtype == torch.float32 and one.ndim > 1 for one in tree_leaves(inputs)):
        return None
    if engine.bfloat16_enabled():
        return torch.bfloat16
    return torch.float16 if engine.fp16_enabled() else None


def _prepare(stock: Any, accelerator: Any, *objects: Any, **options: Any) -> Any:
    """accelerate gives DeepSpeed one model, and only together with a dataloader."""
    models = [one for one in objects if isinstance(one, nn.Module)]
    plugin = accelerator.state.deepspeed_plugin
    if not models or not plugin:
        return stock(accelerator, *objects, **options)
    has_loader = any(isinstance(one, torch.utils.data.DataLoader) and one.batch_size for one in objects)
    if not has_loader and plugin.is_auto("train_micro_batch_size_per_gpu"):
        plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1  # DeepSpeed only counts samples with it
    if len(models) == 1:
        return stock(accelerator, *objects, **options)
    root = _SeveralModels(models)
    if any(map(is_partitioned, root.parameters())):  # the engine would then neither move nor cast the rest
        dtype = next(filter(is_partitioned, root.parameters())).dtype
        for parameter in root.to(accelerator.device).parameters():
            if parameter.is_floating_point() and not is_partitioned(parameter):
                parameter.data = parameter.data.to(dtype)
    others = [one for one in objects if not isinstance(one, nn.Module)]
    prepared = stock(accelerator, root, *others, **options)
    rest = iter(prepared[1:] if others else ())
    return tuple(one if isinstance(one, nn.Module) else next(rest) for one in objects)


def _zero3_init_context(stock: Any, plugin: Any, enable: bool = False) -> Any:
    """accelerate's context no longer keeps transformers from partitioning."""
    return stock(plugin, enable) if enable else without_zero3()

"""Runs frozen models before the engine that trains is made: one at a time, each under ZeRO-Inference of its own.

So a text encoder never shares the memory with the denoiser, and may still be larger than one GPU. A model whose
calls differ between ranks is loaded whole instead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import deepspeed
import torch

from zlaunch.models.component import Component, Root
from zlaunch.plan.configs import inference_config
from zlaunch.plan.workload import ModelSizes
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tensors.reader import PRECISIONS
from zlaunch.zero import audit
from zlaunch.zero.engine import Engine, Run
from zlaunch.zero.internals.stage import Partitioned
from zlaunch.zero.internals.whole import unpartition
from zlaunch.zero.loading import load_models, load_whole


class Inference:
    """The `Stager` of a rank. `engine` has joined the ranks, and is not prepared yet."""

    def __init__(self, engine: Engine, spec: Spec) -> None:
        self._engine = engine
        self._spec = spec
        self.device = engine.device

    def map(
        self,
        model: Component | None,
        work: Callable[[Any], Any],
        items: Sequence[Any],
        load: Callable[[Any], Any],
        progress: Progress,
    ) -> None:
        if self._engine.gather(len(items))[0]:
            with self._loaded(model) if model else nullcontext(_call) as run:
                self._engine.map(work, items, load, progress, run)

    @contextmanager
    def _loaded(self, model: Component) -> Iterator[Run]:
        root = Root({"model": model}).requires_grad_(False).eval()
        self._engine.check_ranks_agree(root)
        with self._whole(model) if model.is_whole else self._partitioned(model, root) as run:
            yield torch.no_grad()(run)
        for parameter in root.parameters():
            unpartition(parameter, parameter.new_empty(0))
        for buffer in root.buffers():
            buffer.data = buffer.new_empty(0)
        torch.cuda.empty_cache()

    @contextmanager
    def _whole(self, model: Component) -> Iterator[Run]:
        load_whole(model, self.device)

        def run(work: Callable[[], Any]) -> Any:
            self._engine.agree(0)  # Over hours, a faster rank could otherwise get further ahead than the timeout.
            return work()

        yield run

    @contextmanager
    def _partitioned(self, model: Component, root: Root) -> Iterator[Run]:
        config = inference_config(self._spec, ModelSizes.of([model]))
        stage = Partitioned(config, root, model.blocks())
        load_models(stage, [model], config, self.device, PRECISIONS[self._spec.train.precision], group_of={})
        stage.start(lambda module: deepspeed.initialize(model=module, config=config)[0])
        audit.check_none_is_missed(stage)

        def run(work: Callable[[], Any]) -> Any:
            results = []
            stage.engine(lambda: results.append(work()))  # DeepSpeed's hooks accept only tensors back.
            stage.release()
            return results[0]

        yield run
        stage.engine.destroy()
        for flat in set(stage.flat_of.values()):
            unpartition(flat, flat.new_empty(0))


def _call(work: Callable[[], Any]) -> Any:
    return work()

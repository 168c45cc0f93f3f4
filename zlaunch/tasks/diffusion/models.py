"""A pipeline's denoiser, text encoders and VAE: what trains in them, their loss and their samples."""

import inspect
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from zlaunch.adapters.inject import adapt_layers, add_diffusers_lora, has_layer
from zlaunch.adapters.selection import Frozen
from zlaunch.data.images.decode import Size
from zlaunch.errors import UsageError
from zlaunch.models.component import trains
from zlaunch.models.side_files import files_in
from zlaunch.models.stored import identity_of
from zlaunch.run.video import Video
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Conditioning, Prompt, PromptArguments, View
from zlaunch.tasks.diffusion.dataset import ImageExample
from zlaunch.tasks.diffusion.encoders import EncoderOutputs, TextEmbeddings
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.samples import SampleRequest, drawn_sample
from zlaunch.tasks.diffusion.sequence_parallel import TokenSplit
from zlaunch.tasks.diffusion.training_adapter import TrainingAdapter
from zlaunch.tasks.diffusion.turns import Turns
from zlaunch.tasks.diffusion.vae import ready_for_samples
from zlaunch.tasks.sequence_parallel import SequenceGroup
from zlaunch.tensors.reader import PRECISIONS
from zlaunch.tensors.upload import upload

CachedOutputs = dict[str, EncoderOutputs]  # what the latent cache holds for one prompt, by encoder


class PipelineModels:
    """The models that training uses, without weights. `initial_layers` are the layers of `lora.init`, by part."""

    def __init__(self, family: Family, spec: Spec, initial_layers: dict[str, list[str]] | None = None) -> None:
        self.family = family
        self.spec = spec
        self.dtype = PRECISIONS[spec.train.precision]
        self.trained = spec.train.components or []
        self.turns = Turns(family, self.trained, spec.train.seed)
        dtypes = dict.fromkeys(family.parts, self.dtype) | {VAE: torch.float32}
        parts = {name: family.base.model(name, dtype) for name, dtype in dtypes.items()}
        self.stored = family.with_new_models(parts, self.dtype)
        self.models: dict[str, Any] = {name: stored.module for name, stored in self.stored.items()}
        self._freeze()
        frozen = Frozen(spec.train.freeze, (self.models[name] for name in self.trained))
        if idle := [name for name in self.trained if not trains(self.models[name])]:
            raise UsageError(f"it freezes all of the {idle[0]}. Leave some of it out.", "train.freeze")
        if spec.lora and initial_layers:
            for name, layers in initial_layers.items():
                adapt_layers(self.models[name], layers, spec.lora, spec.train.seed)
        elif spec.lora:
            lora = spec.lora.but(targets=spec.lora.targets or self._default_targets())
            lora = lora.but(conv_alpha=lora.conv_alpha or lora.conv_rank)
            self.spec = spec.but(lora=lora)
            add_diffusers_lora({name: self.models[name] for name in self.trained}, lora, spec.train.seed)
        frozen.check()
        self.training_adapter = TrainingAdapter(self.dtype)
        self.clip_size: Size | None = None  # of video samples, unless they have a size or a picture
        self._splits: list[TokenSplit] = []
        self._views: dict[SampleRequest, View] = {}
        for name in family.denoisers:
            family.adapt_denoiser(self.models[name])
        ready_for_samples(self.models[VAE], family)

    @property
    def denoiser(self) -> Any:
        """The first of those that run in training. Any other is built alike."""
        return self.models[self.turns.denoisers[0]]

    def allow_splitting(self) -> None:
        """Lets `loss` split the tokens over a group. Call it last, when no layer is replaced or hooked any more."""
        self._splits = [TokenSplit(self.models[name]) for name in self.turns.denoisers]

    def encode(self, name: str, prompts: list[Prompt], device: torch.device) -> list[EncoderOutputs]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and name in self.trained):
            encoded = self.family.encoders[name].encode_prompts(self.models[name], prompts, device)
        return [{key: value.to(self.dtype) for key, value in one.items()} for one in encoded]

    @torch.no_grad()
    def posteriors(self, pixels: Sequence[Any], device: torch.device, vae: Any = None) -> list[EncoderOutputs]:
        """`vae` is a copy of the pipeline's, which fills the cache before that is loaded."""
        means, deviations = self.family.posterior(vae or self.models[VAE], _stacked(pixels, device))
        return [{"mean": mean, "deviation": deviation} for mean, deviation in zip(means, deviations, strict=True)]

    def loss(
        self,
        examples: list[ImageExample],
        device: torch.device,
        turn: str | None = None,
        group: SequenceGroup | None = None,
    ) -> torch.Tensor:
        """The weighted sum of each example's mean squared error. `turn` is one of `turns.denoisers`.

        Each rank of `group` must give the same examples, and gets the whole sum.
        """
        family = self.family
        turn = turn or self.turns.denoisers[0]
        noise = _stacked([example.noise for example in examples], device)
        times = torch.tensor([example.time for example in examples]).to(device, non_blocking=True)
        objective = self.turns.objective(turn, examples[0].resolution)  # A micro-batch has one resolution.
        latent_noise = _stacked([example.latent_noise for example in examples], device)
        own, *controls = zip(*(example.encoded for example in examples), strict=True)
        latents = self._latents(own, device, latent_noise if family.samples_latents else None)
        noised = objective.add_noise(latents, noise, times)
        masks = _stacked([example.loss_mask for example in examples], device)
        is_clean = None
        if family.first_frame:  # A frame that is given has no noise, and the loss is the mean over the others.
            is_clean = _stacked([example.is_clean for example in examples], device)
            noised = noised._replace(noisy=torch.where(is_clean, latents, noised.noisy))
            masks = masks * ~is_clean / (~is_clean).float().mean(dim=2, keepdim=True)
        drawn = [example.control_noise for example in examples if example.control_noise is not None]
        control_noise = _stacked(drawn, device) if drawn else None
        given = Conditioning(
            self._prompt_arguments([one.prompt for one in examples], [one.embeddings for one in examples], device),
            [example.crop for example in examples],
            [self._latents(control, device, control_noise).to(self.dtype) for control in controls],
            [_stacked(pixels, device).to(self.dtype) for pixels in zip(*(one.raw for one in examples), strict=True)],
            is_clean,
        )
        tokens = math.prod(latents.shape[2:]) * family.vae_scale**2 // family.patch**2
        self._split_over(group if group and group.size <= tokens else None)  # No kernel works on no tokens.
        denoiser = family.with_residuals(self.models[turn], self.models, given)
        prediction = family.predict(denoiser, noised.noisy.to(self.dtype), noised.timesteps, given)
        errors = ((prediction.float() - noised.target).square() * masks).flatten(1).mean(dim=1)
        weights = torch.tensor([example.weight for example in examples]).to(errors, non_blocking=True)
        return (errors * noised.weights * weights).sum()

    def generate(
        self, request: SampleRequest, cached: list[CachedOutputs], seed: int, device: torch.device
    ) -> Image | Video:
        """Samples with the stock pipeline. `cached` has the embeddings of the request's `prompts`."""
        family = self.family
        self._split_over(None)  # Each rank draws its own sample.
        pipeline = self._stock_pipeline()
        prompt, negative = self.prompts(request)
        negatives = self._prompt_arguments([negative], cached[1:], device)
        known = inspect.signature(pipeline.__call__).parameters
        view = self.view(request)
        steps, guidance = self.spec.eval.inference_steps or 1, self.spec.eval.guidance or 0.0
        with self.training_adapter.off():
            arguments = {
                **self._prompt_arguments([prompt], cached[:1], device),
                **{f"negative_{name}": value for name, value in negatives.items() if f"negative_{name}" in known},
                **family.sampling_arguments(pipeline, view.size, steps, guidance),
                **family.pipeline_options(),
                **family.input_arguments(view),
                "output_type": "pil",
                "generator": torch.Generator().manual_seed(seed),
            }
            output = family.run_pipeline(pipeline, arguments)
        return drawn_sample(output, family)

    def prompts(self, request: SampleRequest) -> tuple[Prompt, Prompt]:
        """What the encoders are given for a sample, and for its negative prompt."""
        seen = self.family.controls(self.view(request)).seen
        return Prompt(request.prompt, seen), Prompt(self.family.as_negative(request.negative), seen)

    def view(self, request: SampleRequest) -> View:
        """Its pictures are checked once, so that every evaluation of a run is given the same."""
        if request not in self._views:
            self._views[request] = request.view(self.family, self.spec, self.clip_size)
        return self._views[request]

    def _split_over(self, group: SequenceGroup | None) -> None:
        for split in self._splits:
            split.group = group or SequenceGroup()

    def _stock_pipeline(self) -> Any:
        base = self.family.base
        live = {name: model for name, model in self.models.items() if name not in self.family.encoders}
        return base.assemble(live | {"scheduler": base.load("scheduler")}, self.family.pipeline_class)

    def _latents(self, encoded: Sequence[Any], device: torch.device, noise: torch.Tensor | None = None) -> torch.Tensor:
        """The normalized latents of cached posteriors, or of pixels: their mean, or with `noise` a sample."""
        posteriors = encoded if isinstance(encoded[0], dict) else self.posteriors(encoded, device)
        latents = _stacked([one["mean"] for one in posteriors], device)
        if noise is not None:
            latents = latents + _stacked([one["deviation"] for one in posteriors], device) * noise
        return self.family.normalize_latents(self.models[VAE], latents)

    def _prompt_arguments(
        self, prompts: list[Prompt], cached: list[CachedOutputs], device: torch.device
    ) -> PromptArguments:
        def outputs(name: str) -> list[EncoderOutputs]:
            if name not in cached[0]:
                return self.encode(name, prompts, device)
            return [{key: upload(value, device) for key, value in one[name].items()} for one in cached]

        encoded = {name: outputs(name) for name in self.family.encoders}
        return self.family.prompt_arguments(TextEmbeddings([prompt.caption for prompt in prompts], encoded))

    def _freeze(self) -> None:
        for name, model in self.models.items():
            encoder = self.family.encoders.get(name)
            for key, parameter in model.named_parameters():
                if name not in self.trained or (encoder and encoder.is_unused(key)):
                    parameter.requires_grad_(False)
            if name in self.trained and not trains(model):
                raise UsageError(f"nothing in the {name} affects the images. Remove it.", "train.components")

    def _default_targets(self) -> list[str]:
        owners: dict[str, Any] = {**dict.fromkeys(self.family.denoisers, self.family), **self.family.encoders}
        found = [t for name in self.trained for t in owners[name].lora_targets if has_layer(self.models[name], t)]
        return list(dict.fromkeys(found))


def pipeline_identity(family: Family, files_of_models: Iterable[list[Path]]) -> str:
    """The digest of the models' files, in the order of `family.parts`, with the scheduler's and the tokenizers'."""
    tokenizers = [f"{encoder.tokenizer_name}/*" for encoder in family.encoders.values()]
    return identity_of(chain(*files_of_models, files_in(family.base.folder, ["scheduler/*.json", *tokenizers])))


def _stacked(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    return upload(torch.stack(list(tensors)), device)

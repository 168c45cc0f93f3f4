"""A pipeline's denoiser, text encoders and VAE: what trains in them, their loss, their samples, and `lora.init`."""

import inspect
import math
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from safetensors.torch import load_file, save_file

from zlaunch.adapters.inject import adapt_layers, add_diffusers_lora, has_layer, inherit_lora_settings
from zlaunch.adapters.methods import adapter_layers, is_adapter_tensor
from zlaunch.adapters.saved import rank_and_alpha, read_diffusers_lora
from zlaunch.adapters.selection import Frozen
from zlaunch.cache import cache_folder, digest_of
from zlaunch.errors import UsageError, about
from zlaunch.files import atomic_write
from zlaunch.models.component import trains
from zlaunch.models.side_files import files_in
from zlaunch.models.stored import identity_of
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.dataset import ImageExample
from zlaunch.tasks.diffusion.encoders import EncoderOutputs, TextEmbeddings
from zlaunch.tasks.diffusion.family import VAE, Family, PromptArguments
from zlaunch.tensors.reader import PRECISIONS, checksum

CachedOutputs = dict[str, EncoderOutputs]  # what the latent cache holds for one example, by part
InitialLora = dict[str, Any]  # the LoRA of `lora.init`, as JSON values


class PipelineModels:
    """The models that training uses, without weights. `initial_layers` are the layers of `lora.init`, by part."""

    def __init__(self, family: Family, spec: Spec, initial_layers: dict[str, list[str]] | None = None) -> None:
        self.family = family
        self.spec = spec
        self.dtype = PRECISIONS[spec.train.precision]
        self.trained = spec.train.components or []
        dtypes = dict.fromkeys(family.parts, self.dtype) | {VAE: torch.float32}
        self.stored = {name: family.base.model(name, dtype) for name, dtype in dtypes.items()}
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
            self.spec = spec.but(lora=lora)
            add_diffusers_lora({name: self.models[name] for name in self.trained}, lora, spec.train.seed)
        frozen.check()
        family.adapt_denoiser(self.models[family.denoiser])
        vae = self.models[VAE]
        vae.decode = _in_fp32(vae.decode)

    def encode(self, name: str, captions: list[str], device: torch.device) -> list[EncoderOutputs]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and name in self.trained):
            encoded = self.family.encoders[name].encode(self.models[name], captions, device)
        return [{key: value.to(self.dtype) for key, value in one.items()} for one in encoded]

    @torch.no_grad()
    def posteriors(self, pixels: list[Any], device: torch.device, vae: Any = None) -> list[EncoderOutputs]:
        """`vae` is a copy of the pipeline's, which fills the cache before that is loaded."""
        means, deviations = self.family.posterior(vae or self.models[VAE], _stacked(pixels, device))
        return [{"mean": mean, "deviation": deviation} for mean, deviation in zip(means, deviations, strict=True)]

    def loss(self, examples: list[ImageExample], device: torch.device) -> torch.Tensor:
        """The weighted sum of each example's mean squared error."""
        family = self.family
        noise = _stacked([example.noise for example in examples], device)
        times = torch.tensor([example.time for example in examples]).to(device, non_blocking=True)
        objective = family.objective_at(examples[0].resolution)  # A micro-batch has one resolution.
        noised = objective.add_noise(self._latents(examples, device), noise, times)
        captions = [example.caption for example in examples]
        text = self._prompt_arguments(captions, [example.cached for example in examples], device)
        crops = [example.crop for example in examples]
        denoiser = self.models[family.denoiser]
        prediction = family.predict(denoiser, noised.noisy.to(self.dtype), noised.timesteps, text, crops)
        masks = _stacked([example.loss_mask for example in examples], device)
        errors = ((prediction.float() - noised.target).square() * masks).mean(dim=(1, 2, 3))
        weights = torch.tensor([example.weight for example in examples]).to(errors, non_blocking=True)
        return (errors * noised.weights * weights).sum()

    def generate(self, prompt: str, cached: list[CachedOutputs], seed: int, device: torch.device) -> Image:
        """Samples an image with the stock pipeline. `cached` has the embeddings of `prompt` and of the empty one."""
        family = self.family
        live = {name: self.models[name] for name in (family.denoiser, VAE)}
        pipeline = family.base.assemble(live | {"scheduler": family.base.load("scheduler")})
        negatives = self._prompt_arguments([""], cached[1:], device)
        known = inspect.signature(pipeline.__call__).parameters
        side = self.spec.data.largest_resolution or family.default_resolution
        sampler = self.spec.eval
        return pipeline(
            **self._prompt_arguments([prompt], cached[:1], device),
            **{f"negative_{name}": value for name, value in negatives.items() if f"negative_{name}" in known},
            **family.sampling_arguments(pipeline, (side, side), sampler.inference_steps, sampler.guidance),
            **family.pipeline_options(),
            generator=torch.Generator().manual_seed(seed),
        ).images[0]

    def _latents(self, examples: list[ImageExample], device: torch.device) -> torch.Tensor:
        if VAE in examples[0].cached:
            posteriors = [example.cached[VAE] for example in examples]
        else:
            posteriors = self.posteriors([example.pixels for example in examples], device)
        latents = _stacked([one["mean"] for one in posteriors], device)
        if self.family.samples_latents:
            deviations = _stacked([one["deviation"] for one in posteriors], device)
            latents = latents + deviations * _stacked([example.latent_noise for example in examples], device)
        return self.family.normalize_latents(self.models[VAE], latents)

    def _prompt_arguments(
        self, captions: list[str], cached: list[CachedOutputs], device: torch.device
    ) -> PromptArguments:
        def outputs(name: str) -> list[EncoderOutputs]:
            if name not in cached[0]:
                return self.encode(name, captions, device)
            return [{key: value.to(device, non_blocking=True) for key, value in one[name].items()} for one in cached]

        encoded = {name: outputs(name) for name in self.family.encoders}
        return self.family.prompt_arguments(TextEmbeddings(captions, encoded))

    def _freeze(self) -> None:
        for name, model in self.models.items():
            encoder = self.family.encoders.get(name)
            for key, parameter in model.named_parameters():
                if name not in self.trained or (encoder and encoder.is_unused(key)):
                    parameter.requires_grad_(False)
            if name in self.trained and not trains(model):
                raise UsageError(f"nothing in the {name} affects the images. Remove it.", "train.components")

    def _default_targets(self) -> list[str]:
        owners: dict[str, Any] = {self.family.denoiser: self.family, **self.family.encoders}
        found = [t for name in self.trained for t in owners[name].lora_targets if has_layer(self.models[name], t)]
        return list(dict.fromkeys(found))


def pipeline_identity(family: Family, files_of_models: Iterable[list[Path]]) -> str:
    """The digest of the models' files, in the order of `family.parts`, with the scheduler's and the tokenizers'."""
    tokenizers = [f"{encoder.tokenizer_name}/*" for encoder in family.encoders.values()]
    return identity_of(chain(*files_of_models, files_in(family.base.folder, ["scheduler/*.json", *tokenizers])))


def read_initial_lora(family: Family, folder: Path) -> InitialLora:
    """Reads `lora.init`. It returns the LoRA's shape, and a cache file of its values under the names used here."""
    with about("lora.init"):
        models = read_diffusers_lora(family.base, folder)
        rank, alpha = rank_and_alpha(models)
    layers = {
        part: [name for name in adapter_layers(model.module) if not _is_unused(family, part, name)]
        for part, model in models.items()
    }
    values = {
        f"{part}.{layer}.{name}": value.detach().float().contiguous()
        for part, names in layers.items()
        for layer in names
        for name, value in models[part].module.get_submodule(layer).named_parameters()
        if is_adapter_tensor(name)
    }
    digest = digest_of(sorted((name, checksum(value)) for name, value in values.items()))
    path = cache_folder() / "adapters" / f"{digest}.safetensors"
    with atomic_write(path) as draft:
        save_file(values, draft)
    return {"values": str(path), "digest": digest, "rank": rank, "alpha": alpha, "layers": layers}


def with_parts_of(spec: Spec, initial: InitialLora | None) -> Spec:
    """The spec, with `train.components` set to the parts that the initial LoRA adapts."""
    if not initial:
        return spec
    parts = list(initial["layers"])
    if set(spec.train.components or parts) != set(parts):
        raise UsageError(f"the LoRA of lora.init is for {', '.join(parts)}. Remove it.", "train.components")
    return spec.but(train=spec.train.but(components=parts))


def build_models(family: Family, spec: Spec, initial: InitialLora | None) -> PipelineModels:
    """The models, with the layers and the values of the initial LoRA if there is one."""
    if not initial or not spec.lora:
        return PipelineModels(family, spec)
    rank, alpha = initial["rank"], initial["alpha"]
    if spec.lora.rslora:  # The initial alpha is that of a plain LoRA of the same scale.
        alpha = round(alpha / math.sqrt(rank), 6)
    pipeline = PipelineModels(family, spec.but(lora=spec.lora.but(rank=rank, alpha=alpha)), initial["layers"])
    adapted = [name for names in initial["layers"].values() for name in names]
    left_out = [
        name
        for part in pipeline.trained
        for name, layer in pipeline.models[part].named_modules()
        if isinstance(layer, torch.nn.Linear)
        and not _is_unused(family, part, name)
        and "base_layer" not in name.split(".")
        and not is_adapter_tensor(name)
    ]
    pipeline.spec = spec.but(lora=inherit_lora_settings(spec.lora, rank, alpha, adapted, left_out))
    for name, value in load_file(initial["values"]).items():
        part, _, key = name.partition(".")
        pipeline.models[part].get_parameter(key).data = value.clone()
    return pipeline


def _stacked(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    return torch.stack(tensors).to(device, non_blocking=True)


def _in_fp32(decode: Callable[..., Any]) -> Callable[..., Any]:
    """Casts the latents for the fp32 VAE. Most stock pipelines hand them over in the denoiser's type."""
    return lambda latents, **options: decode(latents.float(), **options)


def _is_unused(family: Family, part: str, layer: str) -> bool:
    """Whether this is a text encoder's layer whose output is never used. Other tools adapt those too."""
    return part in family.encoders and family.encoders[part].is_unused(f"{layer}.weight")

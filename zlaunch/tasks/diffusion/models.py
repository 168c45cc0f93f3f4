"""A pipeline's models, with what trains unfrozen or adapted, and the ways to run them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from safetensors.torch import load_file, save_file

from zlaunch.adapters.lora import inherit_lora_settings, lora_layers
from zlaunch.adapters.pipeline import adapted_parts, add_lora_to, add_loras, has_layer, rank_and_alpha
from zlaunch.cache import cache_folder, digest_of
from zlaunch.errors import UsageError, about
from zlaunch.files import atomic_write
from zlaunch.models.side_files import files_in
from zlaunch.models.stored import identity_of, model_files
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.dataset import ImageExample
from zlaunch.tasks.diffusion.encoders import Tensors, TextEmbeddings
from zlaunch.tasks.diffusion.family import VAE, Family, Text
from zlaunch.tensors.stream import PRECISIONS, checksum

Cached = dict[str, Tensors]


class PipelineModels:
    def __init__(self, family: Family, spec: Spec, lora_layers: dict[str, list[str]] | None = None) -> None:
        """`lora_layers`, by part, are those of the LoRA that the run starts from."""
        self.family, self.spec, self.dtype = family, spec, PRECISIONS[spec.train.precision]
        self.trained = spec.train.components or []
        names = [family.denoiser, *family.encoders, VAE]
        self.stored = {name: family.base.model(name, torch.float32 if name == VAE else self.dtype) for name in names}
        self.models: dict[str, Any] = {name: stored.module for name, stored in self.stored.items()}
        self._freeze()
        if (lora := spec.lora) and lora_layers:
            for name, layers in lora_layers.items():
                add_lora_to(self.models[name], layers, lora, spec.train.seed)
        elif lora:
            self.spec = spec.but(lora=(lora := lora.but(targets=lora.targets or self._usual_targets())))
            add_loras({name: self.models[name] for name in self.trained}, lora, spec.train.seed)
        family.adjust(self.models[family.denoiser])
        vae = self.models[VAE]
        vae.decode = _in_fp32(vae.decode)

    def base_identity(self) -> str:
        return _identity(self.family, [file for stored in self.stored.values() for file in stored.files])

    def enable_checkpointing(self) -> None:
        self.models[self.family.denoiser].enable_gradient_checkpointing()
        for name in self.family.encoders.keys() & self.trained:
            self.models[name].activation_checkpointing_enable()

    def encode(self, name: str, captions: list[str], device: torch.device) -> list[Tensors]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and name in self.trained):
            encoded = self.family.encoders[name].encode(self.models[name], captions, device)
        return [{key: value.to(self.dtype) for key, value in one.items()} for one in encoded]

    @torch.no_grad()
    def posteriors(self, pixels: list[Any], device: torch.device) -> list[Tensors]:
        means, deviations = self.family.posterior(self.models[VAE], torch.stack(pixels).to(device, non_blocking=True))
        return [{"mean": mean, "deviation": deviation} for mean, deviation in zip(means, deviations, strict=True)]

    def loss(self, examples: list[ImageExample], device: torch.device) -> torch.Tensor:
        """The weighted sum of each example's mean squared error."""
        family, cached = self.family, [example.cached for example in examples]
        noise = torch.stack([example.noise for example in examples]).to(device, non_blocking=True)
        times = torch.tensor([example.time for example in examples]).to(device, non_blocking=True)
        exercise = family.objective.pose(self._latents(examples, device), noise, times)
        text = self._text([example.caption for example in examples], cached, device)
        crops = [example.crop for example in examples]
        answer = family.predict(
            self.models[family.denoiser], exercise.noisy.to(self.dtype), exercise.timesteps, text, crops
        )
        errors = (answer.float() - exercise.target).square().mean(dim=(1, 2, 3))
        weights = torch.tensor([example.weight for example in examples]).to(errors, non_blocking=True)
        return (errors * exercise.weights * weights).sum()

    def draw(self, prompt: str, cached: list[Cached], seed: int, device: torch.device) -> Image:
        """With the stock pipeline, which needs no text encoder here. `cached` is for `prompt`, and for no prompt."""
        family, settings, side = self.family, self.spec.eval, self.spec.data.resolution
        live = {name: self.models[name] for name in (family.denoiser, VAE)}
        pipeline = family.base.assemble(live | {"scheduler": family.base.load("scheduler")})
        negative = {f"negative_{name}": value for name, value in self._text([""], cached[1:], device).items()}
        return pipeline(
            **self._text([prompt], cached[:1], device),
            **negative,
            **{family.guidance_argument: settings.guidance},
            **family.drawing_options(),
            width=side,
            height=side,
            num_inference_steps=settings.inference_steps,
            generator=torch.Generator().manual_seed(seed),
        ).images[0]

    def _latents(self, examples: list[ImageExample], device: torch.device) -> torch.Tensor:
        if VAE in examples[0].cached:
            posteriors = [example.cached[VAE] for example in examples]
        else:
            posteriors = self.posteriors([example.pixels for example in examples], device)
        latents, deviations = (
            torch.stack([one[key] for one in posteriors]).to(device, non_blocking=True) for key in ("mean", "deviation")
        )
        if self.family.samples_latents:
            noise = torch.stack([example.latent_noise for example in examples]).to(device, non_blocking=True)
            latents = latents + deviations * noise
        return self.family.normalized(self.models[VAE], latents)

    def _text(self, captions: list[str], cached: list[Cached], device: torch.device) -> Text:
        def outputs(name: str) -> list[Tensors]:
            if name not in cached[0]:
                return self.encode(name, captions, device)
            return [{key: value.to(device, non_blocking=True) for key, value in one[name].items()} for one in cached]

        return self.family.text(TextEmbeddings(captions, {name: outputs(name) for name in self.family.encoders}))

    def _freeze(self) -> None:
        for name, model in self.models.items():
            encoder = self.family.encoders.get(name)
            for key, parameter in model.named_parameters():
                if name not in self.trained or (encoder and encoder.is_idle(key)):
                    parameter.requires_grad_(False)
            if name in self.trained and not any(parameter.requires_grad for parameter in model.parameters()):
                raise UsageError(f"nothing in the {name} affects the images. Remove it.", "train.components")

    def _usual_targets(self) -> list[str]:
        owners: dict[str, Any] = {self.family.denoiser: self.family, **self.family.encoders}
        found = [t for name in self.trained for t in owners[name].lora_targets if has_layer(self.models[name], t)]
        return list(dict.fromkeys(found))


def stored_identity(family: Family) -> str:
    """`PipelineModels.base_identity`, without building the models."""
    base, names = family.base, [family.denoiser, *family.encoders, VAE]
    files = [file for name in names for file in model_files(base.folder / name, base.weight_names()[name])]
    return _identity(family, files)


def _identity(family: Family, files_of_models: list[Path]) -> str:
    tokenizers = [f"{encoder.tokenizer_name}/*" for encoder in family.encoders.values()]
    return identity_of([*files_of_models, *files_in(family.base.folder, ["scheduler/*.json", *tokenizers])])


def _in_fp32(decode: Callable[..., Any]) -> Callable[..., Any]:
    """Most stock pipelines hand the VAE their latents in the denoiser's type."""
    return lambda latents, **options: decode(latents.float(), **options)


# MERGED tasks.diffusion.start: `lora.init`: the LoRA that a run starts from.

Start = dict[str, Any]  # JSON values


def read_start(family: Family, folder: Path) -> Start:
    """Its shape, and a file of its values under the names that they have here."""
    with about("lora.init"):
        models = adapted_parts(family.base, folder)
        rank, alpha = rank_and_alpha(models)
    layers = {
        part: [name for name in lora_layers(model.module) if not _is_idle(family, part, name)]
        for part, model in models.items()
    }
    values = {
        f"{part}.{layer}.{name}": value.detach().float().contiguous()
        for part, own in layers.items()
        for layer in own
        for name, value in models[part].module.get_submodule(layer).named_parameters()
        if name.startswith("lora_")
    }
    digest = digest_of(sorted((name, checksum(value)) for name, value in values.items()))
    with atomic_write(path := cache_folder() / "adapters" / f"{digest}.safetensors") as draft:
        save_file(values, draft)
    return {"values": str(path), "digest": digest, "rank": rank, "alpha": alpha, "layers": layers}


def with_its_parts(spec: Spec, start: Start | None) -> Spec:
    if not start:
        return spec
    parts = list(start["layers"])
    if set(spec.train.components or parts) != set(parts):
        raise UsageError(f"the LoRA of lora.init is for {', '.join(parts)}. Remove it.", "train.components")
    return spec.but(train=spec.train.but(components=parts))


def started_parts(family: Family, spec: Spec, start: Start | None) -> PipelineModels:
    if not start or not spec.lora:
        return PipelineModels(family, spec)
    parts = PipelineModels(
        family, spec.but(lora=spec.lora.but(rank=start["rank"], alpha=start["alpha"])), start["layers"]
    )
    adapted = [name for own in start["layers"].values() for name in own]
    left_out = [
        name
        for part in parts.trained
        for name, layer in parts.models[part].named_modules()
        if isinstance(layer, torch.nn.Linear)
        and not _is_idle(family, part, name)
        and not {"base_layer", "lora_A", "lora_B"} & set(name.split("."))
    ]
    parts.spec = spec.but(lora=inherit_lora_settings(spec.lora, start["rank"], start["alpha"], adapted, left_out))
    for name, value in load_file(start["values"]).items():
        part, _, key = name.partition(".")
        parts.models[part].get_parameter(key).data = value.clone()
    return parts


def _is_idle(family: Family, part: str, layer: str) -> bool:
    """Other tools also adapt the layers of a text encoder whose output is never used."""
    return part in family.encoders and family.encoders[part].is_idle(f"{layer}.weight")

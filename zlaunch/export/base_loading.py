"""The lines that load an adapter's base, which may be stored quantized."""

from pathlib import Path

from zlaunch.export.result import Loader
from zlaunch.models.stock_loading import StockLoading


class Code(str):
    """An option that the lines show without quotes."""

    def __repr__(self) -> str:
        return str(self)


def base_lines(loader: Loader, name: str, folder: Path) -> list[str]:
    """They leave the model `name` in `base`. `folder` has its config.json, and perhaps its weights."""
    loader = loader._replace(variable="base")
    dequantizer, obstacle = StockLoading.of(folder, loader.trusts, loader.model_class)
    if obstacle:
        options = {key: value for key, value in loader.options.items() if key != "revision"}
        why = f"# transformers can't load the base, which has {obstacle}. `zlaunch export --merge` can."
        return [why, *loader._replace(options=options).lines("THE 16-BIT MODEL THAT THE BASE WAS MADE FROM")]
    if dequantizer:
        options = {"quantization_config": Code(f"{dequantizer}(dequantize=True)"), **loader.options}
        return [f"from transformers import {dequantizer}", *loader._replace(options=options).lines(name)]
    return loader.lines(name)

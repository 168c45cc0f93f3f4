"""What is asked of the miniature's run, beyond the checks of any run."""

import json
import shutil
from pathlib import Path

import torch
from PIL import Image

from zlaunch.errors import ZlaunchError
from zlaunch.progress import Progress
from zlaunch.rehearsal.settings import STEPS
from zlaunch.rescue.finding import Options
from zlaunch.run_folder import RunFolder
from zlaunch.sampling.answering import Answerer, placed
from zlaunch.sampling.usable import usable
from zlaunch.spec import Spec
from zlaunch.tasks import lm_calls
from zlaunch.weights.checkpoint import Checkpoint

PROMPT = "Hello"


def undo_last_step(run: RunFolder) -> Checkpoint:
    """Leaves the run as if it had died before its last checkpoint. Returns that checkpoint, which is moved out."""
    for result in run.results:
        shutil.rmtree(result) if result.is_dir() else result.unlink(missing_ok=True)
    run.summary.unlink()
    return Checkpoint(run.checkpoint(STEPS).rename(run.path.with_name("unbroken")))


def check_resumed(run: RunFolder, unbroken: Checkpoint) -> None:
    """The weights, the optimizer's state and the moving average must all be those of the unbroken run."""
    resumed = Checkpoint(run.checkpoint(STEPS))
    if not json.loads(run.summary.read_bytes()).get("resumed_from"):
        raise ZlaunchError("The run started again, and not from its checkpoint.")
    for kind in unbroken.manifest.kinds:
        for name, shape in unbroken.manifest.shapes.items():
            got, wanted = (one.read(kind, name, range(torch.Size(shape).numel())) for one in (resumed, unbroken))
            if not torch.allclose(got, wanted, rtol=1e-4, atol=1e-5 * float(wanted.abs().max())):
                raise ZlaunchError(f"After resuming, the {kind} of {name} differ from those of the unbroken run.")


def use(folder: Path, spec: Spec, has_images: bool) -> str:
    """Loads a result as `zlaunch sample` does, and runs it. Returns what it did."""
    result, options = usable(folder), Options(trust_remote_code=spec.model.trust_remote_code)
    prompt = [*spec.eval.prompts, PROMPT][0]
    if result.draws:
        from zlaunch.sampling.drawing import draw, load_pipeline  # imports diffusers

        draw(load_pipeline(result, options, Progress()), result, prompt, spec.train.seed)
        return "draws an image"
    answerer = Answerer(result, options, Progress())
    inputs, model = (
        answerer.inputs(prompt, Image.new("RGB", (56, 56), "white") if has_images else None),
        answerer.load(),
    )
    with torch.no_grad():
        if not lm_calls.logits(model, placed(inputs, model)).isfinite().all():
            raise ZlaunchError(f"The stock loader takes {folder}, and its logits are not finite.")
    seeing = " about an image" * has_images
    if not spec.eval.prompts:  # a model that can't generate still trains
        return f"reads a prompt{seeing}"
    answerer.answer(model, inputs, spec.eval.max_new_tokens)
    return f"answers a prompt{seeing}"

"""Whole commands of zlaunch and its peers, in turn on the same work: python -m benchmarks.speed DATA.jsonl

It fails unless the mean losses of the language contenders agree within 3%, or for GRPO their generated tokens within
5%. docs/measured.md has the method.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from zlaunch.doctor.contenders import (
    FASTEST_TRL,
    TRL,
    UNSTEADY_STEPS,
    ZLAUNCH,
    Contender,
    Timing,
    did_the_same_work,
    measure,
)
from zlaunch.errors import ZlaunchError

CONTENDERS = {
    "trl": TRL,
    "fastest": FASTEST_TRL,
    "diffusers": Contender("A diffusers loop", f"{__package__}.diffusers_peer"),
    "zlaunch": ZLAUNCH,
    "partitioned": Contender("zlaunch, resident: false", arguments=("zero.resident=false",)),
    "floor": Contender("The matrix products alone", f"{__package__}.floor", is_tuned=True),
}
FLOOR = CONTENDERS["floor"].name
WORKLOADS = {
    "lora": ("trl", "fastest", "zlaunch", "partitioned", "floor"),
    "full": ("trl", "fastest", "zlaunch", "floor"),
    "diffusion": ("diffusers", "zlaunch"),
    "grpo": ("trl", "zlaunch", "partitioned"),
}
ROOT = Path(__file__).resolve().parents[2]
SIDE = 256
GENERATIONS = 8
TOKEN_TOLERANCE = 0.05  # Each contender samples its own completions.


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="JSONL of prompt and completion")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--checkout", nargs="+", type=Path, default=[], help="of zlaunch, as a further contender")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16" if has_bf16() else "fp32")
    parser.add_argument("--steps", type=int, default=12, help="each of 4 rows, 2 images or 2 prompts for each rank")
    parser.add_argument("--new-tokens", type=int, default=128, help="the most in a completion of GRPO")
    parser.add_argument("--peer-rows", type=int, choices=[1, 2, 4], default=2, help="at once, for TRL under ZeRO-3")
    parser.add_argument("--completions", type=int, choices=[2, 4, 8, 16], default=8, help="at once, in a pass of GRPO")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--checkpointing", action="store_true")
    given = parser.parse_args()
    if not given.data and given.workloads != ["diffusion"]:
        parser.error("lora, full and grpo need data")
    if given.steps <= UNSTEADY_STEPS:
        parser.error(f"a steady step needs --steps {UNSTEADY_STEPS + 1} or more")
    for checkout in given.checkout:
        if not (checkout / "zlaunch/__main__.py").exists():  # Python would quietly take the installed one.
            parser.error(f"{checkout} is no checkout of zlaunch")
    return given


def has_bf16() -> bool:
    """Without such instructions bf16 is emulated, and that alone would be measured."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(flag.endswith("bf16") for flag in Path("/proc/cpuinfo").read_text().split())


def contenders_of(workload: str, given: argparse.Namespace) -> list[Contender]:
    rows = given.completions if workload == "grpo" else given.peer_rows
    known = CONTENDERS | {"trl": replace(TRL, arguments=("--rows", str(rows)))}
    chosen = [replace(known[name], checkout=ROOT) for name in WORKLOADS[workload] if name in given.contenders]
    return chosen + [Contender(f"zlaunch in {path}", checkout=path.resolve()) for path in given.checkout]


def spec_of(workload: str, given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    batch_size = given.ranks * (2 if workload in ("diffusion", "grpo") else 4)
    rows = batch_size * given.steps
    train: dict[str, Any] = {
        "batch_size": batch_size,
        "epochs": 1,
        "precision": given.precision,
        "gradient_checkpointing": given.checkpointing,
        "learning_rate": 1e-5 if workload in ("full", "grpo") else 2e-4,
        "schedule": "constant",
    }
    launch = {"processes": given.ranks, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    spec = {"train": train, "launch": launch} | ({} if workload == "full" else {"lora": {"rank": 16}})
    if workload == "diffusion":
        subprocess.run(
            [sys.executable, "-m", f"{__package__}.random_pipeline", scratch, str(rows), str(SIDE)], check=True
        )
        data = {"path": str(scratch / "images"), "resolution": SIDE}
        return spec | {"task": "diffusion", "model": str(scratch / "pipeline"), "data": data}
    with given.data.open(encoding="utf-8-sig") as lines:
        taken = list(itertools.islice(filter(str.strip, lines), rows))
    if len(taken) < rows:
        raise SystemExit(f"{given.steps} steps need {rows} rows, and {given.data} has {len(taken)}.")
    model = str(Path(given.model).resolve()) if Path(given.model).exists() else given.model
    data: dict[str, Any] = {"path": str(scratch / "rows.jsonl"), "shuffle": False, "template": False}
    if workload == "grpo":
        prompts = (json.dumps({"prompt": json.loads(line)["prompt"]}) + "\n" for line in taken)
        (scratch / "rows.jsonl").write_text("".join(prompts))
        rewards = [f"{__package__}.reward:mean_token"]
        grpo = {"rewards": rewards, "generations": GENERATIONS, "max_new_tokens": given.new_tokens}
        train["micro_batch_size"] = given.completions
        return spec | {"task": "grpo", "model": model, "data": data, "grpo": grpo}
    (scratch / "rows.jsonl").write_text("".join(taken))
    return spec | {"task": "sft", "model": model, "data": data | {"max_length": 512}}


def row(name: str, timing: Timing, generates: bool) -> str:
    whole, outside, first, steady = (f"{seconds:.3g} s" for seconds in timing[:4])
    if name == FLOOR:
        return f"| {name} | | | | {steady} | | |"
    work = f"{timing.steady_tokens:,.0f}" if generates else f"{timing.mean_loss:.4f}"
    rest = f"{timing.peak_bytes / 1e9:.2f} GB | {work}"
    return f"| {name} | {whole} | {outside} | {first} | {steady} | {rest} |"


def report(title: str, medians: dict[str, Timing], generates: bool) -> None:
    work = "Tokens a step" if generates else "Mean loss"
    print(f"\n| {title} | Whole command | Outside the steps | First step | Steady step | Peak memory | {work} |")
    print("|---" + "|--:" * 6 + "|", *(row(name, timing, generates) for name, timing in medians.items()), "", sep="\n")
    if not (ours := medians.get(ZLAUNCH.name)):
        return
    for name, theirs in medians.items():
        if name == FLOOR:
            print(f"The matrix products are {theirs.steady_step / ours.steady_step:.2f} of zlaunch's steady step.")
        elif name != ZLAUNCH.name:
            speeds = f"{theirs.whole / ours.whole:.2f}x in all and {theirs.steady_step / ours.steady_step:.2f}x a step"
            outside = f"{ours.outside / theirs.outside:.2f}x its time outside the steps"
            memory = f"{ours.peak_bytes / theirs.peak_bytes:.2f}x its memory"
            print(f"Against {name}, zlaunch's speed is {speeds}, with {outside} and {memory}.")
            if generates:
                each = theirs.steady_step / theirs.steady_tokens / (ours.steady_step / ours.steady_tokens)
                print(f"For each generated token, it is {each:.2f}x.")


def main() -> None:
    given = arguments()
    for workload in given.workloads:
        if not (contenders := contenders_of(workload, given)):
            continue
        generates = workload == "grpo"
        runs: dict[str, list[Timing]] = {contender.name: [] for contender in contenders}
        with tempfile.TemporaryDirectory() as scratch:
            spec = spec_of(workload, given, Path(scratch))
            for contender in contenders * given.repeats:
                runs[contender.name].append(timing := measure(contender, spec, Path(scratch, "run")))
                print(row(contender.name, timing, generates), file=sys.stderr)
        medians = {name: Timing(*map(statistics.median, zip(*found, strict=True))) for name, found in runs.items()}
        report(f"{workload}, {given.precision}", medians, generates)
        trained = [timing for name, repeats in runs.items() if name != FLOOR for timing in repeats]
        tokens = [timing.steady_tokens for timing in trained]
        if generates and max(tokens) > (1 + TOKEN_TOLERANCE) * min(tokens):
            raise SystemExit("The numbers of generated tokens differ, so the contenders did not do the same work.")
        is_comparable = workload in ("lora", "full")  # The diffusers loop draws other noise.
        if is_comparable and not all(did_the_same_work(*pair) for pair in itertools.combinations(trained, 2)):
            raise SystemExit("The losses differ, so the contenders did not do the same work.")


if __name__ == "__main__":
    try:
        main()
    except ZlaunchError as error:
        raise SystemExit(str(error)) from None

"""DeepSpeed's three batch numbers, as the spec's global `train.batch_size` and its cap for one GPU."""

from zlaunch.starter.convert.config import Fate
from zlaunch.starter.convert.ledger import Ledger, first_given

# With any of these, several GPUs work on the same rows.
SHARING_ROWS = [f"parallelism_config.parallelism_config_{kind}_size" for kind in ("tp", "cp", "sp")]


def carry(ledger: Ledger, ranks: int | None) -> None:
    total, micro = ledger.deepspeed["train_batch_size"], ledger.deepspeed["train_micro_batch_size_per_gpu"]
    accumulation = first_given(
        ledger.deepspeed["gradient_accumulation_steps"],
        ledger.accelerate["deepspeed_config.gradient_accumulation_steps"],
    )
    for setting in (total, micro, accumulation):
        if setting.value is not None and not setting.count:
            setting.settle(Fate.LOST, "It is not a whole number above 0.")
    if any((ledger.accelerate[key].count or 1) > 1 for key in SHARING_ROWS):
        ranks = None
    # Left out, it is 1, unless the other two decide it.
    passes = 1 if accumulation.is_unset else accumulation.count
    factors = {"rows on a GPU": micro.count, "accumulation steps": passes, "GPUs": ranks}
    formula = " x ".join(f"{name} ({count})" if count else name for name, count in factors.items())
    product = micro.count * passes * ranks if micro.count and passes and ranks else None

    if total.count:
        ledger.put("train.batch_size", total.count, total)
        if accumulation.count and product and product != total.count:
            accumulation.settle(Fate.LOST, f"{formula} is not `train_batch_size`, which counts.")
        elif accumulation.count and ranks and not micro.count and total.count % (accumulation.count * ranks) == 0:
            ledger.put("train.micro_batch_size", total.count // (accumulation.count * ranks), accumulation)
        accumulation.settle(Fate.NEEDLESS, "zlaunch derives the accumulation from `train.batch_size`.")
    elif product:
        ledger.put("train.batch_size", product)
        for setting in (total, accumulation):
            setting.settle(Fate.CARRIED, f"train.batch_size: {formula}")
    else:
        advice = f"Set `train.batch_size`, which counts a step's rows over all GPUs, to {formula}."
        if unknown := [setting for setting in (total, accumulation) if setting.is_auto or setting.count]:
            for setting in unknown:
                setting.settle(Fate.LOST, f"The config leaves the whole batch open. {advice}")
        else:
            ledger.notes.append(advice)

    if micro.count:
        ledger.put("train.micro_batch_size", micro.count, micro)
    micro.settle(Fate.NEEDLESS, "zlaunch chooses what fits, and the result stays the same.")

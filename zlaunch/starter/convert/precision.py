"""DeepSpeed's `bf16` and `fp16` sections and accelerate's `mixed_precision`, as `train.precision`."""

from zlaunch.starter.convert.config import Fate
from zlaunch.starter.convert.ledger import Ledger, first_given

KEY = "train.precision"
MIXED = {"false": "fp32", "fp16": "fp16", "bf16": "bf16"}  # `no` is read as false
AUTOCAST = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}


def carry(ledger: Ledger) -> None:
    config, legacy = ledger.deepspeed, ledger.accelerate["fp16"]
    mixed = first_given(ledger.accelerate["deepspeed_config.mixed_precision"], ledger.accelerate["mixed_precision"])
    switches = {"bf16": first_given(config["bf16.enabled"], config["bfloat16.enabled"]), "fp16": config["fp16.enabled"]}
    on = [name for name, switch in switches.items() if switch.value is True]
    autocast = config["torch_autocast.enabled"], config["torch_autocast.dtype"]
    chosen = None

    if len(on) > 1:
        for switch in switches.values():
            switch.settle(Fate.LOST, f"bf16 and fp16 can't both be on. Choose one as `{KEY}`.")
    elif on:
        ledger.put(KEY, chosen := on[0], switches[on[0]])
    elif autocast[0].value is True and (chosen := AUTOCAST.get(autocast[1].word.removeprefix("torch."))):
        ledger.put(KEY, chosen, *autocast, change=f"`{KEY}: {chosen}` holds the weights in that type too.")
    elif chosen := MIXED.get(mixed.word):
        ledger.put(KEY, chosen, mixed)
    elif mixed.word == "fp8":
        ledger.put(KEY, chosen := "bf16", mixed, change="zlaunch has no fp8, so it becomes bf16.")
    elif legacy.value is True:
        ledger.put(KEY, chosen := "fp16", legacy)
    elif config and not config.under("amp") and all(s.value is False or s.written is None for s in switches.values()):
        ledger.assume(KEY, chosen := "fp32", "the config turns neither bf16 nor fp16 on. Remove it for half precision.")
    elif mixed.value is None and not any(switch.is_auto for switch in switches.values()):
        ledger.notes.append(f"No precision came over, so `{KEY}` is auto: bf16 where the GPUs have it.")

    for switch in (*switches.values(), legacy):
        if switch.value is False:
            switch.settle(Fate.NEEDLESS, "It is turned off.")
        elif switch.is_auto:
            why = f"`{KEY}` is {chosen}." if chosen else f"`{KEY}` is auto too: bf16 where the GPUs have it, else fp16."
            switch.settle(Fate.NEEDLESS, why)
        elif switch.value not in (None, True):
            switch.settle(Fate.LOST, "It is neither true nor false.")
    if chosen and MIXED.get(mixed.word) == chosen:
        mixed.settle(Fate.CARRIED, KEY)
    elif mixed.value is not None:
        mixed.settle(Fate.LOST, f"`{KEY}` is {chosen}, by another key." if chosen else f"`{KEY}` can't take it.")
    if chosen in ("bf16", "fp32"):
        config.set_aside(config.under("fp16"), Fate.NEEDLESS, "It is for fp16, which is off.")

"""Tiny GRPO jobs whose rewards record the completions, and TRL's trainer on those same completions."""

import json
from pathlib import Path

from tests.support import jobs, tiny

STOPS = [tiny.EOS, *range(100, 125)]  # With so many, completions end at all lengths, and some are cut off.
PROMPTS = [
    {"prompt": [{"role": "user", "content": row["prompt"] + "!" * number}], "kind": kind, "number": number}
    for number, (row, kind) in enumerate(
        zip(tiny.rows(6), ["plain", "tied", "partly", "unscored", "plain", "one scored"], strict=True)
    )
]
HELD_OUT = [row | {"number": 100 + row["number"]} for row in PROMPTS[:5]]
SETTINGS = {"generations": 4, "max_new_tokens": 9}
WEIGHTS = [1.0, 0.3]

REWARDS = '''
import json
from pathlib import Path


def odd(completion_ids, kind, **_):
    """It does not apply to some completions."""
    rewards = [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
    rewards = [0.1 if one == "tied" else reward for reward, one in zip(rewards, kind)]
    return [None if one != "plain" and one != "tied" and at % 4 != 1 or one == "unscored" else reward
            for at, (reward, one) in enumerate(zip(rewards, kind))]


def short(completion_ids, kind, **_):
    values = {"tied": lambda at, ids: 0.7, "plain": lambda at, ids: -len(ids) / 3,
              "partly": lambda at, ids: None if at % 4 == 0 else ids[0] / 100}
    return [values[one](at, ids) if one in values else None for at, (ids, one) in enumerate(zip(completion_ids, kind))]


def recorded(completion_ids, number, trainer_state, **_):
    name = f"{trainer_state.global_step}-{number[0]}.json"
    Path(__file__).with_name("completions").joinpath(name).write_text(json.dumps(completion_ids))
    return [None] * len(completion_ids)
'''


def save_model(folder, architecture="llama", **settings):
    tiny.save_model(folder, architecture, **settings)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    return folder


def write_spec(folder, model, ranks=2, rows=PROMPTS, grpo=None, train=None, **sections):
    """Three prompts a step, under the rewards of `REWARDS`. held.jsonl is there for `data.eval`."""
    (folder / "completions").mkdir(parents=True)
    tiny.save_rows(folder / "held.jsonl", HELD_OUT)
    file = folder / "scoring.py"
    file.write_text(REWARDS)
    rewards = [f"{file}:odd", {"function": f"{file}:short", "weight": WEIGHTS[1]}, f"{file}:recorded"]
    return jobs.write_spec(
        folder,
        model,
        tiny.save_rows(folder / "prompts.jsonl", rows),
        ranks,
        task="grpo",
        grpo={"rewards": rewards} | SETTINGS | (grpo or {}),
        train={"batch_size": 3, "steps": 4} | (train or {}),
        **sections,
    )


def completions(folder):
    """Each group's token ids, by the steps done and the row's number."""
    files = Path(folder, "completions").iterdir()
    return {tuple(map(int, file.stem.split("-"))): json.loads(file.read_text()) for file in files}


def trained_by_trl(folder, model, steps=4, **settings):
    """Replays the completions of the job in `folder`. TRL tokenizes the prompts and calls the rewards itself."""
    import trl

    from tests.support import trl_oracle

    recorded = completions(folder)
    functions = {}
    exec(REWARDS, functions)

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *_args, **_kwargs):
            groups = sorted(key for key in recorded if key[0] == self.state.global_step and key[1] < 100)
            return [ids for key in groups for ids in recorded[key]], None, None

    return trl_oracle.train(
        Replaying,
        trl.GRPOConfig,
        folder / "trl",
        model,
        PROMPTS,
        {"reward_funcs": [functions["odd"], functions["short"]], "processing_class": tiny.tokenizer()},
        per_device_train_batch_size=3 * SETTINGS["generations"],
        num_generations=SETTINGS["generations"],
        max_completion_length=SETTINGS["max_new_tokens"],
        reward_weights=WEIGHTS,
        shuffle_dataset=False,
        max_steps=steps,
        **settings,
    )

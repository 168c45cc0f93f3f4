import re
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zlaunch.errors import UsageError
from zlaunch.spec import SpecFile, explain, reference
from zlaunch.spec.explain import known_keys
from zlaunch.spec.reference import described

REPOSITORY = Path(__file__).parents[2]
LEAST = "task: sft\nmodel: some/model\ndata: rows.jsonl\noutput: out\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").touch()

    def load(text, *overrides, encoding="utf-8"):
        Path("spec.yaml").write_bytes(text.encode(encoding))
        return SpecFile(Path("spec.yaml"), overrides).spec

    return load


def refusal(load, *arguments):
    with pytest.raises(UsageError) as caught:
        load(*arguments)
    assert caught.value.exit_status == 2
    return str(caught.value)


def test_defaults_depend_on_the_method(load):
    full, lora = load(LEAST), load(LEAST + "lora: {rank: 4}")

    assert (full.lora, full.train.learning_rate, full.train.epochs, full.train.batch_size) == (None, 1e-5, 1, 16)
    assert (lora.lora.alpha, lora.lora.targets, lora.train.learning_rate) == (8, ["all-linear"], 2e-4)
    assert (full.model.path, full.data.path) == ("some/model", ["rows.jsonl"])


def test_numbers_are_read_as_people_write_them(load):
    train = load(
        LEAST + "train: {learning_rate: 2e-4, steps: 1e3, seed: 010, warmup_steps: 1_0, weight_decay: .1}"
    ).train

    assert (train.learning_rate, train.steps, train.seed, train.warmup_steps, train.weight_decay) == (
        2e-4,
        1000,
        10,
        10,
        0.1,
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows_is_the_same_spec(load, encoding):
    assert load(LEAST.replace("\n", "\r\n"), encoding=encoding) == load(LEAST)


@pytest.mark.parametrize(
    "plain",
    [
        "train: {learning_rate: <0.0002>, epochs: <2>, weight_decay: <1e-2>, micro_batch_size: <3>, packing: <false>}",
        "lora: {rank: <8>}\nexport: {merge: <True>}\ncheckpoint: {every: <500>}\ndata: {path: rows.jsonl, eval: <0.1>}",
        "zero: {resident: <0.5>, deepspeed: {sub_group_size: <1e6>}}",
        "task: diffusion\ntrain: {learning_rate: {unet: <1e-4>}}",
        "model: {path: a/b, processor: {max_pixels: <200704>, do_resize: <false>}}",
    ],
)
def test_quoted_numbers_and_booleans_are_read(load, plain):
    text = plain + "".join(f"\n{line}" for line in LEAST.splitlines() if line.split()[0] not in plain)

    assert load(re.sub("[<>]", '"', text)) == load(re.sub("[<>]", "", text))


def test_quoted_text_stays_text_where_the_key_takes_text(load):
    Path("0.5").touch()
    spec = load(LEAST, 'output="2024"', 'model.revision="1.0"', 'eval.prompts=["yes", "7"]', 'data.eval="0.5"')

    assert (spec.output, spec.model.revision, spec.eval.prompts, spec.data.eval) == ("2024", "1.0", ["yes", "7"], "0.5")


@pytest.mark.parametrize("space", ["\u00a0", "\u3000", "\u200b"])
@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("task:_sft\nmodel: a/b\n", 1),
        ("task: sft\nmodel:_a/b\noutput: out\n", 2),
        (LEAST + "train:\n__steps: 5\n", 6),
        (LEAST + "train:\n  steps:_5\n", 6),
        (LEAST + "train: {steps: 5,_seed: 1}\n", 5),
        (LEAST + "eval:\n  prompts:\n    -_Hello\n", 7),
        (LEAST.replace("out\n", "out_\r\n"), 4),
        (LEAST.replace("out\n", "out_# a comment\n"), 4),
    ],
)
def test_an_invisible_space_is_named_with_its_line(load, text, line, space):
    message = refusal(load, text.replace("_", space))

    assert message.startswith(f"spec.yaml:{line}: this line has an invisible character")
    assert f"U+{ord(space):04X}" in message


def test_prompts_and_comments_keep_their_no_break_spaces(load):
    prompts = "eval:  # a:_b_\n  prompts:\n  - Oui,_pourquoi_?\n  - '_a:_'\n  - |\n    _b:_c\n".replace("_", "\u00a0")

    assert load(LEAST + prompts).eval.prompts == yaml.safe_load(prompts)["eval"]["prompts"]


def test_a_byte_that_is_not_utf_8_is_named_with_its_line(load):
    with pytest.raises(UsageError, match=r"spec\.yaml:5: can't be read as text"):
        load(LEAST + "# café\n", encoding="cp1252")


def test_an_override_replaces_the_files_other_way_to_say_it(load):
    steps, epochs = LEAST + "train: {steps: 5}", LEAST + "train: {epochs: 2}"
    drawn = "task: diffusion\nmodel: a/b\noutput: out\ndata: {path: rows.jsonl, prior: {prompt: a dog, %s}}"

    assert load(epochs, "train.steps=11") == load(steps, "train.steps=11")
    assert load(steps, "train.epochs=3") == load(epochs, "train.epochs=3")
    assert load(epochs, "train.steps=null") == load(epochs)
    assert load(drawn % "count: 9", "data.prior.path=a/dogs") == load(drawn % "path: a/dogs")
    assert load(drawn % "path: a/dogs", "data.prior.count=9") == load(drawn % "count: 9")
    assert "both set the length" in refusal(load, epochs, "train.steps=11", "train.epochs=3")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{path: a/b, limit: 0}", "`data.path.1.limit` must be a whole number (at least 1), not 0."),
        ("{path: a/b, type: alpaca}", "`data.path.1.type` is not a key. The keys of a dataset are: path, split,"),
        ("{path: a/b, columns: {q: question}}", "`data.path.1.columns` maps each of your columns to one of text,"),
        ("{split: test}", "`data.path.1.path` is missing. Add it."),
    ],
)
def test_a_wrong_entry_among_the_datasets_is_named_with_its_line(load, entry, message):
    text = refusal(load, f"task: sft\nmodel: a/b\noutput: out\ndata:\n  path:\n  - rows.jsonl\n  - {entry}\n")

    assert text.startswith(f"spec.yaml:7: {message}")
    assert "\n" not in text


@pytest.mark.parametrize(
    ("task", "entry", "message"),
    [
        ("diffusion", "{prompt: a fox, size: 832}", "`eval.prompts.1.size` must be a width and a height, such as"),
        ("diffusion", "{negative: blurry}", "`eval.prompts.1.prompt` is missing. Add it."),
        ("sft", "{prompt: a fox, size: 8x8}", "under `task: sft`, each of `eval.prompts` is plain text."),
    ],
)
def test_a_wrong_entry_among_the_prompts_is_named(load, task, entry, message):
    assert message in refusal(load, LEAST.replace("sft", task) + f"eval:\n  prompts:\n  - a cat\n  - {entry}\n")


def test_overrides(load):
    spec = load(
        LEAST + "train: {epochs: 2}\nzero: {deepspeed: {zero_optimization: {sub_group_size: 5}}}",
        "train.epochs=null", "train.steps=7", "train.learning_rate=3e-5", "model.revision=v2", "model=other/model",
        "lora.targets=q_proj,v_proj", "eval.prompts=Why: is #1 = 1?", "output=2024-01-01", "data.columns={q: text}",
        "zero.deepspeed.sub_group_size=1e6",
    )  # fmt: skip

    assert (spec.train.epochs, spec.train.steps, spec.train.learning_rate) == (None, 7, 3e-5)
    assert (spec.model.path, spec.model.revision, spec.output) == ("other/model", "v2", "2024-01-01")
    assert (spec.lora.targets, spec.eval.prompts) == (["q_proj", "v_proj"], ["Why: is #1 = 1?"])
    assert (spec.data.columns, spec.zero.deepspeed.zero_optimization.sub_group_size) == ({"q": "text"}, 10**6)
    assert load(LEAST + "lora: {}", "lora=null").lora is None


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("report_to: all", 'must be none, or any of tensorboard, wandb, mlflow, trackio, not "all".'),
        ("report_to: [none, wandb]", "`report_to` must be none, or any of"),
        ("trian: {}", ":5: `trian` is not a key. Did you mean `train`?"),
        ("train:\n  Epochs: 2", ":6: `train.Epochs` is not a key. Did you mean `train.epochs`?"),
        ("learning_rate: 1", ":5: `learning_rate` is not a key. Did you mean `train.learning_rate`?"),
        ("--lora-r: 8", "Did you mean `lora.rank`?"),
        ("per_device_train_batch_size: 8", "Did you mean `train.batch_size`? It counts a step's rows over all GPUs"),
        ("checkpoint: {every: soon}", "a time such as 90s"),
        ("eval: {every: soon}", "epoch, 0.5 epochs, or auto"),
        ("train: {betas: 0.9}", "`train.betas` must be two numbers"),
        ("hub: {private: false}", "`hub.repo` is missing. Add it."),
        ("distill: {kl: reverse}", "`distill.teacher` is missing. Add it."),
        ("hub: {repo: a/b, token: x}", "Set HF_TOKEN"),
        ("options: {a: 1}", "`options` is for your own code"),
        ("load_in_4bit: true", "Did you mean `model.quantize`?"),
        ("export: {colour:}", "The keys here are: select, merge, comfyui, dtype."),
        ("train.epochs: 2", "indent `epochs:` under `train:`"),
        ("train:\n  seed: 1\n  seed: 2", ":7: `train.seed` is repeated from spec.yaml:6"),
        ("train:\n  epochs: 1\n  steps: 2", ":7: `train.steps` and `train.epochs` both"),
        ("export: {merge: true}", ":5: `export.merge` needs a LoRA"),
        ("lora:", "Write `lora: {}`"),
        ("train: {batch_size: 2.5}", "`train.batch_size` must be a whole number (at least 1), not 2.5."),
        ("train: {batch_size: true}", "must be a whole number"),
        ("train: {micro_batch_size: 0}", "must be auto or a whole number (at least 1), not 0."),
        ("train: {learning_rate: '0,1'}", 'must be a number (above 0), not "0,1".'),
        ("train: {learning_rate: 1e999}", "must be a number"),
        ("train: {precision: BF16}", 'must be one of auto, bf16, fp16, fp32, not "BF16".'),
        ("zero: {stage: 0}", "`zero.stage` must be"),
        ("zero: {stage: 2, offload: all}", "stage 2 can offload only the optimizer"),
        ("zero: {stage: 1, resident: false}", "stage 1 keeps all weights whole"),
        ("zero: {offload: all, resident: true}", "moves the weights off the GPUs"),
        ("zero: {stage: 1, deepspeed: {overlap_comm: true}}", "can lose gradients"),
        ("zero: {resident: 50}", "`zero.resident` must be"),
        ("train: {sample_packing: true}", "Did you mean `train.packing`?"),
        ("eval:\n  prompts:\n  - Say: hi", "put it in quotes"),
        ("zero:\n  deepspeed:\n    gradient_clipping: 2", ":7: `zero.deepspeed.gradient_clipping` can't be set here"),
        ("zero: {deepspeed: {bf16: {enabled: true}}}", "can't be set here, since zlaunch derives it"),
        ("zero: {deepspeed: {optimizer: {}}}", "Did you mean `train.optimizer`?"),
        ("zero: {deepspeed: {zero_optimization: {stage: 2}}}", "Did you mean `zero.stage`?"),
        ("zero: {deepspeed: {zero_optimization: {offload_param: {}}}}", "Did you mean `zero.offload`?"),
        ("zero: {deepspeed: {stage3_prefetch_bucket_size: auto}}", "must be a whole number"),
        ("train:\n\tseed: 1", ":6: this is not valid YAML"),
        ("train: !!python/object/apply:os.getcwd []", "tags such as"),
        ("a: " + "[" * 5000, "nests deeper than 12"),
        ("a: &a [*a]", "12 levels deep"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "at most 10,000 values",
        ),
        ("#" * 100_000, "at most 100 kB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_spec_is_refused_with_line_and_fix(load, more, message):
    """This includes a DeepSpeed setting that would conflict with the spec."""
    text = refusal(load, LEAST + more)
    assert text.startswith("spec.yaml")
    assert message in text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.lr=1"], "override train.lr=1: `train.lr` is not a key. Did you mean `train.learning_rate`?"),
        (["train.seed"], "write it as key.path=value"),
        (["train.seed=1", "train.seed=2"], "overridden twice"),
        (["output.x=1"], "`output` holds a value"),
        (["data=gone.jsonl"], "there is no data file or folder gone.jsonl"),
        (["data=gone/*.csv"], "there is no data file or folder gone/*.csv"),
        (["data.eval=test"], "there is no validation file test"),
        (["data.eval=./rows.jsonl"], "in both `data.path` and `data.eval`"),
        (["data.split=test"], "is for hub datasets and folders"),
        (["data.columns={a: answer}"], "maps each of your columns to one of text"),
        (["model=./gone"], "there is no model folder ./gone"),
        (["model=."], "has no config.json"),
        (["model.chat_template=vicuna"], "takes a name"),
        (["output=."], "`output` holds rows.jsonl"),
    ],
)
def test_a_wrong_override_or_a_missing_file_is_refused(load, overrides, message):
    assert message in refusal(load, LEAST, *overrides)


SECTIONS = {"grpo": "grpo:\n  rewards:\n    - length\n", "distill": "distill: {teacher: some/teacher}\n"}


@pytest.mark.parametrize(
    ("task", "override", "advice"),
    [
        ("grpo", "beta=0.04", "Did you mean `grpo.beta`?"),
        ("kto", "beta=0.04", "Did you mean `train.beta`?"),
        ("grpo", "train.beta=0.04", "has no meaning for `task: grpo`. Did you mean `grpo.beta`?"),
        ("grpo", "train.loss=dapo", "has no meaning for `task: grpo`. Did you mean `grpo.loss`?"),
        ("grpo", "epsilon=0.2", "so nothing is clipped."),
        ("grpo", "train.epsilon=0.2", "so nothing is clipped."),
        ("grpo", "grpo.rewards={function: length, wieght: 2}", "The keys of a reward are: function, "),
        ("grpo", "grpo.rewards=lenght", "lenght is no built-in reward"),
        ("distill", "temperature=2", "Did you mean `distill.temperature`?"),
        ("distill", "train.max_new_tokens=9", "Did you mean `distill.max_new_tokens`?"),
        ("distill", "distill.alpha=0.5", "Did you mean `distill.kl_weight`"),
        ("kto", "kto.beta=0.1", "Its settings go under `train`"),
        ("dpo", "train.loss=kto", "write `task: kto`."),
        ("dpo", "task=ORPO", "write dpo and set `train.loss: orpo`."),
        ("dpo", "task=rm", "Did you mean reward?"),
    ],
)
def test_advice_goes_by_the_task(load, task, override, advice):
    text = refusal(load, LEAST.replace("sft", task) + SECTIONS.get(task, ""), override)
    assert text.startswith(f"override {override}: ")
    assert advice in text


def test_every_problem_is_listed_at_once_in_the_files_order(load):
    assert refusal(load, "task: sft\nbase_model: a/b\ndata: rows.jsonl\noutput_dir: o\n").splitlines() == [
        "spec.yaml:2: `base_model` is not a key. Did you mean `model`?",
        "spec.yaml:4: `output_dir` is not a key. Did you mean `output`?",
        "spec.yaml: `model` is missing. Add it: a spec needs task, model, data and output.",
        "spec.yaml: `output` is missing. Add it: a spec needs task, model, data and output.",
    ]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "rank", "a.b", ""]), inner),
    max_leaves=4,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=500)
@given(st.sampled_from(sorted(known_keys())), values)
def test_any_value_of_any_key_is_taken_or_refused_with_its_place(load, key, value):
    text = yaml.safe_dump([value], default_flow_style=True, width=9999).strip()[1:-1]
    try:
        load(LEAST, f"{key}={text}")
    except UsageError as error:
        assert str(error).startswith(("override", "spec.yaml"))


def test_advice_names_only_keys_that_exist():
    named = {key for advice in explain.ADVICE.values() for key in re.findall(r"Did you mean `(.+?)`", advice)}
    assert named <= known_keys().keys()


@pytest.mark.parametrize(
    ("written", "trackers"),
    [
        *((none, []) for none in ("none", "None", '"NONE"', "[none]", "null", "Null", "", "[]", "false", "no")),
        ("TensorBoard", ["tensorboard"]),
        ("TensorBoard, tensorboard", ["tensorboard"]),
        ("[TENSORBOARD]", ["tensorboard"]),
    ],
)
def test_trackers_are_read_as_other_tools_read_them(load, written, trackers):
    assert load(f"{LEAST}report_to: {written}").report_to == trackers


def test_the_reference_is_what_the_schema_generates():
    page = (REPOSITORY / "docs/spec.md").read_text()
    assert reference.refreshed(page) == page, "run: make reference"
    assert reference.refreshed(page.replace("| `lora.rank` | 16 |", "| `lora.rank` | 8 |")) == page
    assert "| `lora.rank` | 16 |" in page


@pytest.mark.parametrize("key", ["lora.rank", "train.epochs", "train.learning_rate", "train.beta", "lora.targets"])
def test_a_default_that_the_reference_gives_in_words_is_the_loaders(load, key):
    section, name = key.split(".")
    spec = load(LEAST + "lora: {}", f"task={'dpo' if name == 'beta' else 'sft'}")
    assert (
        load(LEAST + "lora: {}", f"task={spec.task}", f"{key}={described()[key].default.strip('`')}").model_dump()[
            section
        ]
        == spec.model_dump()[section]
    )


def test_the_reference_lists_every_key():
    page = (REPOSITORY / "docs/spec.md").read_text()
    sections = {key.rpartition(".")[0] for key in known_keys()}
    leaves = {re.sub(r"zero\.deepspeed\.(zero_optimization\.)?", "", key) for key in known_keys().keys() - sections}
    assert {key for key in leaves if f"`{key}`" not in page} == set()


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_spec_is_valid(path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    assert SpecFile(path).spec.output.startswith("runs/")

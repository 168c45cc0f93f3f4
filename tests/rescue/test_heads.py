"""Other tools' ZeRO checkpoints of classifiers and encoder-decoders. The shards are imitated."""

import peft
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from tests.support import heads, tiny
from tests.support.rescue import exported, options_asked_for, save_shards
from tests.support.sweeps import crossed, each


def trained(tmp_path, name, has_lora=False):
    """The base's folder, the model after a step, its Auto class and its rows."""
    base = heads.save_base(tmp_path / "base", name)
    classifies = heads.BASES[name][1] != "Seq2SeqLM"
    rows = heads.labelled(3) if classifies else tiny.rows(3)
    lora = {"task_type": "SEQ_CLS" if classifies else "SEQ_2_SEQ_LM"} if has_lora else None
    auto = AutoModelForSequenceClassification if classifies else AutoModelForSeq2SeqLM
    return base, heads.train(base, [rows], lora).model, auto, rows


@pytest.mark.parametrize(
    ("name", "has_config"),
    crossed(
        ["distilbert", "llama", "t5", "flan-t5", "bart"],
        [True, False],
        always=[("distilbert", False), ("llama", True), ("t5", True), ("flan-t5", False), ("bart", True)],
    ),
)
def test_a_whole_model_loads_with_its_own_config_or_its_bases(tmp_path, name, has_config):
    base, model, auto, rows = trained(tmp_path, name)
    save_shards(folder := tmp_path / "checkpoint-5", model)
    if has_config:  # It still names the base's class.
        model.config.save_pretrained(folder)
    assert bool(options_asked_for(folder)) != has_config

    rescued, report = auto.from_pretrained(exported(folder, tmp_path / "out", base=base), output_loading_info=True)
    assert not report["missing_keys"]
    assert rescued.config.architectures == [type(model).__name__]
    assert not has_config or rescued.config.id2label == model.config.id2label
    heads.assert_same_logits(rescued, model, base, rows, 1e-6)


@pytest.mark.parametrize("name", each(["distilbert", "roberta", "flan-t5", "bart"], always=["distilbert", "bart"]))
def test_a_lora_loads_and_merges(tmp_path, name):
    base, model, auto, rows = trained(tmp_path, name, has_lora=True)
    save_shards(folder := tmp_path / "checkpoint-5", model)
    model.peft_config["default"].save_pretrained(folder)

    stock = auto.from_pretrained(base, num_labels=3)
    heads.assert_same_logits(peft.PeftModel.from_pretrained(stock, exported(folder, tmp_path / "a")), model, base, rows)
    heads.assert_same_logits(auto.from_pretrained(exported(folder, tmp_path / "m", merge=True)), model, base, rows)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_a_lora_on_the_tied_head_of_t5_merges_and_keeps_its_scaling(tmp_path):
    base = heads.save_base(tmp_path / "base", "t5")
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(base), config).eval()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    merged = AutoModelForSeq2SeqLM.from_pretrained(exported(tmp_path / "adapter", tmp_path / "m", merge=True))
    heads.assert_same_logits(merged, model, base, tiny.rows(2))

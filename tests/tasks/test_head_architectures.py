"""Every classifier and encoder-decoder that transformers has: a padded batch gives each row what it gets alone."""

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from zlaunch.rehearse.language import CannotShrink, shrunk
from zlaunch.tasks.base import CPU
from zlaunch.tasks.language.classify import SEES_PADDING, class_logits
from zlaunch.tasks.language.kinds import CLASSIFIER, SEQ2SEQ, UNUSUAL_DECODERS
from zlaunch.tasks.language.seq2seq import Seq2SeqLosses

pytestmark = pytest.mark.sweep

ROWS = [list(range(10, 33)), [7, 8, 9, 10, 11]]
PAD, EOS = 1, 2


def miniature(folder, architecture, kind, trial):
    try:
        config = transformers.CONFIG_MAPPING[architecture]()
        if kind is SEQ2SEQ and (not config.is_encoder_decoder or architecture in UNUSUAL_DECODERS):
            pytest.skip("it does not train as an encoder-decoder")
        tokens = {"vocab_size": 300, "pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": 0}
        config.get_text_config().update(tokens | {"decoder_vocab_size": 300})
        return shrunk(config, folder, trial, kind=kind)
    except (CannotShrink, ImportError, ValueError) as error:
        pytest.skip(str(error)[:100])


@pytest.mark.parametrize("architecture", modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES)
@torch.no_grad()
def test_padding_changes_only_the_classifiers_that_are_known_to_see_it(tmp_path, architecture):
    rows = [[*row, EOS] for row in ROWS]
    model = miniature(tmp_path, architecture, CLASSIFIER, lambda model: model(input_ids=torch.tensor(rows[1:])))
    for weight in model.parameters():  # At their usual size, the weights hide a leak.
        weight += torch.randn_like(weight) * 0.1
    alone = model(input_ids=torch.tensor(rows[1:])).logits

    batch = rows[1:] * 2 if architecture in SEES_PADDING else rows
    torch.testing.assert_close(class_logits(model, {"tokens": batch}, CPU)[1:], alone, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
@torch.no_grad()
def test_an_encoder_decoders_token_losses_are_its_own(tmp_path, architecture):
    pairs = [(ROWS[0], [*ROWS[1], EOS]), (ROWS[1], [*ROWS[0], EOS])]

    def stock_losses(model):
        return [model(input_ids=torch.tensor([source]), labels=torch.tensor([target])).loss for source, target in pairs]

    model = miniature(tmp_path, architecture, SEQ2SEQ, stock_losses)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.1
    trained = [[False] * len(source) + [True] * len(target) for source, target in pairs]
    losses = Seq2SeqLosses(model, EOS)([source + target for source, target in pairs], trained, CPU)

    means = [part.mean() for part in losses.split([len(target) for _, target in pairs])]
    torch.testing.assert_close(means, stock_losses(model), atol=1e-5, rtol=1e-5)

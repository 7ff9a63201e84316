"""A model loads whole on every rank, whatever the launcher exports."""

import io

import pytest
import sentencepiece
import torch
from transformers import AutoModelForTokenClassification

from ner_trainer import InputError, Tagger
from ner_trainer.tasks.ner.task import NerTask
from tests.support.models import save_tiny_model
from tests.support.ranks import outcomes_on, torch_variables, train_on, train_with
from tests.support.sample import sample_rows
from tests.support.weights import PLAIN_SGD, assert_same_training

pytestmark = pytest.mark.floors

FSDP_DEFAULTS = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}


def under_fsdp(*place):
    return torch_variables(*place) | FSDP_DEFAULTS


def load_as_a_task_of_ones_own_would():
    build = NerTask.build_model

    def patched(task, *, pretrained=True):
        if not pretrained:
            return build(task, pretrained=False)
        return AutoModelForTokenClassification.from_pretrained(task.base_model, config=task.model_config)

    NerTask.build_model = patched


@pytest.mark.distributed
@pytest.mark.parametrize("prepare", [None, load_as_a_task_of_ones_own_would])
def test_a_new_head_is_there_on_every_rank(options, tiny_model, tmp_path, prepare):
    options |= PLAIN_SGD | {"model_name_or_path": tiny_model(head=False)}
    start, expected = (
        train_on(1, options | {"output_dir": tmp_path / str(rate), "learning_rate": rate}) for rate in (1e-9, 0.3)
    )
    found = train_on(2, options, prepare, variables=under_fsdp)
    assert_same_training(found.model_dir, expected.model_dir, start.model_dir)


def train_and_tag(options, model, text):
    train_with(options)
    return Tagger.from_pretrained(model)(text)


@pytest.mark.distributed
def test_a_script_tags_alike_on_every_rank_afterwards(options, trained_model):
    first, second = outcomes_on(2, train_and_tag, options, trained_model, "Mara Quillon left.", variables=under_fsdp)
    assert first == second != []


def test_a_model_without_its_values_is_refused(options, monkeypatch):
    build = NerTask.build_model
    monkeypatch.setattr(NerTask, "build_model", lambda task, **how: build(task, **how).to(torch.device("meta")))
    with pytest.raises(InputError, match="loaded without the values of bert"):
        train_on(1, options)


def test_a_tokenizer_of_one_sentencepiece_file_loads(options, tmp_path):
    folder, model = save_tiny_model("t5", tmp_path / "t5"), io.BytesIO()
    for path in folder.glob("tokenizer*"):
        path.unlink()
    sentences = iter(" ".join(words) for words, _ in sample_rows("train"))
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, vocab_size=150, **ids)
    (folder / "spiece.model").write_bytes(model.getvalue())
    assert (
        train_on(1, options | {"model_name_or_path": folder, "max_train_steps": 1}).model_dir / "tokenizer.json"
    ).exists()

import numpy as np
import pytest
import transformers

from ner_trainer import InputError, Tagger, TrainConfig, encode, evaluate, read_corpus, score
from ner_trainer.tasks.ner.task import NerTask
from tests.support.sample import LABELS, SAMPLE, sample_rows

ADA = {"tokens": ["Ada", "Lovelace", "left", "Oslo", "."], "ner_tags": ["B-PER", "I-PER", "O", "B-LOC", "O"]}


@pytest.fixture
def tokenizer(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model())


def tags_in(encoded):
    names = encoded.features["labels"].feature.names
    return [[names[label] for label in row if label != -100] for row in encoded["labels"]]


@pytest.mark.floors
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_the_windows_and_labels_are_those_that_train_learns(tiny_model, train_file, family):
    config = TrainConfig(model_name_or_path=tiny_model(family), max_length=16)
    trained_on = NerTask(config, {"train": read_corpus(train_file)}).labelled["train"].windows[:].to_pydict()
    encoded = encode(train_file, transformers.AutoTokenizer.from_pretrained(tiny_model(family)), max_length=16)
    assert encoded.column_names == ["input_ids", "attention_mask", "labels"]
    assert len(encoded) > 33
    assert list(encoded["input_ids"]) == trained_on["input_ids"]
    for labels, starts, targets in zip(
        encoded["labels"], trained_on["word_starts"], trained_on["targets"], strict=True
    ):
        assert {at: label for at, label in enumerate(labels) if label != -100} == dict(
            zip(starts, targets, strict=True)
        )


def test_every_word_of_a_long_sentence_is_labelled_once(tokenizer):
    long = {name: cells * 200 for name, cells in ADA.items()}
    encoded = encode([long], tokenizer, max_length=32)
    assert max(map(len, encoded["input_ids"])) == 32
    assert [tag for window in tags_in(encoded) for tag in window] == long["ner_tags"]


def test_raw_text_is_labelled_at_each_words_first_subword(tokenizer):
    [row] = encoded = encode([{"text": "Zyx left Qoph.", "entities": [[0, 3, "PER"], [9, 13, "LOC"]]}], tokenizer)
    pieces = tokenizer.convert_ids_to_tokens(row["input_ids"])
    assert [piece[0] for piece, label in zip(pieces, row["labels"], strict=True) if label != -100] == list("ZlQ.")
    assert tags_in(encoded) == [["B-PER", "O", "B-LOC", "O"]]


def test_unknown_words_are_not_learnt_and_a_window_of_them_is_dropped(tokenizer):
    rows = [ADA, ADA | {"ner_tags": ["B-PER", "I-PER", "O", "?", "O"]}, {"tokens": ["Oslo"], "ner_tags": ["?"]}]
    assert tags_in(encode(rows, tokenizer)) == [ADA["ner_tags"], ["B-PER", "I-PER", "O", "O"]]


def test_where_a_type_is_unknown_only_the_entities_are_learnt(tokenizer, caplog):
    people_only = {"tokens": ["Mira", "left", "Rome"], "ner_tags": ["B-PER", "O", "O"], "unlabelled_types": ["LOC"]}
    assert tags_in(encode([ADA, people_only], tokenizer)) == [ADA["ner_tags"], ["B-PER"]]
    assert "not labelled for LOC" in caplog.text
    with pytest.raises(InputError, match="entities everywhere"):
        encode([people_only], tokenizer)


def test_splits_share_their_labels_and_separate_calls_that_do_not_are_warned_of(tokenizer, caplog):
    people = [{"tokens": ["Mira", "left"], "ner_tags": ["B-PER", "O"]}]
    splits = encode({"train": [ADA], "test": people}, tokenizer)
    assert splits["train"].features == splits["test"].features
    labels = splits["train"].features["labels"].feature.names
    assert encode(people, tokenizer, labels=labels)[:] == splits["test"][:]
    assert "THE SAME ID" not in caplog.text
    encode(people, tokenizer)
    assert "THE SAME ID" in caplog.text


def test_a_trained_models_config_gives_its_labels(tokenizer, trained_model):
    encoded = encode([ADA], tokenizer, config=transformers.AutoConfig.from_pretrained(trained_model))
    assert encoded.features["labels"].feature.names == LABELS


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"labels": ["O", "B-PER", "I-PER"]}, "has LOC, which the labels lack"),
        ({"labels": ["O", "S-PER", "B-LOC", "I-LOC"]}, "must be a list of O"),
        ({"labels": "O,B-PER"}, "must be a list of O"),
        ({"truncation": True}, "truncation"),
        ({"tokenizer": "bert-base-cased"}, "cannot be a str"),
    ],
)
def test_wrong_arguments_are_refused(tokenizer, keywords, message):
    with pytest.raises(InputError, match=message):
        encode([ADA], **{"tokenizer": tokenizer} | keywords)


def test_the_tokenizer_is_left_as_it_was(tokenizer):
    before = tokenizer("Ada [SEP] left", truncation=True, max_length=6), tokenizer.backend_tokenizer.to_str()
    encode([ADA], tokenizer)
    assert tokenizer.backend_tokenizer.to_str() == before[1]
    assert tokenizer("Ada [SEP] left", truncation=True, max_length=6) == before[0]


@pytest.mark.floors
def test_transformers_trainer_learns_from_it(tiny_model, tokenizer, tmp_path):
    windows = encode(SAMPLE / "train.csv", tokenizer)
    model = transformers.AutoModelForTokenClassification.from_pretrained(tiny_model())
    tagger = Tagger.from_model(model, tokenizer)
    arguments = transformers.TrainingArguments(
        tmp_path, learning_rate=1e-2, num_train_epochs=4, save_strategy="no", report_to=[], use_cpu=True
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    trainer = transformers.Trainer(model, arguments, collator, train_dataset=windows)
    trainer.train()
    assert evaluate(tagger, SAMPLE / "train.csv")["f1"] > 0.8
    logits, ids, _ = trainer.predict(windows)
    scores = score(ids, np.argmax(logits, -1), label_names=LABELS)
    assert scores["f1"] > 0.7
    assert scores["support"] == sum(tag[0] == "B" for _, tags in sample_rows("train") for tag in tags)

import json
from itertools import groupby

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer import InputError, Tagger, TrainConfig, read_corpus, train
from ner_trainer.data.splits import hold_out
from ner_trainer.runtime.pretrained import load_tokenizer
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.splitting import MAX_ABBREVIATION_LETTERS, Passage, SplittingRule
from ner_trainer.tasks.ner.tag_decoding import TagCodec
from ner_trainer.tasks.ner.windows import Subwords, Windower, add_context
from tests.support.sample import LABELS, sample_rows


def corpus_of(sentences, documents):
    tags = [["O"] * len(words) for words in sentences]
    return read_corpus(Dataset.from_dict({"tokens": sentences, "ner_tags": tags, "document_id": documents}))


def in_one_document(sentences):
    return [Passage.of_words(words, follows=number > 0) for number, words in enumerate(sentences)]


@settings(derandomize=True, database=None)
@given(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=6), max_size=4), st.integers(0, 9))
def test_a_sentence_is_surrounded_by_its_own_document(documents, context):
    sentences, expected = [], []
    for number, lengths in enumerate(documents):
        ids = [100 * number + place for place in range(sum(lengths))]
        for end, length in zip(np.cumsum(lengths), lengths, strict=True):
            start = end - length
            sentences.append(Subwords(ids[start:end], [0], start > 0))
            expected.append((ids[max(0, start - context) : start], sentences[-1], ids[end : end + context]))
    assert list(add_context(sentences, context)) == expected


@pytest.mark.floors
@pytest.mark.parametrize("family", ["bert", "roberta", "t5"])
def test_a_window_is_the_running_text_and_owns_only_its_sentence(tiny_model, family):
    tokenizer = load_tokenizer(tiny_model(family))
    windows = Windower(tokenizer, 64, 30)(in_one_document([["Mara", "left"], ["the", "mill"], ["then"]]))
    running = tokenizer("Mara left the mill then")
    starts = [running.char_to_token(start) for start in (0, 5, 10, 14, 19)]
    assert [(window.input_ids, window.word_starts) for [window] in windows] == [
        (running["input_ids"], owned) for owned in (starts[:2], starts[2:4], starts[4:])
    ]


def test_context_takes_only_the_room_that_is_left(tiny_model):
    tokenizer = load_tokenizer(tiny_model())
    sentences = [list("abcdef"), list("XY"), list("ghijklmnop"), list("Z")]
    windows = Windower(tokenizer, 10, 64)(in_one_document(sentences))
    shown = [["".join(tokenizer.convert_ids_to_tokens(w.input_ids[1:-1])) for w in its] for its in windows]
    assert shown == [["abcdefXY"], ["defXYghi"], ["ghijklmn", "ijklmnop"], ["jklmnopZ"]]


@pytest.mark.floors
def test_context_crosses_the_encoders_batches_but_no_document_and_no_gap(tiny_model):
    tokenizer = load_tokenizer(tiny_model())
    corpus = corpus_of([[f"{number:04}"] for number in range(1400)], [number // 700 for number in range(1400)])
    for part in (corpus, *hold_out(corpus, TrainConfig()).values()):
        numbers = [int(words[0]) for words in part[:]["tokens"]]
        runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda it: (it[1] - it[0], it[1] // 700))]
        expected = [[n for n in run if abs(n - own) <= 2] for run in runs for own in run]
        examples = NerExamples("a", part, SplittingRule(), Windower(tokenizer, 64, 8), TagCodec(LABELS))
        windows = examples.windows[:]["input_ids"].to_pylist()
        assert [list(map(int, tokenizer.decode(ids[1:-1]).split())) for ids in windows] == expected


def test_context_is_saved_used_again_and_guards_a_resume(options, tmp_path, caplog):
    rows = [(words, tags) for words, tags in sample_rows("train") if words[-1] == "." and words[0].istitle()]
    rows = [(words, tags) for words, tags in rows if len(words[-2]) > MAX_ABBREVIATION_LETTERS][:12]

    def write(per_document=None):
        records = [{"tokens": words, "ner_tags": tags} for words, tags in rows]
        if per_document:
            records = [record | {"doc_id": number // per_document} for number, record in enumerate(records)]
        options["train_file"] = tmp_path / f"{per_document}.jsonl"
        options["train_file"].write_text("\n".join(map(json.dumps, records)))

    write()
    model = train(TrainConfig(**options, context=16)).model_dir
    assert "marks no documents" in caplog.text
    predictor = Predictor(str(model), mixed_precision="no")
    _, predictions = predictor.predict(read_corpus(options["train_file"]))
    evaluated = np.concatenate(predictions)
    apart = predictor.windower(Passage.of_words(words) for words, _ in rows)
    alone = np.concatenate([found.scores for _, found in predictor.decode(apart)])
    assert not np.allclose(evaluated, alone, atol=1e-4)

    seen, join = [], predictor.codec._join
    predictor.codec._join = lambda windows, scores: seen.extend(scores) or join(windows, scores)
    text = " ".join(word for words, _ in rows for word in words)
    Tagger(predictor)([text, text])
    assert np.allclose(np.concatenate(seen), np.tile(evaluated, (2, 1)), atol=1e-5)

    plain = {"output_dir": tmp_path / "plain"}
    train(TrainConfig(**options | plain))
    write(4)
    train(TrainConfig(**options | plain))
    with pytest.raises(InputError, match=r"another run.*data"):
        train(TrainConfig(**options, context=16))

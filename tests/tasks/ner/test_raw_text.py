"""What is scored is what ships: every command that scores raw text agrees with `predict` and a count of characters."""

import json
import random
import shutil
from pathlib import Path

import pytest
import transformers

import ner_trainer
from ner_trainer import InputError, Tagger, TrainConfig, read_corpus
from tests.support.models import SHAPE, numbered
from tests.support.ranks import train_on
from tests.support.weights import PLAIN_SGD, assert_same_training

CASES = Path(__file__).parents[2] / "text_cases"
FP32 = {"mixed_precision": "no"}
NAMES = {
    "PER": ["Mira Holt", "한지우", "Анна Берг", "王明", "Zoe\u0308 Roux", "Lind\xadqvist", "ليلى"],
    "ORG": ["Tarn Mills Pvt. Ltd.", "가람전자", "Mill (Tarn)"],
    "LOC": ["Oslo", "北京", "12 Mill Lane\nTarn"],
}
FRAMES = [
    "We met {} today.",
    "cv_{}_2.pdf",
    "a {}-owned mill,",
    "{}가 갔다.",
    "我在{}工作。",
    "😀 {}s",
    "Name:\n{}",
    "({}), so",
]
GAPS = [" ", " ", "  ", "\n", "\r\n", "\n\n", "\t", "\xa0"]


def make_records(seed, count):
    """Texts in several scripts, with line breaks and with entities inside words. Every eighth is a long document."""
    chance, records = random.Random(seed), []
    for number in range(count):
        text, spans = chance.choice(["", " "]), []
        for _ in range(45 if number % 8 == 7 else chance.randint(1, 3)):
            label = chance.choice(sorted(NAMES))
            name, (before, after) = chance.choice(NAMES[label]), chance.choice(FRAMES).split("{}")
            start = len(text + before)
            spans.append({"start": start, "end": start + len(name), "text": name, "label": label})
            text += before + name + after + chance.choice(GAPS)
        records.append({"id": number, "text": text, "entities": spans})
    return records


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def spans_of(records):
    return {
        (number, it["start"], it["end"], it["label"]) for number, row in enumerate(records) for it in row["entities"]
    }


def count_scores(gold, predicted):
    gold, predicted = spans_of(gold), spans_of(predicted)
    right = len(gold & predicted)
    return {"precision": right / len(predicted), "recall": right / len(gold), "support": len(gold)}


def assert_scores(scores, expected):
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def save_bert_for(text, folder):
    """A tiny BERT that has each character of the text, and whose tokenizer drops line breaks."""
    characters = sorted(set(text) - set(" \n"))
    vocabulary = numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *(f"##{c}" for c in characters)])
    transformers.set_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **SHAPE)).save_pretrained(folder)
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    return folder


def fit(train_file, model, folder, steps=60, **options):
    options = {"learning_rate": 1e-2, "dropout": 0, "holdout_fraction": 0, "use_cpu": True, "batch_size": 16} | options
    config = TrainConfig(
        train_file=train_file,
        model_name_or_path=model,
        output_dir=folder,
        max_train_steps=steps,
        eval_steps=steps,
        **FP32,
        **options,
    )
    return ner_trainer.train(config)


@pytest.fixture(
    scope="module",
    params=[
        ("roberta", {}),
        ("bert", {"head": "spans", "max_length": 48}),
        ("xlm-roberta", {"context": 8, "max_length": 32}),
    ],
    ids=["tags", "spans", "context"],
)
def run(request, tiny_model, tmp_path_factory):
    """A model that is partly right, its test records, and their file."""
    (family, options), folder, records = request.param, tmp_path_factory.mktemp("raw"), make_records(1, 16)
    train_file, test_file = write(folder / "a.jsonl", make_records(0, 24)), write(folder / "b.jsonl", records)
    result = fit(train_file, tiny_model(family), folder / "out", 50, validation_file=test_file, **options)
    return result, records, test_file


@pytest.mark.parametrize("seed", range(2, 6))
def test_evaluate_equals_predict_and_a_count_of_character_spans(run, seed, tmp_path):
    model, records = run[0].model_dir, make_records(seed, 8)
    expected = count_scores(records, ner_trainer.predict(model, [record["text"] for record in records], **FP32))
    assert 0 < expected["recall"] < 1
    assert_scores(ner_trainer.evaluate(model, write(tmp_path / "gold.jsonl", records), **FP32), expected)


def test_validation_score_compare_and_converted_data_agree_with_predict(run, tmp_path):
    result, records, file = run
    predicted = ner_trainer.predict(result.model_dir, [record["text"] for record in records], **FP32)
    expected = count_scores(records, predicted)
    assert_scores(result.metrics["validation"], expected)
    assert_scores(ner_trainer.score(file, predicted), expected)
    assert ner_trainer.compare(result.model_dir, predicted, file, **FP32)["interval"] == [0, 0]
    ner_trainer.convert(file, tmp_path / "words.jsonl", on_overlap="keep")
    for data in (read_corpus(file), read_corpus(file, on_overlap="keep"), tmp_path / "words.jsonl"):
        assert_scores(ner_trainer.evaluate(result.model_dir, data, **FP32), expected)


def test_audit_has_the_entities_of_the_file_and_of_predict_at_their_own_offsets(run):
    result, records, file = run
    entries = ner_trainer.audit(result.model_dir, file, **FP32)
    assert len(entries) > len(records)
    for key, expected in (("gold", records), ("predicted", ner_trainer.predict(result.model_dir, file, **FP32))):
        found = {(entry["id"], it["start"], it["end"], it["label"]) for entry in entries for it in entry[key]}
        assert found == spans_of(expected)
    for entry in entries:
        text = records[entry["id"]]["text"]
        assert text.startswith(entry["text"], entry["text_start"])
        assert all(text[it["start"] : it["end"]] == it["text"] for it in entry["gold"] + entry["predicted"])


def test_only_a_type_that_crosses_a_line_in_training_does_so(run):
    tagger = Tagger.from_pretrained(run[0].model_dir, **FP32)
    found = [
        entity for entities in tagger([record["text"].replace(" ", "\n") for record in run[1]]) for entity in entities
    ]
    assert found
    assert {entity["label"] for entity in found if "\n" in entity["text"]} <= {"LOC"}


@pytest.mark.slow
def test_an_export_finds_the_same_entities(run, tmp_path):
    result, records, file = run
    ner_trainer.export(result.model_dir, tmp_path / "onnx")
    expected = ner_trainer.predict(result.model_dir, file, **FP32)
    assert spans_of(ner_trainer.predict(tmp_path / "onnx", file)) == spans_of(expected)
    assert_scores(ner_trainer.evaluate(tmp_path / "onnx", file), count_scores(records, expected))


def test_a_student_with_another_tokenizer_learns_its_teachers_characters(tiny_model, tmp_path):
    file = CASES / "entity-inside-word" / "input.jsonl"
    teacher = fit(file, tiny_model("roberta"), tmp_path / "teacher", 100).model_dir
    student = save_bert_for(file.read_text(encoding="utf-8"), tmp_path / "bert")
    taught = fit(
        None, student, tmp_path / "student", 100, teacher=teacher, unlabelled_file=file.with_name("texts.jsonl")
    )
    assert ner_trainer.evaluate(taught.model_dir, file, **FP32)["f1"] >= 0.9


@pytest.mark.distributed
@pytest.mark.parametrize("more", [{"context": 8}, {"head": "spans", "augment": "casing"}], ids=["tags", "spans"])
def test_raw_text_trains_to_the_same_weights_on_any_number_of_ranks(options, tmp_path, more):
    options |= PLAIN_SGD | {"train_file": write(tmp_path / "a.jsonl", make_records(0, 16)), "max_length": 48} | more
    one, two = (
        train_on(size, options | {"output_dir": tmp_path / str(size), "max_tokens": 96 * size}) for size in (1, 2)
    )
    begun = train_on(1, options | {"output_dir": tmp_path / "begun", "num_train_epochs": None, "max_train_steps": 1})
    assert_same_training(two.model_dir, one.model_dir, begun.model_dir)


@pytest.mark.parametrize("case", sorted(file.parent for file in CASES.glob("*/input.*")), ids=lambda path: path.name)
def test_a_model_that_has_learnt_its_data_by_heart_returns_it_from_raw_text(case, tmp_path):
    [file] = case.glob("input.*")
    model = fit(
        file, save_bert_for(file.read_text(encoding="utf-8"), tmp_path / "bert"), tmp_path / "out", 100
    ).model_dir
    predicted = ner_trainer.predict(model, case / "texts.jsonl", **FP32)
    scores = ner_trainer.score(file, predicted)
    assert min(scores["precision"], scores["recall"]) >= 0.9


def test_no_cut_between_examples_ends_an_entity(tiny_model, tmp_path):
    title = "Nothing happened. Nobody came"
    text = "".join("It rained today. " * (number % 7) + f"Read {title} now. " for number in range(40))
    starts = [at for at in range(len(text)) if text.startswith(title, at)]
    records = [{"text": text, "entities": [{"start": at, "end": at + len(title), "label": "BOOK"} for at in starts]}]
    result = fit(write(tmp_path / "a.jsonl", records), tiny_model(), tmp_path / "out", 60)
    rule = Tagger.from_pretrained(result.model_dir)._predictor.splitting
    [passage] = rule.split(text)
    assert "Nobody" in [passage.words[cut] for cut in passage.cuts], "some example starts inside an entity"
    assert spans_of(ner_trainer.predict(result.model_dir, [text], **FP32)) == spans_of(records)


def test_what_training_never_showed_is_counted_as_a_ceiling_and_scored_as_missed(tiny_model, tmp_path, caplog):
    def record(text, name):
        return {
            "text": text,
            "entities": [{"start": text.index(name), "end": text.index(name) + len(name), "label": "PER"}],
        }

    plain = [record("We met Mira Holt today.", "Mira Holt"), record("Mira left.", "Mira")]
    harder = [record("See Mira_cv now.", "Mira"), record("Mira\nHolt", "Mira\nHolt")]
    files = write(tmp_path / "a.jsonl", plain), write(tmp_path / "b.jsonl", plain + harder)
    caplog.set_level("INFO", "ner_trainer")
    metrics = fit(files[0], tiny_model(), tmp_path / "out", 30, test_file=files[1]).metrics
    assert metrics["ceiling"] == {
        "train": {"entities": 2, "out_of_reach": 0, "recall": 1, "f1": 1},
        "test": {"entities": 4, "out_of_reach": 2, "recall": 0.5, "f1": pytest.approx(2 / 3)},
    }
    assert metrics["test"]["recall"] == 0.5
    assert f'The first is "Mira", in {files[1]}, line 3' in caplog.text
    assert "ceiling of 0.6667 on the test F1" in caplog.text


def test_a_document_scores_as_its_paragraphs_do(trained_model):
    paragraphs = ["Mara Quillon", "Mateo Lomaxon", "The report by Mateo Lomaxon runs to ninety pages.", "Eldermouth"]
    tagger = Tagger.from_pretrained(trained_model, **FP32)
    apart = [(entity["text"], entity["label"]) for entities in tagger(paragraphs) for entity in entities]
    assert len(apart) >= 3
    for gap in ("\n", "\r\n\r\n"):
        assert [(entity["text"], entity["label"]) for entity in tagger(gap.join(paragraphs))] == apart


def test_a_held_out_split_has_the_users_text_and_scores_as_the_run_did(tiny_model, tmp_path):
    records = make_records(0, 32)
    result = fit(
        write(tmp_path / "a.jsonl", records), tiny_model("roberta"), tmp_path / "out", 40, holdout_fraction=0.2
    )
    split = tmp_path / "out/splits/test.jsonl"
    rows = list(map(json.loads, split.read_text(encoding="utf-8").split("\n")[:-1]))
    for row in rows:
        assert row["ner_trainer_record"] == 1
        assert records[row["id"]]["text"].startswith(row["text"], row["text_start"])
        assert all(row["text"][it["start"] : it["end"]] == it["text"] for it in row["entities"])
    expected = count_scores(rows, ner_trainer.predict(result.model_dir, split, **FP32))
    assert_scores(result.metrics["test"], expected)
    assert_scores(ner_trainer.evaluate(result.model_dir, split, **FP32), expected)


def test_a_record_of_a_later_release_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 1: .* Upgrade ner_trainer"):
        read_corpus(write(tmp_path / "a.jsonl", [make_records(0, 1)[0] | {"ner_trainer_record": 2}]))


def test_a_model_whose_outside_tag_has_another_name_finds_the_same_entities(trained_model, tmp_path):
    text, file = "Mara Quillon flew to Eldermouth.", shutil.copytree(trained_model, tmp_path / "copy") / "config.json"
    file.write_text(file.read_text().replace('"O"', '"NOTHING"'))
    assert (
        Tagger.from_pretrained(file.parent, **FP32)(text) == Tagger.from_pretrained(trained_model, **FP32)(text) != []
    )
    file.write_text(file.read_text().replace('"B-PER"', '"PERSON"'))
    with pytest.raises(InputError, match=r"has no label O, and any of PERSON, NOTHING may mean no entity"):
        Tagger.from_pretrained(file.parent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "names"),
    [
        (
            "Karin Lind\xadqvist flew from Ams\xadter\xaddam to Co\u200bpen\xadhagen.",
            ["Karin Lind\xadqvist", "Ams\xadter\xaddam", "Co\u200bpen\xadhagen"],
        ),
        ("The film was made by Warner Bros. Pictures in London.", ["Warner Bros. Pictures", "London"]),
        ("Karin Lindqvist\nDavid Miller\nMaria Jensen", ["Karin Lindqvist", "David Miller", "Maria Jensen"]),
        ("Yesterday the committee met with Karin\nLindqvist at her office in Oslo.", ["Karin\nLindqvist", "Oslo"]),
    ],
)
def test_a_model_from_elsewhere_gives_whole_names(text, names):
    assert [entity["text"] for entity in Tagger.from_pretrained("dslim/bert-base-NER", **FP32)(text)] == names


def test_a_little_raw_text_beside_words_leaves_their_rule(tmp_path):
    case, folder = CASES / "character-tagged", tmp_path / "data"
    folder.mkdir()
    file = Path(shutil.copy(case / "input.conll", folder))
    write(folder / "more.jsonl", [{"text": "Mira left.", "label": [[0, 4, "PER"]]}])
    bert = save_bert_for(file.read_text(encoding="utf-8") + "Mira left", tmp_path / "bert")
    predicted = ner_trainer.predict(fit(folder, bert, tmp_path / "out", 100).model_dir, case / "texts.jsonl", **FP32)
    assert ner_trainer.score(file, predicted)["f1"] >= 0.9


def test_invisible_characters_at_a_spans_edges_do_not_count(trained_model, tmp_path):
    text = "The report by \u202bMateo Lomaxon\u202c runs to ninety pages."
    gold = write(tmp_path / "a.jsonl", [{"text": text, "label": [[14, 29, "PER"]]}])
    predicted = ner_trainer.predict(trained_model, [text], **FP32)
    assert spans_of(predicted) == {(0, 15, 28, "PER")}
    assert ner_trainer.evaluate(trained_model, gold, **FP32)["f1"] == ner_trainer.score(gold, predicted)["f1"] == 1

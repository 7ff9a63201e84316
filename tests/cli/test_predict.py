import io
import json
import sys

import pytest

from ner_trainer import InputError, read_corpus
from ner_trainer.cli import main
from ner_trainer.data.spans import to_spans

TEXT = "Mara Quillon flew to Eldermouth for the talks."


@pytest.fixture
def predict(trained_model, capfd):
    def run(*arguments):
        capfd.readouterr()
        assert main(["predict", str(trained_model), *map(str, arguments)]) == 0
        return capfd.readouterr().out

    return run


def test_output_keeps_order_and_fields_and_reads_back_as_training_data(predict, tmp_path, monkeypatch):
    monkeypatch.setattr("ner_trainer.tasks.MAX_BATCH_CHARACTERS", 200)
    texts = [f"😀 {'So. ' * (number % 5)}\r\n\r\n{TEXT}" for number in range(20)]
    records = [{"id": n, "body": text, "label": "good", "entities": {"urls": []}} for n, text in enumerate(texts)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "out.jsonl").write_text(out := predict(tmp_path / "in.jsonl", "--text_column_name", "body"))

    found = [json.loads(line) for line in out.splitlines()]
    entities = [[(entity["text"], entity["label"]) for entity in record.pop("entities")] for record in found]
    assert all(("Eldermouth", "LOC") in its for its in entities)
    kept = {"label": "good", "input_entities": {"urls": []}}
    assert found == [{"text": text, "ner_trainer_record": 1, "id": number, **kept} for number, text in enumerate(texts)]
    assert entities == [
        [(" ".join(row["tokens"][start:end]), name) for start, end, name in to_spans(row["ner_tags"])]
        for row in read_corpus(tmp_path / "out.jsonl")
    ]


def test_results_come_before_the_input_ends(trained_model, monkeypatch):
    class Pipe(io.StringIO):
        def read(self, size):
            written.append(sys.stdout.buffer.getvalue().count(b"\n"))
            return super().read(len(TEXT) + 1)

    written = []
    monkeypatch.setattr("ner_trainer.tasks.MAX_BATCH_CHARACTERS", 1)
    monkeypatch.setattr("sys.stdin", Pipe(f"{TEXT}\n" * 3))
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO()))
    assert main(["predict", str(trained_model)]) == 0
    assert written == [0, 1, 2, 3]


def test_half_an_emoji_comes_back_as_it_went_in(predict, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"text": f"{TEXT} \ud83d"}))
    assert json.loads(predict(tmp_path / "in.jsonl"))["text"] == f"{TEXT} \ud83d"


def test_the_threshold_leaves_out_less_sure_entities(predict):
    text = f"{TEXT} Zork Blag met Xu in Qqq."
    found = json.loads(predict("--text", text))["entities"]
    best = max(found, key=lambda entity: entity["score"])
    assert len(found) > 1
    assert json.loads(predict("--text", text, "--threshold", best["score"]))["entities"] == [best]


def test_pretty_marks_entities_and_disarms_terminal_codes(predict):
    out = predict("--text", f"{TEXT}\n\n[red]\x1b[2J", "--pretty")
    assert out.startswith("[Mara Quillon](PER ")
    assert ") flew to [Eldermouth](LOC " in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "a", "--threshold", "90"], "from 0 to 1"),
        (["--text", "a", "--min_precision", "1"], "below 1"),
        (["--text", "a", "-"], "Pass one of them"),
        (["A text. " * 99], "with --text"),
        (["/dev/null"], "a pipe or a device"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(arguments, message, capsys):
    assert main(["predict", "./no-model", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("old", [{"tokens": ["Mara"], "ner_tags": ["B-OLD"]}, {"label": [[0, 4, "OLD"]]}])
def test_the_inputs_own_labels_and_the_predictions_must_be_chosen_between(predict, tmp_path, old):
    (tmp_path / "in.jsonl").write_text(json.dumps({**old, "text": TEXT}))
    (tmp_path / "out.jsonl").write_text(predict(tmp_path / "in.jsonl"))
    with pytest.raises(InputError, match="Choose one with --label_column_name"):
        read_corpus(tmp_path / "out.jsonl")
    [found] = read_corpus(tmp_path / "out.jsonl", label_column_name="entities")["ner_tags"]
    assert [span.type for span in to_spans(found)] == ["PER", "LOC"]

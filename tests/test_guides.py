"""Each page's commands and Python run as they are written, on the bundled sample with a tiny model."""

import contextlib
import json
import re
import runpy
import shlex
import shutil
import sys
from itertools import takewhile
from pathlib import Path

import pytest
import transformers
from accelerate.state import AcceleratorState

from ner_trainer import TrainConfig, train
from ner_trainer.cli import main
from ner_trainer.data.spans import to_spans
from tests.azure.conftest import guarded  # noqa: F401
from tests.support.commands import ROOT
from tests.support.models import family_parts
from tests.support.nested import nested_rows, write_spans
from tests.support.pairs import sample_pairs, write_pairs
from tests.support.sample import sample_rows, write_csv, write_json_lines
from tests.support.texts import sample_texts, write_texts

PAGES = [page for page in sorted((ROOT / "docs").rglob("*.md")) if "```" in page.read_text()]
ROWS = sample_rows("train")
RAW_ROWS = [*ROWS, *sample_rows("validation"), *sample_rows("test")]
DAYS = ["Monday", "Tuesday", "Friday", "Sunday"]


def blocks_of(page, *languages):
    found = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def commands_in(code):
    return [shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()]


def save_in_cache(cache, name, *parts):
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    for part in parts:
        part.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return repository / "snapshots" / commit


@pytest.fixture(scope="module")
def project(tmp_path_factory, trained_model):
    """The files that the pages speak of. Beside them, a hub's cache has tiny models under the names of real ones."""
    (folder := tmp_path_factory.mktemp("guides") / "project").mkdir()
    for name in ("data", "documents"):
        (folder / name).mkdir()
    overlooked = [(words, ["O"] * len(words)) for words, _ in ROWS[318:320]]  # for the audit to find
    write_csv(folder / "data" / "batch.csv", [*ROWS[:100], *overlooked, *ROWS[100:318]])
    write_csv(folder / "new.csv", ROWS[320:360])
    write_csv(folder / "test.csv", ROWS[360:])
    for number, (words, _) in enumerate(RAW_ROWS):
        (folder / "documents" / f"{number}.txt").write_text(" ".join(words))
    names = {(" ".join(words[start:end]), name) for words, tags in ROWS[:20] for start, end, name in to_spans(tags)}
    (folder / "names.csv").write_text("".join(f"{name},{kind}\n" for name, kind in [("name", "type"), *sorted(names)]))
    write_json_lines(folder / "some.jsonl", [{"tokens": words[1:], "ner_tags": tags[1:]} for words, tags in ROWS[:60]])
    dated = (
        (["On", DAYS[at % 4], *words], ["O", "B-DATE", *"O" * len(words)]) for at, (words, _) in enumerate(ROWS[:80])
    )
    write_json_lines(folder / "dates.jsonl", [{"tokens": words, "ner_tags": tags} for words, tags in dated])
    write_spans(folder / "nested.jsonl", nested_rows("train"))
    write_pairs(folder / "pairs.csv", sample_pairs(30, scored=True))
    write_texts(folder / "texts.csv", sample_texts(30))
    shutil.copy(ROOT / "examples" / "plain_loop.py", folder)

    model = transformers.AutoModelForTokenClassification.from_pretrained(trained_model)
    del model.config.ner_trainer
    tokenizer, shape = family_parts("t5")
    t5 = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **shape)
    save_in_cache(folder.parent, "google/flan-t5-base", tokenizer, transformers.T5ForConditionalGeneration(t5))
    for name in ("FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"):
        saved = save_in_cache(folder.parent, name, model, transformers.AutoTokenizer.from_pretrained(trained_model))
    options = {"model_name_or_path": saved, "holdout_fraction": 0.2, "max_train_steps": 2}
    train(TrainConfig(train_file=folder / "data", output_dir=folder / "out", **options))
    return folder


def save_as_a_reviewer_would(picks, page):
    """Write the file that the page would save once each text has the sample's own labels."""
    gold = {" ".join(words): (words, tags) for words, tags in RAW_ROWS}
    records = []
    for line in Path(picks).read_text().splitlines():
        words, tags = gold[text := json.loads(line)["text"]]
        spans = [
            [len(" ".join([*words[:start], ""])), len(" ".join(words[:end])), name]
            for start, end, name in to_spans(tags)
        ]
        records.append({"text": text, "entities": spans, "by_model": False})
    write_json_lines(Path(page).with_suffix(".reviewed.jsonl"), records[:100])


def run(words, monkeypatch, add_guard):
    if words[0] == "python":
        monkeypatch.setattr(sys, "argv", words[1:])
        runpy.run_path(words[1], run_name="__main__")
        return
    assert words[0] == "ner-trainer"
    arguments, output = (words[1:-2], words[-1]) if ">" in words else (words[1:], "printed.txt")
    if arguments[1:2] == ["rehearse"] and arguments[2].endswith("job.yml"):
        add_guard(Path(arguments[2]))
    with Path(output).open("w") as printed, contextlib.redirect_stdout(printed):
        assert main(arguments) == 0, words
    if arguments[0] == "review":
        save_as_a_reviewer_would(arguments[1], arguments[-1])


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_page_runs(page, project, tmp_path, monkeypatch, guarded):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    monkeypatch.setenv("NER_TRAINER_MAX_TRAIN_STEPS", "2")
    for name, value in {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": str(project.parent)}.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv(name, str(value))  # for the processes of a rehearsal
    if page.stem == "python":  # it trains the run that the other pages start from
        shutil.rmtree("out")
    try:
        for language, code in blocks_of(page, "sh", "python"):
            if language == "sh":
                for words in commands_in(code):
                    run(words, monkeypatch, guarded)
            elif "presidio" not in code:  # tests/serving/test_presidio.py runs that one
                exec(code, {})
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def test_commands_that_need_gpus_or_azure_have_only_real_flags(capsys):
    lines = [words for page in PAGES for _, code in blocks_of(page, "bash") for words in commands_in(code)]
    ours = [
        words[words.index(name) + 1 :] for words in lines for name in ("ner-trainer", "ner_trainer") if name in words
    ]
    assert len(ours) > 3
    for words in ours:
        with pytest.raises(SystemExit):
            main([*(list(takewhile(str.isalpha, words)) or ["train"]), "--help"])
        assert {word for word in words if word.startswith("--")} <= set(re.findall(r"--\w+", capsys.readouterr().out))

import io
import json
import random
import subprocess
import sys
import textwrap
import tracemalloc
from collections import Counter

import pytest

from ner_trainer import InputError, Tagger, sample
from ner_trainer.cli import main
from ner_trainer.commands.suggest import MAX_SENTENCE_WORDS, split_passages
from ner_trainer.data.segmentation import WORD
from tests.support.sample import sample_rows, write_csv

POOL = [f"Text number {number}." for number in range(50)]


def texts_of(picks):
    return [pick["text"] for pick in picks]


def test_every_text_is_as_likely_wherever_it_stands_and_however_often():
    pool = [POOL[0]] * 30 + POOL[:20] + ["", "---"]
    counts = Counter(text for seed in range(400) for text in texts_of(sample(pool, count=5, seed=seed)))
    assert counts.keys() == set(POOL[:20])
    assert 70 < min(counts.values()) <= max(counts.values()) < 130  # 100 are expected, give or take 9


def test_the_seed_decides_and_the_order_does_not():
    drawn = texts_of(sample(POOL, count=10))
    assert drawn == texts_of(sample(reversed(POOL), count=20))[:10] != texts_of(sample(POOL, count=10, seed=1))
    assert drawn != sorted(drawn, key=POOL.index)


def test_exclusion_leaves_a_full_sample_of_the_rest(tmp_path, caplog):
    chance = random.Random(0)
    pool = [" ".join("".join(chance.choices("abcdefghijk", k=6)) for _ in range(8)) for _ in range(40)]
    labelled = write_csv(tmp_path / "done.csv", [(text.upper().split(), ["B-X"] + ["O"] * 7) for text in pool[:10]])
    first = sample(pool, count=10, exclude=labelled)
    second = sample(pool, count=25, exclude=[labelled, first])
    assert sorted(texts_of(first + second)) == sorted(pool[10:])
    assert "Found only 20 texts" in caplog.text


def test_passages_cover_a_text_and_end_with_its_sentences():
    chance = random.Random(0)
    for _ in range(50):
        lengths = chance.choices([3, 20, 60, 150], k=chance.randint(1, 12))
        gaps = chance.choices([" ", "\r\n", "\n\n"], k=len(lengths))
        text = "".join(f"Start{' wörd' * (length - 2)}.{gap}" for length, gap in zip(lengths, gaps, strict=True))
        passages = [text[start:end] for start, end in split_passages(text)]
        assert " ".join(passages).split() == text.split()
        assert all(it.startswith("Start") and it.endswith(".") for it in passages)
        assert all(len(WORD.findall(it)) <= 128 or it.count(".") == 1 for it in passages)
        assert len(passages) == 1 or sum(lengths) > 128
    initials = "Some " * 125 + "J.\u2011F. Berg left."
    assert list(split_passages(initials)) == [(0, len(initials))]
    for endless in ("word " * 2000, "a row of a log\n" * 400, "山" * 2000):
        sizes = [len(WORD.findall(endless[start:end])) for start, end in split_passages(endless)]
        assert (sum(sizes), max(sizes) <= MAX_SENTENCE_WORDS) == (2000, True)


def test_a_passage_says_where_it_stands(tmp_path):
    long = "\r\n".join(f"🎉 Paragraph {number} has {'many ' * 50}words." for number in range(5))
    (tmp_path / "long.txt").write_bytes(long.encode())
    (tmp_path / "short.txt").write_text("A short note.\n")
    picks = sample(tmp_path, count=6)
    assert sorted(Counter(pick["document_id"] for pick in picks).values()) == [1, 5]
    for pick in picks:
        assert (tmp_path / pick["file"]).read_bytes().decode().startswith(pick["text"], pick["passage_start"])
    assert "document_id" not in sample([{"text": long, "doc_id": 7}], count=1)[0]


def test_a_model_and_terms_fill_in_entities_and_change_nothing_else(trained_model, tmp_path):
    pool = [" ".join(words) for words, _ in sample_rows("test")]
    (terms := tmp_path / "terms.csv").write_text("name,type\nthe,WORD\n")
    plain, listed = sample(pool, count=20), sample(pool, count=20, terms=terms)
    tagged = sample(pool, count=20, model=trained_model, terms=terms, use_cpu=True)
    assert texts_of(plain) == texts_of(listed) == texts_of(tagged)
    assert not any(pick["entities"] for pick in plain)
    assert {(it["text"].lower(), it["label"]) for pick in listed for it in pick["entities"]} == {("the", "WORD")}
    expected = Tagger.from_pretrained(trained_model, terms=terms, device="cpu")(texts_of(plain))
    assert [pick["entities"] for pick in tagged] == expected
    assert all(0 <= pick["uncertainty"] <= 1 for pick in tagged)


def test_memory_does_not_grow_with_the_pool():
    peaks = []
    for size in (2_000, 20_000):
        tracemalloc.start()
        sample((f"Text number {number}." for number in range(size)), count=50)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000


def test_the_command_reads_standard_input(monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(POOL)))
    assert main(["sample", "--count", "3", "--seed", "7"]) == 0
    assert list(map(json.loads, capfd.readouterr().out.splitlines())) == sample(POOL, count=3, seed=7)


@pytest.mark.parametrize(("data", "options"), [(POOL, {"count": 0}), (POOL, {"seed": "x"}), ("no.txt", {}), (None, {})])
def test_bad_arguments_are_refused(data, options):
    with pytest.raises(InputError):
        sample(data, **{"count": 1} | options)


@pytest.mark.parametrize("path", ["absent.txt", "absent-*.txt"])
def test_a_missing_pool_brings_no_advice_of_an_option_that_sample_lacks(tmp_path, path):
    with pytest.raises(InputError, match=r"Check the path\.$"):
        sample(tmp_path / path, count=1)


def test_sampling_and_reviewing_load_no_torch():
    code = "import sys, ner_trainer as n; n.sample(['A'], count=1), n.review; print({'torch'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr


@pytest.mark.parametrize("excluded_whole", [False, True])
def test_lines_and_the_passages_that_they_make_up_exclude_each_other(excluded_whole):
    lines = [
        "Applicant: Mara Quillon",
        "represented by T. Brevik, lawyer",
        "Judges: Olga Renn and Karl Ebb",
        "Registrar",
    ]
    pool, excluded = (lines, ["\r\n".join(lines)])[:: 1 if excluded_whole else -1]
    assert texts_of(sample([*pool, POOL[0]], count=9, exclude=[excluded])) == [POOL[0]]


def test_a_wrapped_sentence_is_not_cut_and_wrapped_lines_get_advice(caplog):
    wrapped = textwrap.fill(" ".join(f"the union number n{number} of" for number in range(50)), 72) + "."
    assert list(split_passages(wrapped)) == [(0, len(wrapped))]
    sample(wrapped.splitlines(), count=10)
    assert "pass --format document" in caplog.text

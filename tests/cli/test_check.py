import json
import subprocess
import sys

import pytest

from ner_trainer.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_check(files, *flags):
        for name, content in files.items():
            (tmp_path / name).write_text(content, encoding="utf-8")
        return main(["check", *files, *flags]), *capsys.readouterr()

    return run_check


def counts(findings):
    return {finding["kind"]: finding["count"] for finding in findings}


def test_all_faults_are_listed_with_the_first_lines_of_each_kind(run):
    files = {"a.csv": "text,labels\nAda left,B-PER O\n" + "Ada left,O\n" * 8 + "Oslo is,B- O\n", "b.csv": ""}
    status, out, err = run(files)
    assert (status, len(err.splitlines())) == (2, 1)
    for expected in (
        "Faults: 10",
        "a.csv, line 7: 2 words but 1 tag",
        "and 3 more",
        "a.csv, line 11",
        "b.csv holds no",
    ):
        assert expected in out
    assert "line 8" not in out
    report = json.loads(run(files, "--json")[1])
    assert not report["ok"]
    assert [example["line"] for example in report["faults"][0]["examples"]] == list(range(3, 11))


def test_skipping_passes_faulty_rows_but_not_an_unreadable_file(run):
    files = {"a.csv": "text,labels\nAda left,B-PER O\nAda left,O\n"}
    assert run(files, "--on_bad_rows", "skip")[0] == 0
    assert run(files, "absent.csv", "--on_bad_rows", "skip")[0] == 2


def test_the_json_report_has_the_statistics_repairs_and_warnings(run):
    train = "".join(f"Ada{number} I-PER\nleft O\n\n" for number in range(10)) + "Oslo B-LOC\n\nOslo B-per\n"
    status, out, _ = run({"dev.txt": "Ada0 B-PER\nleft O\n\nGull B-SHIP\nis O\nhere O\n", "train.txt": train}, "--json")
    report = json.loads(out)
    assert (status, report["ok"], report["faults"]) == (0, True, [])
    assert counts(report["repairs"]) == {"sentences in which I- opens an entity, as in IOB1": 10}
    assert counts(report["warnings"]) == {
        "sentences that are in two splits": 1,
        "sentences labelled in two ways": 1,
        "rare types": 2,
        "types spelt in two ways": 1,
        "types absent from training": 1,
    }
    assert report["warnings"][0]["examples"][0]["message"] == "dev.txt, line 1: the same words as train.txt, line 1"
    assert report["corpora"][0] == {
        "name": "train.txt",
        "split": "train",
        "files": {"train.txt": 12},
        "sources": [{"files": ["train.txt"], "types": ["LOC", "PER", "per"], "unlabelled_types": []}],
        "documents": 1,
        "sentences": 12,
        "words": 22,
        "entities": 12,
        "types": {"LOC": 1, "PER": 10, "per": 1},
        "lengths": {"median": 2, "p95": 2, "longest": 2},
    }


def test_users_text_is_not_markup(run):
    out = run({"[red]a.txt": "Ada B-[bold]x\nleft O\n\n\x1b[2J\n"})[1]
    assert "[red]a.txt" in out
    assert "[bold]x" in out.splitlines()[-2]
    assert "\x1b" not in out


def test_check_and_convert_load_no_heavy_library_and_print_to_an_ascii_terminal(tmp_path):
    (tmp_path / "a.txt").write_text("北京 B-地\n好 O\n", encoding="utf-8")
    script = (
        "import sys; from ner_trainer.cli import main; sys.stdout.reconfigure(encoding='ascii');"
        "assert main(['check', 'a.txt']) == main(['convert', 'a.txt', 'b.jsonl']) == 0;"
        "assert not {'torch', 'datasets', 'pyarrow', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)


def test_pairs_have_their_own_statistics(run):
    files = {"train.csv": "A boat.,A big ship.,4.5\nA big ship.,A boat.,1\n", "dev.csv": "It rains.,Cats nap.\n"}
    status, out, _ = run(files, "--task", "pairs")
    assert status == 0
    for expected in ("Pairs labelled in two ways: 1", "2 pairs, scores from 1 to 4.5", "1 pair, no scores"):
        assert expected in out
    corpora = json.loads(run(files, "--task", "pairs", "--json")[1])["corpora"]
    assert [(corpus["pairs"], corpus["scores"]) for corpus in corpora] == [(2, [1, 4.5]), (1, None)]


@pytest.mark.parametrize(("end", "doubted"), [(1, True), (3, False)])
def test_offsets_are_doubted_where_most_spans_cut_a_word(run, end, doubted):
    out = run({"a.jsonl": f'{{"text": "Ada left", "label": [[0, {end}, "PER"]]}}\n' * 20})[1]
    assert ("Offsets that seem to be wrong" in out) == doubted


def spanned(*sentences):
    """Return JSON Lines of sentences of one-letter words, from spans given as (first word, end word, type)."""
    records = (
        {"text": text, "label": [[2 * at, 2 * end - 1, name] for at, end, name in spans]} for text, spans in sentences
    )
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(("on_overlap", "status", "entities"), [("keep", 0, 9), ("longest", 0, 3), ("error", 2, 0)])
def test_nesting_and_a_flat_taggers_best_f1_are_reported_under_every_on_overlap(run, on_overlap, status, entities):
    files = {
        "a.jsonl": spanned(
            ("a b c d", [(0, 4, "X"), (0, 2, "Y"), (1, 2, "Z"), (3, 4, "Z")]),
            ("e f g", [(0, 2, "X"), (1, 3, "X")]),
            ("h i", [(0, 1, "X"), (0, 1, "Y"), (0, 1, "Z")]),
        )
    }
    found, out, _ = run(files, "--on_overlap", on_overlap, "--json")
    [corpus] = json.loads(out)["corpora"]
    assert (found, corpus["entities"]) == (status, entities)
    assert corpus["nesting"] == {
        "entities": 9,
        "nested": 3,
        "crossing_pairs": 1,
        "spans_with_several_types": 1,
        "greatest_depth": 3,
        "outermost_f1": 2 * 3 / (3 + 9),
        "best_flat_f1": 2 * 4 / (4 + 9),
    }
    out = run(files, "--on_overlap", on_overlap)[1]
    assert "3 of 9 entities inside a longer one, 1 crossing pair, 1 span with several types, greatest depth 3" in out
    assert "0.5000 with the outermost entities, which --head tags learns, and 0.6154 at most" in out
    assert ("With --on_overlap keep:" in out) == (on_overlap != "keep")


def test_inner_entities_are_counted_and_compared(run):
    content = spanned(("a b c", [(0, 2, "X"), (1, 2, "Y")]), ("a b c", [(0, 2, "X")]))
    report = json.loads(run({"a.jsonl": content}, "--on_overlap", "keep", "--json")[1])
    assert report["corpora"][0]["types"] == {"X": 2, "Y": 1}
    assert counts(report["warnings"]) == {"sentences labelled in two ways": 1, "rare types": 2}


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_flat_data_is_reported_alike_if_overlaps_are_kept(run, flags):
    files = {"a.jsonl": spanned(("a b c", [(0, 1, "X"), (1, 2, "Y")]))}
    assert run(files, "--on_overlap", "keep", *flags) == run(files, *flags)

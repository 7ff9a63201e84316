"""What the real doccano and Label Studio exported, and what they need of our picks. See exports/README.md."""

import json
import shutil
import zipfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from ner_trainer import InputError, TrainConfig, read_corpus, score
from ner_trainer.azure.job_arguments import safe_name
from ner_trainer.commands.picks import ExcludedTexts, LabelStudioTags, Pick, format_picks
from ner_trainer.data.inputs import files_of_split
from ner_trainer.data.unlabelled import Text

EXPORTS = Path(__file__).parent / "exports"
DOCCANO, LABEL_STUDIO = EXPORTS / "doccano", EXPORTS / "label_studio"
INPUTS = [json.loads(line) for line in (EXPORTS / "texts.jsonl").read_bytes().splitlines()]
TAGS = LabelStudioTags("label", "text")

ARABIC = ["ليلى PER", "القاهرة LOC", "John Marsh PER"]
CRLF = ["Anna Voss PER", "Hamburg LOC", "Peter Lund PER", "Bergen LOC", "soon DATE"]
JOINED_EMOJI = ["Tomas Brevik PER", "Lisbon LOC"]
LINE_FEEDS = ["Olga Renn PER", "Vienna LOC", "Karl Ebb PER"]
ACCENTS = ["Rene\u0301e Dufaux PER", "Geneva LOC", "Ivo Pell PER"]
EMOJI = ["Mara Quillon PER", "Oslo LOC", "Monday DATE"]
SPACES = ["Nils Harrow PER", "Dublin LOC"]
SAMPLED = ["Ivo Pell PER", "Oslo LOC"]
SHARED = [ARABIC, CRLF, JOINED_EMOJI, EMOJI, []]

each_form = pytest.mark.parametrize("form", [".json", "-min.json", ".csv"])


@pytest.fixture
def entities(read_path):
    def read_entities(path, **options):
        sentences = read_path(path, **options).sentences
        assert not any(sentence.by_model for sentence in sentences)
        return [[f"{it.text[start:end]} {name}" for start, end, name in it.char_spans] for it in sentences]

    return read_entities


@pytest.fixture
def renamed(tmp_path):
    return lambda name, new_name="approved.zip": shutil.copy(DOCCANO / name, tmp_path / new_name)


def unpacked(name, folder):
    shutil.unpack_archive(DOCCANO / name, folder)
    return folder


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def records_in(name):
    with zipfile.ZipFile(DOCCANO / name) as archive:
        return [json.loads(line) for line in archive.read("all.jsonl").splitlines()]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("options", [{}, {"format": "doccano"}, {"role": "gold"}])
def test_a_zip_of_approved_texts_is_read_as_it_is(entities, renamed, options):
    assert entities(renamed("shared-only.zip", "Round 1 (Approved).zip"), **options) == SHARED


def test_a_zip_keeps_the_ids_and_the_suggestions(renamed):
    export = renamed("shared-only.zip")
    assert list(read_corpus(export)["id"]) == ["a-7", "a-4", "a-2", "a-1", "a-8"]
    scores = score(export, export)
    assert (scores["precision"], scores["recall"]) == (pytest.approx(9 / 10), pytest.approx(9 / 13))


@pytest.mark.parametrize(
    ("name", "gold", "unsure"), [("shared-all", 3, 5), ("shared-only", 3, 2), ("sample-all", 1, 2)]
)
def test_picks_that_nobody_may_have_reached_are_no_gold(read_path, name, gold, unsure):
    sentences = read_path(DOCCANO / f"{name}.zip").sentences
    assert sorted(bool(it.by_model) for it in sentences) == [False] * gold + [True] * unsure
    for it in sentences:  # without a model, not even a guess says that they have no entities
        unknown = sum(end - start for start, end in it.unlabelled or ())
        assert unknown == (it.ner_tags.count("O") if it.by_model and name == "sample-all" else 0)


@pytest.mark.parametrize(
    ("corrected", "is_refused"),
    [([], True), (range(0, 50, 2), True), (range(0, 94, 2), True), (range(0, 100, 9), True), (range(0, 98, 2), False)],
)
def test_an_export_that_looks_unfinished_is_refused(read_path, tmp_path, corrected, is_refused):
    pick = {"uncertainty": 0.5, "suggested": [[0, 3, "PER"]], "Comments": []}
    records = [
        {
            "id": at,
            "text": f"Ada left Oslo {at}",
            "label": [[0, 3, "PER"], *[[9, 13, "LOC"]] * (at in corrected)],
            **pick,
        }
        for at in range(100)
    ]
    with pytest.raises(InputError, match=r"looks unfinished.*only approved") if is_refused else nullcontext():
        read_path(zipped(tmp_path / "export.zip", {"all.jsonl": as_lines(records)}), on_bad_rows="skip")
    assert not any(
        it.by_model for it in read_path((tmp_path / "export.zip").rename(tmp_path / "approved.zip")).sentences
    )


@pytest.mark.parametrize("name", ["export.zip", "unapproved.zip", "not_approved.zip", "approved/export.zip"])
def test_every_members_copy_of_every_text_is_refused(entities, renamed, tmp_path, name):
    (tmp_path / "approved").mkdir()
    with pytest.raises(InputError, match="every text in each member's file"):
        entities(renamed("separate-all.zip", name))


def test_an_export_of_an_earlier_releases_picks_is_read_as_before(entities):
    assert len(entities(DOCCANO / "earlier-release.zip")) == 2


def test_an_export_needs_no_name_if_every_text_has_a_new_span(entities):
    assert entities(DOCCANO / "sample-only.zip") == [SAMPLED]


def test_a_renamed_or_deleted_type_shows_no_work_on_a_text(entities, tmp_path):
    records = [it | {"label": [[*it["suggested"][0][:2], "NAME"]]} for it in records_in("shared-all.zip")[:2]]
    with pytest.raises(InputError, match="2 of the 2 texts"):
        entities(zipped(tmp_path / "export.zip", {"all.jsonl": as_lines(records)}))


@pytest.mark.parametrize("keys", [("id", "text", "label", "Comments"), ("id", "text", "label")])
def test_a_project_without_our_picks_is_read_under_any_name(entities, tmp_path, keys):
    records = [{key: it[key] for key in keys} for it in records_in("shared-only.zip")]
    assert entities(zipped(tmp_path / "export.zip", {"admin.jsonl": as_lines(records)})) == SHARED


def test_each_members_approved_texts_are_read_once(entities):
    assert entities(DOCCANO / "separate-only.zip") == [JOINED_EMOJI, LINE_FEEDS, ACCENTS, SPACES, []]


def test_members_must_agree(entities):
    with pytest.raises(InputError, match=r"zip/anna.jsonl, line 4: anna.jsonl and ben.jsonl disagree on .*Nils"):
        entities(DOCCANO / "separate-disagree.zip")
    assert entities(DOCCANO / "separate-disagree.zip", on_bad_rows="skip") == [JOINED_EMOJI, LINE_FEEDS, ACCENTS, []]


def test_a_wrong_name_does_not_mix_the_members_files(entities, renamed):
    with pytest.raises(InputError, match="Tasks labelled in several ways: 6"):
        entities(renamed("separate-all.zip"))


def test_a_project_with_relations_is_read(entities, renamed):
    assert entities(renamed("relations.zip")) == [["سافرت ORG", "John Marsh PER"]]


def test_labels_that_the_texts_came_with_are_ignored(entities, tmp_path):
    records = [record | {"input_label": [[0, 3, "OLD"]]} for record in records_in("shared-only.zip")]
    assert entities(zipped(tmp_path / "approved.zip", {"all.jsonl": as_lines(records)})) == SHARED


def test_an_unpacked_export_is_held_to_the_same_rules(entities, tmp_path):
    folder = unpacked("separate-all.zip", tmp_path / "separate")
    with pytest.raises(InputError, match=r"admin.jsonl and .*anna.jsonl are doccano's exports of the same texts"):
        entities(folder)
    with pytest.raises(InputError, match="looks unfinished"):  # the importer's file has the untouched guesses
        entities(folder / "admin.jsonl")
    assert len(entities(folder / "admin.jsonl", as_released=True)) == 8  # so that an earlier release's run resumes
    shared = unpacked("shared-only.zip", tmp_path / "shared")
    assert entities((shared / "all.jsonl").rename(shared / "approved.jsonl")) == SHARED


def test_a_folders_zips_are_read_and_uploaded_if_they_are_doccanos(entities, renamed, tmp_path):
    exports = [renamed("shared-only.zip", "a (approved).zip"), renamed("sample-only.zip", "b.zip")]
    zipped(tmp_path / "photos.zip", {"a.png": "x"})
    assert entities(tmp_path) == [*SHARED, SAMPLED]
    assert files_of_split(TrainConfig(train_file=tmp_path), "train") == exports
    assert entities(exports[0].rename(tmp_path / safe_name(exports[0]))) == SHARED  # as a job names it
    renamed("shared-all.zip", "c.zip")
    with pytest.raises(InputError, match="exports of the same texts"):
        entities(tmp_path)


@pytest.mark.parametrize("options", [{}, {"format": "doccano"}])
def test_a_zip_that_is_torn_foreign_empty_or_too_large_is_refused(entities, tmp_path, monkeypatch, options):
    monkeypatch.setattr("ner_trainer.data.files.UNPACKED_ALLOWANCE", 1_000_000)
    file, whole = tmp_path / "approved.zip", (DOCCANO / "shared-only.zip").read_bytes()
    lines = as_lines(records_in("shared-only.zip"))
    for content, message in [
        (whole[:-40], "damaged workbook or zip archive"),
        (whole[:300] + bytes(20) + whole[320:], "cannot be unpacked"),
        ({"a.jsonl": '{"text": "Ada", "label": []}'}, "Only doccano's export"),
        ({"train.jsonl": lines, "test.jsonl": lines}, "Only doccano's export"),
        ({"all.jsonl": "\n"}, "has no texts. Approve"),
        ({"all.jsonl": lines + " " * 5_000_000}, "unpacks to over 200 times"),
    ]:
        file.write_bytes(content) if isinstance(content, bytes) else zipped(file, content)
        with pytest.raises(InputError, match=message):
            entities(file, **options)


@each_form
def test_label_studios_submitted_tasks_are_read_once_if_annotators_agree(entities, form):
    with pytest.raises(InputError, match='2 annotations disagree on "   Nils'):
        entities(export := LABEL_STUDIO / f"two-annotators{form}")
    assert entities(export, on_bad_rows="skip") == [ARABIC, CRLF, JOINED_EMOJI, ACCENTS, EMOJI, []]


@pytest.mark.parametrize("input_id", [b"0", b'""'])
def test_annotators_must_agree_whatever_id_the_input_had(entities, tmp_path, input_id):
    content = (LABEL_STUDIO / "two-annotators.csv").read_bytes()
    (tmp_path / "a.csv").write_bytes(content.replace(b'"a-6"', input_id))
    with pytest.raises(InputError, match="2 annotations disagree"):
        entities(tmp_path / "a.csv")


@each_form
def test_predictions_that_were_copied_to_annotations_are_no_corrections(entities, form):
    with pytest.raises(InputError, match="nobody has submitted this annotation"):
        entities(export := LABEL_STUDIO / f"copied{form}")
    assert entities(export, on_bad_rows="skip") == [CRLF]


@each_form
def test_skipped_and_unreached_tasks_are_left_out(entities, form):
    assert entities(LABEL_STUDIO / f"sample{form}") == [SAMPLED]


def picks_of(records, uncertainty=None):
    texts = (Text(it["text"], {name: it[name] for name in it if name != "text"}, 1) for it in records)
    return [Pick(text, [], uncertainty) for text in texts]


def test_picks_have_no_gaps_and_no_names_that_the_tools_use():
    lines = format_picks(picks_of(INPUTS), None)
    assert len({tuple(line) for line in lines}) == 1
    assert lines[0].keys().isdisjoint(("data", "filename", "upload_name"))
    assert (lines[0]["id"], lines[0]["input_data"], lines[0]["uncertainty"]) == ("a-1", "first batch", None)
    assert [(line["note"], line["pages"]) for line in lines[1:4]] == [("only here", ""), (None, ""), (None, 2)]
    [task] = format_picks(picks_of([{"text": "Ada", "ner": 1, "annotator": 2}]), LabelStudioTags("ner", "text"))
    assert task["data"] == {"text": "Ada", "uncertainty": None, "input_ner": 1, "input_annotator": 2}


@pytest.mark.parametrize("tags", [None, TAGS])
@pytest.mark.parametrize("has_terms", [False, True])
def test_picks_that_nobody_labelled_are_refused_but_can_be_excluded(read_path, tmp_path, tags, has_terms):
    term = {"start": 3, "end": 7, "text": "Mara", "label": "PER", "score": 1.0, "probability": 1.0}
    picks = picks_of(INPUTS)
    picks[0] = picks[0]._replace(entities=[term] * has_terms)
    (file := tmp_path / "picks.json").write_text(as_lines(format_picks(picks, tags)))
    with pytest.raises(InputError, match=r"^\S*picks.json has texts .* `ner-trainer review \S*picks.json --out PAGE`"):
        read_path(file, on_bad_rows="skip")
    assert all(map(ExcludedTexts(file, None).covers, (record["text"] for record in INPUTS)))
    file.write_text(as_lines(format_picks(picks_of(INPUTS, uncertainty=0.0), tags)))
    assert all(sentence.by_model for sentence in read_path(file).sentences)


@pytest.mark.parametrize("name", ["shared-all.zip", "separate-all.zip"])
def test_any_export_can_be_excluded(name):
    assert all(map(ExcludedTexts(DOCCANO / name, None).covers, (record["text"] for record in INPUTS)))

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ner_trainer import InputError, Tagger
from ner_trainer.cli import main
from tests.support.fake_hub import Repo, fake_hub

pytestmark = pytest.mark.slow

TEXT = "Judges praised Mateo Elsworthy for a patient , careful study . The river reaches the sea at Lorvaine ."
FOUND = [("Mateo Elsworthy", "PER"), ("Lorvaine", "LOC")]


@pytest.fixture
def spacy():
    import spacy

    return spacy


@pytest.fixture
def pipeline(spacy, trained_model):
    def build(model=trained_model, **config):
        nlp = spacy.blank("en")
        nlp.add_pipe("ner_trainer", config={"model": str(model), **config})
        return nlp

    return build


def named(spans):
    return [(span.text, span.label_) for span in spans]


def test_spacy_finds_the_factory_without_loading_our_dependencies():
    # spaCy loads every package's factories, and Presidio's would bring transformers.
    script = """
import importlib.metadata, sys, unittest.mock, spacy
others = [it for it in importlib.metadata.entry_points(group="spacy_factories") if it.name != "ner_trainer"]
sys.modules |= {it.module: unittest.mock.Mock() for it in others}
before = set(sys.modules)
spacy.blank("en").add_pipe("ner_trainer", config={"model": "m"})
print(*{name.split(".")[0] for name in set(sys.modules) - before})"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "ner_trainer" in loaded
    assert not {"transformers", "datasets", "pandas", "huggingface_hub", "torch"} & set(loaded)


def test_documents_get_the_taggers_entities_alone_and_in_batches(pipeline, trained_model):
    nlp, texts = pipeline(), [TEXT, "", "  \n", "The report by  Mateo Lomaxon runs to ninety pages.", TEXT]
    assert named(nlp(TEXT).ents) == FOUND
    expected = Tagger.from_pretrained(trained_model)(texts)
    for doc, entities in zip(nlp.pipe(iter(texts), batch_size=2), expected, strict=True):
        group = doc.spans["ner_trainer"]
        assert named(doc.ents) == named(group) == [(entity["text"], entity["label"]) for entity in entities]
        assert group.attrs["scores"] == pytest.approx([entity["score"] for entity in entities], abs=0.02)


def test_entities_inside_one_token_are_all_kept_with_their_own_offsets(pipeline, spacy):
    nlp, start = pipeline(), TEXT.index("praised")
    doc = nlp(spacy.tokens.Doc(nlp.vocab, ["Judges", TEXT[start:]], [True, False]))
    doc = spacy.tokens.Doc(nlp.vocab).from_bytes(doc.to_bytes())
    group = doc.spans["ner_trainer"]
    assert named(group) == [(TEXT[start:], "PER"), (TEXT[start:], "LOC")]
    assert [TEXT[first:end] for first, end in group.attrs["offsets"]] == ["Mateo Elsworthy", "Lorvaine"]
    assert named(doc.ents) == [named(group)[group.attrs["scores"].index(max(group.attrs["scores"]))]]


@pytest.mark.parametrize(("overwrite", "winner"), [(False, ("Mateo", "RULE")), (True, FOUND[0])])
def test_earlier_entities_stay_unless_ours_may_overwrite_them(pipeline, overwrite, winner):
    nlp = pipeline(overwrite_ents=overwrite)
    patterns = [{"label": "RULE", "pattern": word, "id": word} for word in ("Mateo", "river")]
    nlp.add_pipe("entity_ruler", first=True).add_patterns(patterns)
    doc = nlp(TEXT)
    assert named(doc.ents) == [winner, ("river", "RULE"), FOUND[1]]
    assert doc.ents[1].id_ == "river"
    assert named(doc.spans["ner_trainer"]) == FOUND


def test_spacy_scores_the_components_entities(pipeline, spacy):
    nlp, start = pipeline(), TEXT.index("Lorvaine")
    example = spacy.training.Example.from_dict(nlp.make_doc(TEXT), {"entities": [(start, start + 8, "LOC")]})
    scores = nlp.evaluate([example])
    assert (scores["ents_p"], scores["ents_r"]) == (0.5, 1)


@pytest.mark.parametrize("kind", ["torch", "onnx"])
def test_a_saved_pipeline_needs_nothing_outside_its_folder(pipeline, spacy, trained_model, tmp_path, kind):
    model = tmp_path / "model"
    if kind == "onnx":
        assert main(["export", str(trained_model), str(model)]) == 0
    else:
        shutil.copytree(trained_model, model)
    pipeline().to_disk(tmp_path / "saved")
    (tmp_path / "saved/ner_trainer/model/added_tokens.json").write_text("An earlier model's.")
    own_files = {file.name for file in model.iterdir()} - {"ner_trainer_onnx.json"}
    (model / "customers.csv").write_text("Not for the pipeline.")
    pipeline(model).to_disk(tmp_path / "saved")
    assert {file.name for file in (tmp_path / "saved/ner_trainer/model").iterdir()} == own_files
    shutil.rmtree(model)
    moved = (tmp_path / "saved").rename(tmp_path / "moved")
    spacy.load(moved).to_disk(moved)
    nlp = spacy.load(moved)
    assert named(nlp(TEXT).ents) == named(pickle.loads(pickle.dumps(nlp))(TEXT).ents) == FOUND


def test_a_model_from_the_hub_is_saved_too(pipeline, spacy, trained_model, tmp_path):
    with fake_hub(tmp_path / "hub") as hub:
        hub.repos["ada/tagger"] = Repo(files={file.name: file.read_bytes() for file in trained_model.iterdir()})
        pipeline("ada/tagger").to_disk(tmp_path / "saved")
    shutil.rmtree(tmp_path / "hub")
    assert named(spacy.load(tmp_path / "saved")(TEXT).ents) == FOUND


def test_a_model_of_another_task_and_a_missing_one_are_refused(pipeline, tmp_path):
    with pytest.raises(InputError, match="embeds sentence pairs, and tags no words"):
        pipeline(Path(__file__).parents[1] / "formats/1/embedder")(TEXT)
    with pytest.raises(InputError, match="does not exist"):
        pipeline(tmp_path / "missing").initialize()


def test_of_overlapping_entities_doc_ents_gets_the_outer_one_with_the_highest_score(spacy):
    nlp = spacy.blank("en")
    found = [(0, 12, "LOC", 0.6), (0, 12, "ORG", 0.7), (8, 12, "GPE", 0.9)]
    entities = [dict(zip(("start", "end", "label", "score"), entity, strict=True), probability=1) for entity in found]
    nlp.add_pipe("ner_trainer", config={"model": "unused"}).tagger = lambda text: entities
    doc = nlp("Bank of Tarn")
    assert named(doc.ents) == [("Bank of Tarn", "ORG")]
    assert [span.label_ for span in doc.spans["ner_trainer"]] == ["LOC", "ORG", "GPE"]

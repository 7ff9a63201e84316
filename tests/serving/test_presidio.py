import re
import subprocess
import sys

import pytest

import ner_trainer
from ner_trainer import InputError, Tagger, export
from tests.support.commands import ROOT
from tests.support.nested import nested_rows, train_span_model, write_spans

pytestmark = pytest.mark.slow

TEXT = "Judges praised Mateo Elsworthy for a patient , careful study . The river reaches the sea at Lorvaine ."
MASKED = "Judges praised <PER> for a patient , careful study . The river reaches the sea at <LOC> ."
# Offsets in bytes or UTF-16, or in a normalised text, would all differ from Python's after this.
AWKWARD = "👩‍👩‍👧 Zoe\u0308 ﬁled it .\r\n\r\n"
NESTED_ROWS = nested_rows("train")[:33]
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/mask-documents.md").read_text(), re.DOTALL)[1]
EXAMPLE_OUTPUT = EXAMPLE.rpartition("# ")[2]


@pytest.fixture(autouse=True)
def _no_downloads(_loopback_only, monkeypatch):
    """Take back the leave to download that slow tests get, so that the guard fails a test that tries."""
    monkeypatch.delenv("TESTS_MAY_DOWNLOAD")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def tagger(trained_model):
    return Tagger.from_pretrained(trained_model, mixed_precision="no")


@pytest.fixture(scope="module")
def span_tagger(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    model = train_span_model(write_spans(folder / "nested.jsonl", NESTED_ROWS), tiny_model(), folder / "out")
    return Tagger.from_pretrained(model, mixed_precision="no")


def engine(*recognizers, languages=("en",), **settings):
    """Return an analyser with these recognisers and Presidio's for IP addresses, which needs no network."""
    from presidio_analyzer import AnalyzerEngine, RecognizerRegistry
    from presidio_analyzer.nlp_engine import NoOpNlpEngine
    from presidio_analyzer.predefined_recognizers import IpRecognizer

    registry = RecognizerRegistry([IpRecognizer(), *recognizers], supported_languages=list(languages))
    nlp_engine = NoOpNlpEngine([{"lang_code": language, "model_name": ""} for language in languages])
    return AnalyzerEngine(registry, nlp_engine, supported_languages=list(languages), **settings)


def recognizer(model, **keywords):
    return ner_trainer.PresidioRecognizer(model, **keywords)  # on use, since Presidio takes seconds to import


def anonymize(text, results, operator="replace", *, as_documented=False, **parameters):
    from presidio_anonymizer import AnonymizerEngine, ConflictResolutionStrategy, OperatorConfig

    settings = {"conflict_resolution": ConflictResolutionStrategy.REMOVE_INTERSECTIONS} if as_documented else {}
    return AnonymizerEngine().anonymize(text, results, {"DEFAULT": OperatorConfig(operator, parameters)}, **settings)


def named(text, results):
    return [(text[result.start : result.end], result.entity_type) for result in sorted(results)]


def finding(tagger, monkeypatch, *entities):
    """Make the tagger find these (start, end, label, probability), which no small model can be trained to."""
    found = [dict(zip(("start", "end", "label", "probability"), entity, strict=True)) for entity in entities]
    monkeypatch.setattr(Tagger, "__call__", lambda self, text: found)
    return tagger


def run_without(modules, script, folder):
    """Run a script in a fresh process in which these modules cannot be imported. Return what it prints."""
    script = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n{script}"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("head", ["tagger", "span_tagger"])
def test_presidio_gives_the_taggers_entities_and_anonymises_them(head, request):
    from presidio_anonymizer import DeanonymizeEngine, OperatorConfig

    tagger, key = request.getfixturevalue(head), "sixteen byte key"
    text = AWKWARD + "\r\n\r\n".join(" ".join(words) for words, _ in NESTED_ROWS)
    entities, results = tagger(text), engine(recognizer(tagger)).analyze(text, "en")
    assert {entity["label"] for entity in entities} == tagger.types  # a span head's are nested, crossing and coincident
    assert sorted((r.start, r.end, r.entity_type, r.score) for r in results) == sorted(
        (e["start"], e["end"], e["label"], e["probability"]) for e in entities
    )

    hidden = {at for entity in entities for at in range(entity["start"], entity["end"])}
    rest = "".join(character for at, character in enumerate(text) if at not in hidden)
    assert anonymize(text, results, "redact").text.replace(" ", "") == rest.replace(" ", "")

    encrypted = anonymize(text, results, "encrypt", as_documented=True, key=key)
    assert not [entity for entity in entities if len(entity["text"]) > 8 and entity["text"] in encrypted.text]
    decrypting = {"DEFAULT": OperatorConfig("decrypt", {"key": key})}
    assert DeanonymizeEngine().deanonymize(encrypted.text, encrypted.items, decrypting).text == text


def test_terms_add_their_types_and_other_keywords_reach_the_tagger(trained_model, tmp_path):
    (terms := tmp_path / "terms.csv").write_text("name,type\nZoe\u0308,CLIENT\n", encoding="utf-8")
    ours, text = recognizer(trained_model, terms=terms, threshold=1), AWKWARD + "Ask them ."
    assert ours.get_supported_entities() == ours.supported_entities == ["CLIENT", "LOC", "ORG", "PER"]
    assert anonymize(text, engine(ours).analyze(text, "en")).text == text.replace("Zoe\u0308", "<CLIENT>")


def test_an_unlikely_entity_is_kept_unless_the_request_has_a_threshold(tagger, monkeypatch):
    analyzer = engine(recognizer(finding(tagger, monkeypatch, (0, 3, "PER", 0.0))), default_score_threshold=0.4)
    assert anonymize("Ada left", analyzer.analyze("Ada left", "en")).text == "<PER> left"
    assert analyzer.analyze("Ada left", "en", score_threshold=0.4) == []


def test_an_entity_inside_one_of_its_type_is_masked_by_the_outer_one(tagger, monkeypatch):
    text = "Bank of Tarn Mills"
    ours = recognizer(finding(tagger, monkeypatch, (0, 18, "ORG", 0.9), (8, 18, "ORG", 0.5)))
    assert named(text, engine(ours).analyze(text, "en")) == [(text, "ORG")]


def test_the_documented_setting_masks_a_chain_of_crossing_entities(tagger, monkeypatch):
    # With its defaults, Presidio 2.2.366 joins the two PER over the ORG, and leaves the h.
    text, chain = "a b c d e f g h", [(0, 7, "PER", 1), (4, 11, "ORG", 0.5), (8, 15, "PER", 0.1), (10, 13, "ORG", 0.9)]
    results = engine(recognizer(finding(tagger, monkeypatch, *chain))).analyze(text, "en")
    assert anonymize(text, results, "redact", as_documented=True).text.strip() == ""


def test_a_request_gets_only_its_types_under_their_mapped_names(tagger):
    analyzer = engine(recognizer(tagger, label_map={"PER": "PERSON", "LOC": "PLACE", "ORG": "PLACE"}))
    assert sorted(analyzer.get_supported_entities()) == ["IP_ADDRESS", "PERSON", "PLACE"]
    assert named(TEXT, analyzer.analyze(TEXT, "en")) == [("Mateo Elsworthy", "PERSON"), ("Lorvaine", "PLACE")]
    [result] = analyzer.analyze(TEXT, "en", entities=["PERSON"], return_decision_process=True)
    assert (result.entity_type, result.recognition_metadata["recognizer_name"]) == ("PERSON", "PresidioRecognizer")
    assert "as PER by" in result.analysis_explanation.textual_explanation


def test_a_request_that_would_miss_a_type_over_its_name_is_refused(tagger):
    analyzer = engine(recognizer(tagger))
    with pytest.raises(InputError, match=r"asked for PERSON, which would miss the model's PER.*\{'PER': 'PERSON'\}"):
        analyzer.analyze(TEXT, "en", entities=["PERSON", "IP_ADDRESS"])
    assert named(TEXT, analyzer.analyze(TEXT, "en", entities=["PERSON", "PER"])) == [("Mateo Elsworthy", "PER")]
    on_purpose = engine(recognizer(tagger, label_map={"PER": "PER"}))
    assert named(TEXT, on_purpose.analyze(TEXT, "en", entities=["PERSON", "LOC"])) == [("Lorvaine", "LOC")]


def test_it_works_in_another_language_in_batches_and_ad_hoc(tagger):
    from presidio_analyzer import BatchAnalyzerEngine

    analyzer = engine(recognizer(tagger, supported_language="de"), languages=["en", "de"])
    assert analyzer.analyze(TEXT, "en") == []
    found, *blank = BatchAnalyzerEngine(analyzer).analyze_iterator([TEXT, "", " \r\n"], "de")
    assert (anonymize(TEXT, found).text, blank) == (MASKED, [[], []])
    assert engine().analyze(TEXT, "en", ad_hoc_recognizers=[recognizer(tagger)]) == found


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"threshold": 0.5}, "already loaded cannot take threshold"),
        ({"label_map": {"PERSON": "PER"}}, "renames PERSON, which the model does not have.* LOC, ORG, PER"),
        ({"label_map": "PER=PERSON"}, "Pass a dict of names"),
        ({"label_map": {"PER": None}}, "Pass a dict of names"),
    ],
)
def test_wrong_keywords_are_refused(tagger, keywords, message):
    with pytest.raises(InputError, match=message):
        recognizer(tagger, **keywords)


def test_the_manuals_example_runs_offline_on_an_exported_model_without_torch(trained_model, tmp_path):
    export(trained_model, tmp_path / "out/model")
    assert run_without(["torch", "transformers"], EXAMPLE, tmp_path) == EXAMPLE_OUTPUT


def test_without_the_extra_only_making_a_recogniser_is_refused(tmp_path):
    script = """
import pydoc, ner_trainer
from ner_trainer import *
assert "class PresidioRecognizer" in pydoc.render_doc(ner_trainer, renderer=pydoc.plaintext)
try:
    PresidioRecognizer("model")
except InputError as error:
    print(error, end="")
"""
    message = run_without(["presidio_analyzer", "presidio_anonymizer"], script, tmp_path)
    assert message.startswith("PresidioRecognizer needs presidio_analyzer")
    assert message.endswith('pip install ".[presidio]"')

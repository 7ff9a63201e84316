"""What is saved is what sentence-transformers loads, and what it saved is respected."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, BartConfig, GPTNeoConfig

from ner_trainer import Embedder, InputError, TrainConfig, read_corpus
from ner_trainer.cli import main
from ner_trainer.engine.model import with_defaults
from ner_trainer.tasks.pairs import PairPredictor
from ner_trainer.tasks.pairs.model import Pipeline, build_encoder
from tests.support.commands import flags
from tests.support.models import FAMILIES, download, family_parts
from tests.support.pairs import sample_pairs, write_pairs
from tests.support.ranks import train_with
from tests.support.scoring import scores_of

TEXTS = ["Ada met Bo in Oslo .", "No", "a much longer text , " * 30]
FAMILY_MARKS = {"gpt2": pytest.mark.floors, "bert": pytest.mark.exhaustive}  # the other tests here train a BERT


def assert_same_embeddings(folder):
    ours, theirs = Embedder.from_pretrained(folder, mixed_precision="no")(TEXTS), SentenceTransformer(str(folder))
    np.testing.assert_allclose(ours, theirs.encode(TEXTS), atol=1e-4)
    return theirs


@pytest.mark.parametrize("family", [pytest.param(it, marks=FAMILY_MARKS.get(it, pytest.mark.slow)) for it in FAMILIES])
def test_every_family_trains_and_loads_in_sentence_transformers(options, tiny_model, family):
    options |= {"model_name_or_path": tiny_model(family, head=False), "max_train_steps": 2, "max_length": 64}
    loaded = assert_same_embeddings(train_with(options).model_dir)
    assert loaded[1].pooling_mode == ("lasttoken" if family == "gpt2" else "mean")


def test_pooling_normalisation_and_lora_are_saved(options):
    loaded = assert_same_embeddings(
        train_with(options | {"pooling": "first", "normalize": True, "lora_rank": 2}).model_dir
    )
    assert loaded[1].pooling_mode == "cls"
    assert np.linalg.norm(loaded.encode("No")) == pytest.approx(1)


def with_sentence_transformer(options, folder, *steps):
    encoder = modules.Transformer(str(options["model_name_or_path"]), max_seq_length=24)
    SentenceTransformer(modules=[encoder, *steps]).save(str(folder), create_model_card=False)
    return options | {"model_name_or_path": folder, "max_train_steps": 1}


def test_an_existing_models_pipeline_is_kept_and_cut_texts_are_counted(options, pairs, tmp_path, caplog):
    options = with_sentence_transformer(options, tmp_path / "theirs", modules.Pooling(32, "cls"), modules.Normalize())
    loaded = assert_same_embeddings(train_with(options).model_dir)
    assert (loaded[1].pooling_mode, len(loaded), loaded.max_seq_length) == ("cls", 3, 24)
    cut = sum(len(loaded.tokenizer(text)["input_ids"]) > 24 for pair in pairs for text in pair)
    assert f"{cut} texts of 66 had to be cut at 24 subwords" in caplog.text


@pytest.mark.parametrize(
    ("steps", "named"),
    [([modules.Pooling(32, "max")], "pooling max"), ([modules.Pooling(32), modules.Dense(32, 8)], "a Dense step")],
)
def test_a_step_that_cannot_be_trained_is_dropped_only_on_request(options, build_task, tmp_path, steps, named):
    options = with_sentence_transformer(options, tmp_path / "theirs", *steps)
    with pytest.raises(InputError, match=f"{named}.*pass --pooling"):
        build_task(options)
    task = build_task(options | {"pooling": "mean"})
    task.save_model(task.build_model(), tmp_path / "saved")
    assert len(assert_same_embeddings(tmp_path / "saved")) == 2


def test_scores_on_any_scale_give_the_same_cosines_to_learn(options, build_task, tmp_path, caplog):
    caplog.set_level("INFO", "ner_trainer")
    pairs = sample_pairs(33, scored=True)
    to_five = build_task(options | {"train_file": write_pairs(tmp_path / "five.csv", pairs)})
    assert "Scores from 0 to 5 are rescaled" in caplog.text
    shifted = write_pairs(tmp_path / "shifted.csv", [[*texts, 10 + 4 * score] for *texts, score in pairs])
    stated = build_task(options | {"train_file": shifted, "score_range": "10,30"})
    for task in (to_five, stated):
        np.testing.assert_allclose(task.splits["train"].targets, [score / 5 for *_, score in pairs], atol=1e-6)


@pytest.mark.parametrize("change", [{"batch_size": 1}, {"batch_size": None, "per_device_train_batch_size": 1}])
def test_a_batch_without_negatives_is_refused(options, change):
    with pytest.raises(InputError, match="larger --batch_size"):
        train_with(options | change)


def test_a_model_without_a_text_encoder_is_refused():
    with pytest.raises(InputError, match="no text encoder for bart"):
        build_encoder("", BartConfig(), pretrained=False)


def test_a_plan_is_for_the_models_own_length(options, tmp_path, capsys):
    def activations(max_length):
        Pipeline("mean", max_length=max_length).save(folder, 32)
        assert main(["plan", "--task=pairs", f"--model_name_or_path={folder}", "--gpu_memory=16", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["breakdown"]["activations"]

    folder = shutil.copytree(options["model_name_or_path"], tmp_path / "model")
    assert activations(256) > 3 * activations(64)


@pytest.mark.parametrize(
    ("scored", "score"),
    [pytest.param(True, "spearman", marks=pytest.mark.floors), pytest.param(False, "mrr", marks=pytest.mark.slow)],
)
def test_the_commands_recognise_a_pairs_model(options, pairs, tmp_path, capsys, score):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    assert score in run("train", *flags(options | {"test_file": options["train_file"], "num_train_epochs": 8}))
    model, file, exact = options["output_dir"] / "model", options["train_file"], "--mixed_precision=no"
    scores = json.loads(run("evaluate", model, file, exact, "--json", "--report", tmp_path / "report.html"))
    assert scores == pytest.approx(json.loads((options["output_dir"] / "metrics.json").read_text())["test"], abs=1e-4)
    untrained = json.loads(run("evaluate", options["model_name_or_path"], file, "--task=pairs", "--json"))
    assert scores[score] > untrained[score] + 0.03
    assert score in (tmp_path / "report.html").read_text().lower()
    rows = list(map(json.loads, run("predict", model, file, exact).splitlines()))
    assert [[row["sentence1"], row["sentence2"]] for row in rows] == [pair[:2] for pair in pairs]
    assert [row["line"] for row in rows] == list(range(2, 35))
    first, second = (
        np.array(json.loads(run("predict", model, "--text", text, exact))["embedding"]) for text in pairs[0][:2]
    )
    assert rows[0]["score"] == pytest.approx(first @ second / np.linalg.norm(first) / np.linalg.norm(second), abs=1e-4)


@pytest.mark.slow
def test_a_tiny_gpt_neo_with_local_attention_trains_and_loads_in_sentence_transformers(options, tmp_path):
    tokenizer, _ = family_parts("gpt2")
    shape = {"hidden_size": 32, "num_layers": 2, "num_heads": 2, "attention_types": [[["global", "local"], 1]]}
    config = GPTNeoConfig(vocab_size=len(tokenizer), window_size=16, bos_token_id=0, eos_token_id=0, **shape)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModel.from_config(config).save_pretrained(folder := tmp_path / "neo")
    tokenizer.save_pretrained(folder)
    options |= {"model_name_or_path": folder, "max_length": 64, "test_file": options["train_file"]}
    before = scores_of(PairPredictor(str(folder), "cpu", 64, "no"), read_corpus(options["train_file"], task="pairs"))
    result = train_with(options | {"learning_rate": 3e-3, "num_train_epochs": 12})
    assert result.metrics["test"]["mrr"] > before["mrr"] + 0.1
    assert assert_same_embeddings(result.model_dir)[1].pooling_mode == "lasttoken"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gpt_neo_learns_from_pairs(options):
    name = download("EleutherAI/gpt-neo-125m")
    before = scores_of(
        PairPredictor(name, "cpu", mixed_precision="no"), read_corpus(options["train_file"], task="pairs")
    )
    options |= {"model_name_or_path": name, "learning_rate": 1e-4, "batch_size": 8, "max_train_steps": 8}
    result = train_with(options | {"test_file": options["train_file"]})
    assert result.metrics["test"]["mrr"] > before["mrr"] + 0.1
    assert assert_same_embeddings(result.model_dir)[1].pooling_mode == "lasttoken"


def test_a_model_that_embeds_texts_already_gets_a_lower_default_rate(options, build_task, tmp_path):
    Pipeline("mean").save(tuned := shutil.copytree(options["model_name_or_path"], tmp_path / "tuned"), 32)
    plain = options | {"learning_rate": None}
    runs = [plain, plain | {"model_name_or_path": tuned}, options | {"model_name_or_path": tuned}]
    assert [with_defaults(TrainConfig(**run), build_task(run), 1).learning_rate for run in runs] == [3e-4, 1e-4, 1e-2]

"""`Tagger.from_model`, and a `Tagger` in place of a model's folder."""

import copy
import json

import pytest
import torch
import transformers

import ner_trainer
from ner_trainer import InputError, Tagger, audit, compare, evaluate, export, predict, redact, sample, score, suggest
from tests.support.ranks import outcomes_on
from tests.support.sample import SAMPLE, sample_rows

TEST = SAMPLE / "test.csv"
TEXTS = [" ".join(words) for words, _ in sample_rows("test")]
FP32 = {"mixed_precision": "no"}


def load(folder):
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def spans(tagged):
    return [[(it["start"], it["end"], it["label"]) for it in entities] for entities in tagged]


@pytest.fixture
def terms(tmp_path):
    (tmp_path / "terms.csv").write_text("name,type\nthe,WORD\n")
    return tmp_path / "terms.csv"


@pytest.mark.floors
def test_a_model_in_memory_tags_as_its_folder_does_and_is_left_as_it_was(trained_model):
    model, tokenizer = load(trained_model)
    model.config.architectures = ["BertForMaskedLM"]
    model.train().bert.embeddings.eval()
    model.dropout.p = 0.5

    def state():
        layers = [(type(layer), layer.training, sorted(vars(layer))) for layer in model.modules()]
        weights = [(it.data_ptr(), it.dtype, it.requires_grad, it.grad) for it in model.parameters()]
        settings = tokenizer.backend_tokenizer.to_str(), tokenizer("a [SEP]")["input_ids"], model.config.to_dict()
        return layers, weights, settings, torch.get_rng_state().tolist()

    expected, before = Tagger.from_pretrained(trained_model, **FP32)(TEXTS), state()
    tagger = Tagger.from_model(model, tokenizer)
    assert spans(tagger(TEXTS)) == spans(expected)
    assert tagger(TEXTS[0])[0]["probability"] == pytest.approx(expected[0][0]["probability"], abs=1e-3)
    assert tagger.types == {"PER", "ORG", "LOC"}
    assert state() == before
    model(torch.tensor([[2, 5, 3]]), labels=torch.tensor([[0, 1, 2]])).loss.backward()


def test_it_follows_the_weights_and_the_scheme_that_they_learn(trained_model, tiny_model, monkeypatch):
    model, tokenizer = load(tiny_model())
    model.classifier.bias.data[-1] = 100  # all O, so that nothing shows its scheme
    tagger = Tagger.from_model(model, tokenizer)
    assert not any(tagger(TEXTS))
    assert tagger._predictor.codec.decoder.iob1
    model.load_state_dict(load(trained_model)[0].state_dict())
    learnt = [" ".join(words) for words, _ in sample_rows("train")[:8]]  # the tiny model knows no other sentences
    monkeypatch.setattr("ner_trainer.tasks.ner.predictor.PROBES", learnt)
    assert spans(tagger(TEXTS)) == spans(Tagger.from_pretrained(trained_model, **FP32)(TEXTS))
    assert not tagger._predictor.codec.decoder.iob1


def test_it_finds_the_model_inside_wrappers(trained_model, tmp_path):
    peft = pytest.importorskip("peft")
    model, tokenizer = load(trained_model)
    expected = spans(Tagger.from_model(model, tokenizer)(TEXTS))
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="TOKEN_CLS"))
    tagger = Tagger.from_model(torch.nn.DataParallel(adapted), tokenizer)
    assert spans(tagger(TEXTS)) == expected
    with pytest.raises(InputError, match="adapters"):
        export(tagger, tmp_path / "out", format="mlflow")


def test_what_is_no_tagging_model_is_refused(trained_model):
    model, tokenizer = load(trained_model)
    unnamed = copy.deepcopy(model)
    unnamed.config.id2label = {number: f"LABEL_{number}" for number in range(7)}
    for wrong, message in ((model.bert, "not a BertModel"), ("out/model", "from_pretrained"), (unnamed, "id2label")):
        with pytest.raises(InputError, match=message):
            Tagger.from_model(wrong, tokenizer)
    for call in (lambda: evaluate(model, TEST), lambda: compare(model, trained_model, TEST)):
        with pytest.raises(InputError, match=r"Tagger\.from_model\(model, tokenizer\)"):
            call()
    with pytest.raises(InputError, match="cannot take max_length"):
        evaluate(Tagger.from_model(model, tokenizer), TEST, max_length=32)


def test_a_learnt_prompt_and_parts_that_do_not_fit_are_refused(trained_model):
    peft = pytest.importorskip("peft")
    model, tokenizer = load(trained_model)
    prompted = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="TOKEN_CLS", num_virtual_tokens=2))
    with pytest.raises(InputError, match="learnt prompt"):
        Tagger.from_model(prompted, tokenizer)
    model, _ = load(trained_model)
    model.classifier = torch.nn.Linear(model.config.hidden_size, 3)
    with pytest.raises(InputError, match="scores 3 labels"):
        Tagger.from_model(model, tokenizer)("Ada left.")
    tokenizer.add_tokens([f"zz{number}" for number in range(model.config.vocab_size)])
    with pytest.raises(InputError, match="resize_token_embeddings"):
        Tagger.from_model(model, tokenizer)(f"zz{model.config.vocab_size - 1}")


def test_every_function_gives_for_a_tagger_what_it_gives_for_the_folder(trained_model, tmp_path):
    tagger = Tagger.from_pretrained(trained_model)
    assert evaluate(tagger, TEST, report=tmp_path / "page.html") == evaluate(trained_model, TEST)
    assert audit(tagger, TEST) == audit(trained_model, TEST)
    assert compare(tagger, trained_model, TEST) == compare(trained_model, trained_model, TEST)
    assert predict(tagger, TEXTS, threshold=0.9) == predict(trained_model, TEXTS, threshold=0.9)
    assert suggest(tagger, TEXTS, count=3) == suggest(trained_model, TEXTS, count=3)
    assert sample(TEXTS, count=3, model=tagger) == sample(TEXTS, count=3, model=trained_model)


def test_what_a_model_in_memory_trained_on_is_unknown(trained_model, tmp_path):
    tagger, data = Tagger.from_model(*load(trained_model)), SAMPLE / "train.csv"
    assert evaluate(trained_model, data)["seen_in_training"] == 400
    assert evaluate(tagger, data, report=tmp_path / "page.html")["seen_in_training"] is None


def test_a_tagger_is_scored_by_what_it_gives(trained_model, terms, tmp_path):
    tagger = Tagger.from_pretrained(trained_model, threshold=0.9, terms=terms)
    tagged = predict(tagger, TEXTS)
    assert [line["entities"] for line in tagged] == tagger(TEXTS)
    expected = score(TEST, tagged)
    assert "WORD" in expected["per_type"]
    assert expected["recall"] < evaluate(trained_model, TEST)["recall"]
    assert evaluate(tagger, TEST)["per_type"] == expected["per_type"]
    assert compare(trained_model, tagger, TEST)["b"] == expected["f1"]
    assert evaluate(tagger, TEST, threshold=0.1)["recall"] > expected["recall"]
    for refused in (lambda: evaluate(tagger, TEST, report=tmp_path / "page"), lambda: export(tagger, tmp_path / "out")):
        with pytest.raises(InputError, match="terms"):
            refused()


def test_redact_masks_a_taggers_terms_and_ignores_its_threshold(trained_model, terms, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    redact(Tagger.from_pretrained(trained_model, threshold=1, terms=terms), tmp_path / "in.txt", tmp_path / "a")
    redact(trained_model, tmp_path / "in.txt", tmp_path / "b", terms=terms)
    assert (masked := (tmp_path / "a/in.txt").read_text()) == (tmp_path / "b/in.txt").read_text()
    assert all(placeholder in masked for placeholder in ("[WORD]", "[PER]"))


def test_a_model_in_memory_is_exported_and_deployed(trained_model, tmp_path):
    model, tokenizer = load(trained_model)
    model.config.architectures = None
    tagger = Tagger.from_model(model, tokenizer)
    export(tagger, tmp_path / "mlflow", format="mlflow")
    ner_trainer.azure_endpoint(tagger, tmp_path / "endpoint")
    assert model.config.architectures is None
    for folder in (tmp_path / "mlflow/model", tmp_path / "endpoint/model"):
        assert json.loads((folder / "config.json").read_text())["architectures"] == ["BertForTokenClassification"]
        assert spans(Tagger.from_pretrained(folder, **FP32)(TEXTS)) == spans(tagger(TEXTS))


def tag_around_a_sharded_step(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    model, tokenizer = load(folder)
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.bert.encoder.layer, model):
        fully_shard(module, mesh=mesh)
    optimizer, tagger = torch.optim.SGD(model.parameters(), 10), Tagger.from_model(model, tokenizer)
    before = spans(tagger(TEXTS))
    model(torch.tensor([[2, 5, 3]]), labels=torch.tensor([[1, 1, 1]])).loss.backward()
    optimizer.step()
    return before, spans(tagger(TEXTS))


@pytest.mark.distributed
def test_it_follows_a_model_that_fsdp_has_sharded(trained_model):
    [(before, after), other_rank] = outcomes_on(2, tag_around_a_sharded_step, trained_model)
    assert before == spans(Tagger.from_model(*load(trained_model))(TEXTS)) != after
    assert other_rank == (before, after)

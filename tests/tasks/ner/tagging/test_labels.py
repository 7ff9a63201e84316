import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from ner_trainer import TrainConfig, read_corpus, train
from ner_trainer.runtime.pretrained import load_tokenizer
from ner_trainer.tasks.ner.task import NerTask
from tests.support.models import FAMILIES
from tests.support.sample import LABELS, write_csv

ROWS = [(["Mara", "sails", "Gull"], ["B-PER", "O", "B-SHIP"]), (["To", "Quenby"], ["O", "B-LOC"])]


def head_of(folder):
    weights = load_file(f"{folder}/model.safetensors")
    return torch.cat([weights["classifier.weight"], weights["classifier.bias"][:, None]], dim=1)


def test_added_types_leave_the_rows_of_the_others(trained_model, options, tmp_path, caplog):
    options |= {"train_file": write_csv(tmp_path / "new.csv", ROWS), "model_name_or_path": trained_model}
    caplog.set_level("INFO", "ner_trainer")
    model = train(TrainConfig(**options | {"learning_rate": 1e-9}, keep_types=False)).model_dir
    labels = json.loads((model / "config.json").read_text())["label2id"]
    assert len(labels) == len(LABELS)  # so the old head would have fitted as it was
    old, new = head_of(trained_model), head_of(model)
    for label, row in labels.items():
        equal = [LABELS[number] for number in range(len(old)) if torch.allclose(old[number], new[row], atol=1e-6)]
        assert equal == ([] if "SHIP" in label else [label])
    assert "keeps LOC, PER; adds SHIP; drops (the training data has none) ORG" in caplog.text


@pytest.mark.parametrize(
    ("earlier", "sources"),
    [
        ("O I-SHIP B-SHIP I-PER B-PER I-LOC B-LOC", {"O": [0], "B-SHIP": [2], "I-PER": [3], "B-LOC": [6]}),
        ("O B-PER I-PER L-PER U-PER X [PAD]", {"O": [0], "B-PER": [1, 4], "I-PER": [2, 3]}),
        ("PER LOC O a b c d", {"O": [2], "B-PER": [0], "I-PER": [0], "B-LOC": [1]}),
    ],
)
def test_rows_are_matched_across_orders_and_schemes(tiny_model, tmp_path, earlier, sources):
    config = shutil.copytree(tiny_model(), tmp_path / "hub") / "config.json"
    labels = {"id2label": dict(enumerate(earlier.split())), "label2id": None}
    config.write_text(json.dumps(json.loads(config.read_text()) | labels))
    corpora = {"train": read_corpus(write_csv(tmp_path / "new.csv", ROWS))}
    model = NerTask(TrainConfig(model_name_or_path=config.parent), corpora).build_model()
    for label, rows in sources.items():
        assert torch.equal(
            model.classifier.weight[model.config.label2id[label]], head_of(tiny_model())[rows, :-1].mean(0)
        )


@pytest.mark.floors
@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_head_can_change_its_size(tiny_model, tmp_path, family):
    corpora = {"train": read_corpus(write_csv(tmp_path / "new.csv", ROWS[:1]))}
    model = NerTask(TrainConfig(model_name_or_path=tiny_model(family)), corpora).build_model()
    input_ids = load_tokenizer(tiny_model(family))("Mara", return_tensors="pt")["input_ids"]
    assert model(input_ids, labels=torch.zeros_like(input_ids)).logits.shape[-1] == 5
    assert torch.equal(model.classifier.weight[-1], head_of(tiny_model(family))[-1, :-1])

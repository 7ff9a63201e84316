"""How windows reach a PyTorch model changes the time, and never the entities."""

import json
import pickle
import subprocess
import sys
from itertools import chain

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ner_trainer import Tagger
from ner_trainer.runtime.batching import GROUPED_BY_LENGTH, RowShape, cut_end_to_end
from ner_trainer.tasks.ner.model import TorchNerRuntime
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.splitting import Passage
from tests.support.sample import sample_rows

pytestmark = pytest.mark.floors

SENTENCES = [words for words, _ in sample_rows("train")[:60]]
TEXTS = [*map(" ".join, SENTENCES), " ".join(chain(*SENTENCES)).replace(".", ",")]
AS_ON_A_GPU = RowShape(packing=True, max_row_length=512).cut


@pytest.fixture
def predictor(trained_model):
    return Predictor(str(trained_model), "cpu", mixed_precision="no")


@pytest.mark.parametrize("cut", [cut_end_to_end, AS_ON_A_GPU, GROUPED_BY_LENGTH.cut])
def test_every_layout_gives_the_entities_of_transformers_own_layers(trained_model, predictor, monkeypatch, cut):
    monkeypatch.setattr("ner_trainer.tasks.ner.model.use_fused_layers", lambda model: None)
    plain = Tagger.from_pretrained(trained_model, device="cpu", mixed_precision="no")
    expected = [[pytest.approx(entity, abs=2e-4) for entity in plain(text)] for text in TEXTS]
    monkeypatch.setattr("ner_trainer.tasks.ner.predictor.SUBWORDS_AT_ONCE", 500)
    predictor.runtime.cut, predictor.runtime.budget.max_tokens = cut, 200
    assert sum(map(len, expected)) > 100
    assert Tagger(predictor)(TEXTS) == expected


@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS])
def test_a_gpus_layout_reads_no_value_before_the_outputs(predictor, texts):
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            names.add(operation.__name__.partition(".")[0])
            return operation(*arguments, **keywords or {})

    names, predictor.runtime.cut = set(), AS_ON_A_GPU
    with Recording():
        Tagger(predictor)(texts)
    assert "index_select" in names
    assert not names & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal"}


def test_no_window_is_lost_when_memory_runs_out_between_micro_batches(predictor, monkeypatch):
    def third_fails(runtime, *arguments, start=TorchNerRuntime._start):
        calls.append(None)
        if len(calls) == 3:
            raise torch.OutOfMemoryError
        return start(runtime, *arguments)

    predictor.runtime.budget.max_tokens, calls = 300, []
    expected = [[pytest.approx(entity, abs=2e-4) for entity in own] for own in Tagger(predictor)(TEXTS[:-1])]
    monkeypatch.setattr(TorchNerRuntime, "_start", third_fails)
    assert Tagger(predictor)(TEXTS[:-1]) == expected
    assert predictor.runtime.budget.recoveries == 1


def test_a_stream_is_read_only_a_little_ahead(predictor, monkeypatch):
    monkeypatch.setattr("ner_trainer.tasks.ner.predictor.SUBWORDS_AT_ONCE", 100)
    passages = map(Passage.of_words, SENTENCES * 100)
    next(predictor.read(passages))
    assert len(list(passages)) > 90 * len(SENTENCES)


def test_a_pickled_tagger_tags_in_another_process(predictor):
    code = "import json, pickle, sys; print(json.dumps(pickle.load(sys.stdin.buffer)(sys.argv[1:])))"
    tagger = Tagger(predictor)
    done = subprocess.run([sys.executable, "-c", code, *TEXTS[:5]], input=pickle.dumps(tagger), capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[pytest.approx(it, abs=2e-4) for it in own] for own in tagger(TEXTS[:5])]

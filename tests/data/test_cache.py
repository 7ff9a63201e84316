import os
import resource
import signal
import time

import pyarrow as pa
import pytest

from ner_trainer import InputError, read_corpus
from ner_trainer.data.spans import Span
from ner_trainer.tasks.ner.predictor import Predictor
from tests.support.ranks import outcomes_on
from tests.support.sample import SAMPLE, sample_rows, write_csv
from tests.support.scoring import score_spans, scores_of


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "ner_trainer"


def end_of_first_batch(path):
    with pa.OSFile(str(path)) as file:
        pa.ipc.open_stream(file).read_next_batch()
        return file.tell()


@pytest.mark.parametrize(
    "size",
    [
        pytest.param(end_of_first_batch, id="a batch"),  # the hardest to notice, since what is left is valid Arrow
        pytest.param(lambda path: 0, id="0", marks=pytest.mark.exhaustive),
        pytest.param(lambda path: 1000, id="1000", marks=pytest.mark.exhaustive),
    ],
)
def test_a_truncated_file_is_made_again(cache, trained_model, tmp_path, size):
    data, predictor = write_csv(tmp_path / "data.csv", sample_rows("train") * 6), Predictor(str(trained_model))
    scores = scores_of(predictor, read_corpus(data))
    for path in cache.glob("*.arrow"):
        os.truncate(path, size(path))
    assert scores_of(predictor, read_corpus(data)) == scores


@pytest.mark.floors
def test_a_corrupted_file_is_made_again(cache, trained_model):
    predictor = Predictor(str(trained_model))
    scores = scores_of(predictor, read_corpus(SAMPLE / "train.csv"))
    for path in cache.glob("*.arrow"):
        with path.open("r+b") as file:
            file.seek(4000)
            file.write(bytes(9000))
    assert scores_of(predictor, read_corpus(SAMPLE / "train.csv")) == scores


@pytest.mark.floors
def test_files_are_kept_for_a_week_after_their_last_use(cache):
    def path_of(name):
        return read_corpus(SAMPLE / name).cache_files[0]["filename"]

    paths = [path_of(name) for name in ("train.csv", "validation.csv", "test.csv")]
    for path, days in zip(paths, (8, 6, 6), strict=True):
        os.utime(path, (time.time() - days * 24 * 3600,) * 2)
    path_of("test.csv")
    assert list(map(os.path.exists, paths)) == [False, True, True]
    assert time.time() - os.path.getatime(paths[2]) < 3600  # noqa: PTH203


def with_small_files(limit, action, *arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    action(*arguments)


def evaluate(model, data):
    scores_of(Predictor(str(model)), read_corpus(data))


@pytest.mark.parametrize("full_at", ["the corpus", "its subwords"])
def test_a_full_cache_is_refused_with_the_variable_that_moves_it(trained_model, tmp_path, full_at):
    data = write_csv(tmp_path / "data.csv", [(["qzx" * 30, "a"], ["B-PER", "O"])] * 500)  # each letter is a subword
    [error] = outcomes_on(
        1, with_small_files, 30_000 if full_at == "the corpus" else 150_000, evaluate, trained_model, data
    )
    assert isinstance(error, InputError)
    assert "HF_DATASETS_CACHE" in str(error)


def test_a_cache_that_cannot_be_made_is_refused_and_scoring_needs_none(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", SAMPLE / "test.csv")
    monkeypatch.setattr("evaluate.config.HF_METRICS_CACHE", SAMPLE / "test.csv")
    with pytest.raises(InputError, match="set HF_DATASETS_CACHE"):
        read_corpus(SAMPLE / "test.csv")
    assert score_spans([[Span(0, 1, "PER")]], [[Span(0, 1, "PER")]])["f1"] == 1


def test_a_cache_that_an_earlier_release_left_open_is_closed(cache, trained_model):
    cache.mkdir(parents=True, mode=0o755)
    scores_of(Predictor(str(trained_model)), read_corpus(SAMPLE / "test.csv"))
    assert {path.stat().st_mode & 0o077 for path in (cache, *cache.glob("*.arrow"))} == {0}


def test_another_users_cache_is_not_used(cache, monkeypatch):
    cache.mkdir(parents=True)
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)  # so no folder here is this user's
    assert len(read_corpus(SAMPLE / "test.csv")) == 70
    assert not list(cache.parent.rglob("*.arrow"))

import pytest

from tests.support.nested import nested_rows, train_span_model, write_spans


@pytest.fixture(scope="session")
def nested_file(tmp_path_factory):
    """33 sentences, so that batches of 16 end each epoch with a single one."""
    return write_spans(tmp_path_factory.mktemp("nested") / "train.jsonl", nested_rows("train")[:33])


@pytest.fixture
def options(options, nested_file):
    return options | {"train_file": nested_file, "head": "spans"}


@pytest.fixture(scope="session")
def span_model(tiny_model, nested_file, tmp_path_factory):
    """A tiny model that has learnt `nested_file` by heart."""
    return train_span_model(nested_file, tiny_model(), tmp_path_factory.mktemp("span_model"))

import pytest

from tests.support.sample import write_raw


@pytest.fixture
def distil_options(options, trained_model, tmp_path):
    """`options`, with a teacher and 40 raw sentences."""
    raw = write_raw(tmp_path / "raw.txt")
    return options | {"teacher": trained_model, "unlabelled_file": raw}

import io
import json

import pytest

from ner_trainer import InputError
from ner_trainer.serving.answering import Limits, Query, read_query

LIMITS = Limits(max_texts=3, max_characters=300)


def read(body, keys=("text", "text_pair")):
    return read_query(
        io.BytesIO(body if isinstance(body, bytes) else json.dumps(body, indent=8).encode()), LIMITS, keys
    )


@pytest.mark.parametrize(
    ("body", "query"),
    [
        ({"text": ""}, Query([""], None, True)),
        ({"text": ["a"]}, Query(["a"], None, False)),
        ({"text": "a", "text_pair": "b"}, Query(["a"], ["b"], True)),
        ({"text": ["😀" * 50] * 3, "text_pair": ["😀" * 50] * 3}, Query(["😀" * 50] * 3, ["😀" * 50] * 3, False)),
        ('\ufeff{"text": "é"}'.encode(), Query(["é"], None, True)),
    ],
)
def test_a_request_within_the_limits_is_read(body, query):
    assert read(body) == query


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b" \n", "is empty"),
        (b'{"text": "a', "not JSON"),
        ('{"text": "é"}'.encode("latin-1"), "not JSON in UTF-8"),
        (b"[" * 3000, "not JSON"),
        (["a"], 'not an object with the key "text"'),
        ({"texts": ["a"]}, 'not an object with the key "text"'),
        ({"text": "a", "threshold": 0.9}, "takes no 'threshold'"),
        ({"text": []}, "empty list"),
        ({"text": None}, "neither a string nor"),
        ({"text": ["a", 1]}, "neither a string nor"),
        ({"text": ["a", "b"], "text_pair": "c"}, "Send as many"),
        ({"text": ["a"] * 4}, "4 texts, and the limit is 3"),
        ({"text": "a" * 200, "text_pair": "b" * 101}, "301 characters, and the limit is 300"),
        (b" " * 10**6, "1,000,000 bytes, too many"),
    ],
)
def test_a_refusal_names_its_cause(body, cause):
    with pytest.raises(InputError, match=cause):
        read(body)


def test_only_a_model_of_pairs_takes_a_partner():
    with pytest.raises(InputError, match="takes no 'text_pair'"):
        read({"text": "a", "text_pair": "b"}, ["text"])

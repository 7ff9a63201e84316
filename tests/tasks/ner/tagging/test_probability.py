from collections import Counter
from itertools import product

import numpy as np
import pytest

from ner_trainer.data.spans import Span
from ner_trainer.tasks.ner.tag_decoding import TagCodec

WORDS = 4


def decoded(scores, codec):
    return next(codec.read([([], [scores])]))


def spelt(tags, start, end, name, opening):
    """Whether these words spell one whole entity, by the rules of the scheme that `opening` and the tags imply."""
    own = [tag[0] if tag[2:] == name else "O" for tag in ["O", *tags, "O"]]
    before, (first, *rest), after = own[start], own[start + 1 : end + 1], own[end + 1]
    if opening == "BS":
        return "".join([first, *rest]) == ("B" + "I" * (len(rest) - 1) + "E" if rest else "S")
    return first in opening and set(rest) <= {"I"} and after != "I" and (first == "B" or before == "O")


@pytest.mark.parametrize(("prefixes", "opening"), [("BI", "B"), ("BI", "BI"), ("I", "I"), ("BIES", "BS")])
def test_a_span_has_the_summed_probability_of_the_valid_sequences_that_spell_it(prefixes, opening):
    labels = ["O", "S-Y", *(f"{prefix}-X" for prefix in prefixes)]
    likely = np.random.default_rng(0).dirichlet(np.ones(len(labels)), WORDS)
    prediction = decoded(np.log(likely).astype(np.float32), TagCodec(labels, maybe_iob1=opening == "BI"))
    spans, expected = [Span(start, end, "X") for end in range(WORDS + 1) for start in range(end)], Counter()
    for path in product(range(len(labels)), repeat=WORDS):
        tags = [labels[label] for label in path]
        found = [span for span in spans if spelt(tags, *span, opening)]
        if sum(span.end - span.start for span in found) == sum(tag.endswith("X") for tag in tags):  # it is valid
            expected.update(dict.fromkeys([*found, "all"], likely[range(WORDS), path].prod()))
    assert [prediction.probability(span) for span in spans] == pytest.approx(
        [expected[span] / expected["all"] for span in spans], abs=1e-6
    )
    likely_enough = {span: share for span in spans if (share := expected[span] / expected["all"]) > 1e-3}
    assert {span: p for span, p in prediction.likely_spans().items() if span.type == "X"} == pytest.approx(
        likely_enough, abs=1e-6
    )


def test_a_long_sentence_whose_likeliest_tags_are_never_valid_does_not_underflow():
    scores = np.tile(np.array([[0, -60, -60], [-60, -50, 0]], dtype=np.float32), (2000, 1))
    prediction = decoded(scores, TagCodec(["O", "B-X", "I-X"]))
    assert [prediction.probability(span) for span in prediction.entities] == pytest.approx([1] * 2000, abs=1e-3)


def worst_doubt(prediction, gold):
    return max(prediction.doubt(gold).by_word)


def test_doubt_is_the_odds_per_word_of_the_worst_dispute_and_lower_where_nothing_is_predicted():
    likely = np.array([[0.1, 0.8, 0.1], [0.25, 0.05, 0.7], [0.9, 0.05, 0.05], [0.99, 0.01, 1e-9]], dtype=np.float32)
    prediction, found = decoded(np.log(likely), TagCodec(["O", "B-X", "I-X"])), Span(0, 2, "X")
    assert prediction.log_probability() == pytest.approx(np.log(0.8 * 0.7 * 0.9 * 0.99))
    assert worst_doubt(prediction, [found]) == worst_doubt(prediction, [found, Span(1, 2, "X")]) == pytest.approx(0.3)
    assert worst_doubt(prediction, [Span(0, 2, "unknown")]) == pytest.approx(0.1)
    odds = {(): (8 * 2.8) ** 0.5, (Span(0, 1, "X"),): 2.8**0.5, (found, Span(3, 4, "X")): 99**0.4}
    assert {gold: worst_doubt(prediction, gold) for gold in odds} == pytest.approx(
        {g: it / (1 + it) for g, it in odds.items()}
    )


@pytest.mark.parametrize("tags", [["B-X", "E-X", "O", "S-X"], ["I-X", "I-X", "O", "I-X"]])
def test_a_model_of_another_scheme_does_not_doubt_what_it_finds(tags):
    labels = sorted({*tags, "I-X", "B-X"})
    scores = np.log([[0.96 if label == tag else 0.01 for label in labels] for tag in tags])
    prediction = decoded(scores, TagCodec(labels, maybe_iob1=True))
    assert worst_doubt(prediction, [Span(0, 2, "X"), Span(3, 4, "X")]) < 0.05


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
@pytest.mark.parametrize("scores_at_once", [50, 10**6])
def test_a_passage_decodes_alike_alone_and_in_a_batch(monkeypatch, prefixes, scores_at_once):
    monkeypatch.setattr("ner_trainer.tasks.ner.tag_decoding.SCORES_AT_ONCE", scores_at_once)
    codec, chance = TagCodec(["O", *(f"{p}-{name}" for p in prefixes for name in "XY")]), np.random.default_rng(0)
    passages = [np.log(chance.dirichlet(np.ones(len(codec.labels)), words)) for words in chance.integers(1, 12, 60)]
    for scores, found in zip(passages, codec.read(([], [scores]) for scores in passages), strict=True):
        alone = decoded(scores, codec)
        assert found.entities == alone.entities
        assert found.likely_spans() == pytest.approx(alone.likely_spans(), abs=1e-12)

import json

import pytest

from ner_trainer import InputError
from ner_trainer.data.records import ReadOptions
from ner_trainer.evaluation import score_files


def test_files_that_cut_one_text_differently_are_scored_by_their_letters(tmp_path):
    gold, found = tmp_path / "gold.conll", tmp_path / "found.jsonl"
    gold.write_text("Oslo-bound O\nAda B-PER\n. O\n\nAcme B-ORG\ngrew O\n")
    spans = [{"start": 0, "end": 4, "label": "LOC"}, {"start": 11, "end": 14, "label": "PER", "text": "Ada"}]
    found.write_text(json.dumps({"text": "Oslo-bound Ada. Acme grew", "entities": spans}))
    scores = score_files(str(gold), str(found), ReadOptions())
    assert (scores["precision"], scores["recall"], scores["per_type"]["PER"]["f1"]) == (0.5, 0.5, 1)
    found.write_text(json.dumps({"text": "Oslo-bound Ada.", "entities": spans}))
    for pair in ((gold, found), (found, gold)):
        with pytest.raises(InputError, match="one ends before the other"):
            score_files(*map(str, pair), ReadOptions())

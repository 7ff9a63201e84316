"""Scores from two tagged files and no model."""

from typing import Any

from ner_trainer.console import counted
from ner_trainer.data.corpus import column, load_corpus
from ner_trainer.data.sentence import ReadOptions
from ner_trainer.errors import InputError
from ner_trainer.tasks.ner.metric import score_tags


def score_files(gold_file: str, predicted_file: str, options: ReadOptions) -> dict[str, Any]:
    gold, predicted = load_corpus(gold_file, options), load_corpus(predicted_file, options)
    for index, (expected, found) in enumerate(zip(column(gold, "tokens"), column(predicted, "tokens"), strict=False)):
        if expected != found:
            raise InputError(
                f"{predicted_file}, line {predicted[index]['line']} has other words than {gold_file}, line "
                f"{gold[index]['line']}. Both files must hold the same sentences, in the same order."
            )
    if len(gold) != len(predicted):
        raise InputError(
            f"{gold_file} has {counted(len(gold), 'sentence')} and {predicted_file} has {len(predicted):,}. "
            "Both files must hold the same sentences."
        )
    return score_tags(column(gold, "ner_tags"), column(predicted, "ner_tags"))

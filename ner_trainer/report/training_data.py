"""Find what a saved model was trained on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml
from datasets import Dataset

from ner_trainer.config import TrainConfig
from ner_trainer.console import counted, log, silenced
from ner_trainer.data.corpus import column
from ner_trainer.data.holdout import hold_out, shuffled_hold_out
from ner_trainer.data.splits import holds_out, read_splits
from ner_trainer.engine.saving.record import OPTIONS, RECORD
from ner_trainer.errors import InputError
from ner_trainer.storage import read_json
from ner_trainer.tasks.ner.neighbours import hash_in_context

STOCK_PHRASES = 0.1  # the share of held-out sentences that may be in the training data by chance


def training_data(model: str) -> Dataset | None:
    """The training split of the run that holds the model, if it is unchanged."""
    folder = Path(model).resolve()
    if folder.name == "model" and (corpus := _of_run(folder.parent)) is not None:
        return corpus
    log.info("The model's training data was not found. For recall on seen and unseen names, pass --train_file.")
    return None


def warn_if_trained_on(model: str, corpus: Dataset, advice: str) -> None:
    with silenced():
        training = training_data(model)
    if training is None:
        return
    own, trained_on = (
        np.fromiter((hash(tuple(words)) for words in column(its, "tokens")), np.int64) for its in (corpus, training)
    )
    if (seen := int(np.isin(own, trained_on).sum())) > STOCK_PHRASES * len(corpus):
        log.warning(f"{model} was trained on {seen:,} of these {counted(len(corpus), 'sentence')}. {advice}")


def _of_run(run: Path) -> Dataset | None:
    try:
        identity = (read_json(run / RECORD) or {})["identity"]
        trained_on = identity["data"]["train"]
        config = TrainConfig(**yaml.safe_load((run / OPTIONS).read_bytes()))
        if config.validation_file or config.test_file:  # nothing was held out then, and these may be gone
            config = replace(config, validation_file=None, test_file=None, holdout_fraction=0)
        with silenced():  # that run has said all there is to say about its data
            corpora = read_splits(config, {})
            if holds_out(config, corpora) and identity["data"].keys() & {"validation", "test"}:
                corpora = (hold_out if "split_seed" in identity else shuffled_hold_out)(corpora["train"], config)
        corpus = corpora["train"]  # which a student may have done without
    except (InputError, OSError, KeyError, TypeError, yaml.YAMLError):  # the data has gone, or this is no run of ours
        return None
    return corpus if hash_in_context(corpus, config.context) == trained_on else None

"""Named-entity recognition as the engine sees it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForTokenClassification, PreTrainedModel

from ner_trainer.config import TrainConfig
from ner_trainer.console import counted, log
from ner_trainer.data.corpus import count_entities
from ner_trainer.data.text.rule import SplittingRule
from ner_trainer.data.text.tags import labels_for
from ner_trainer.engine.task import Card, Task, as_code
from ner_trainer.errors import InputError
from ner_trainer.runtime.lengths import choose_max_length
from ner_trainer.runtime.pretrained import load_tokenizer, load_weights, set_dropout
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.tagging.head import load_ner_config, summed_loss, word_scores
from ner_trainer.tasks.ner.tagging.labels import labels_of
from ner_trainer.tasks.ner.tagging.relabel import relabel, set_labels
from ner_trainer.tasks.ner.windows import Windower
from ner_trainer.tasks.settings import record_settings

SENTENCES_SAMPLED = 2000  # for the splitting rule
METADATA = {"library_name": "transformers", "pipeline_tag": "token-classification"}
USAGE = """
```python
from ner_trainer import Tagger

Tagger.from_pretrained("path/to/this/folder")("Ada Lovelace lived in London.")
```

It also loads in plain transformers. Only a word's first subword is trained, so aggregate by that:

```python
from transformers import pipeline

pipeline("token-classification", "path/to/this/folder", aggregation_strategy="first")
```
"""


class NerTask(Task):
    monitor = "f1"
    packs = saves_in_background = True
    splits: dict[str, NerExamples]
    loss = staticmethod(summed_loss)
    predict = staticmethod(word_scores)

    def __init__(self, config: TrainConfig, corpora: Mapping[str, Dataset]) -> None:
        self.types = sorted(count_entities(corpora["train"]))
        if not self.types:
            raise InputError("The training data has no entities: every tag is O. Check the file and its tag column.")
        self.labels = labels = labels_for(self.types)
        self.card = Card(f"tag named entities with the labels {', '.join(map(as_code, labels))}", USAGE, METADATA)
        self.base_model = str(config.model_name_or_path)
        self.model_config = load_ner_config(self.base_model)
        self.tokenizer = load_tokenizer(self.base_model)
        self.max_length = choose_max_length(config.max_length, self.model_config, self.tokenizer)

        self.earlier_labels = labels_of(self.model_config)
        set_labels(self.model_config, labels)
        sample = corpora["train"][:: 1 + len(corpora["train"]) // SENTENCES_SAMPLED]["tokens"]
        splitting = asdict(SplittingRule.of(sample))
        record_settings(self.model_config, max_length=self.max_length, context=config.context, splitting=splitting)
        if config.dropout is not None:
            set_dropout(self.model_config, config.dropout)

        windower = Windower(self.tokenizer, self.max_length, config.context)
        self.splits = {split: NerExamples(split, corpus, windower, labels) for split, corpus in corpora.items()}
        for examples in self.splits.values():
            _describe(examples)
        if config.context:
            _warn_of_doubtful_context(self.splits["train"])

    def build_model(self, *, pretrained: bool = True) -> PreTrainedModel:
        config = copy.deepcopy(self.model_config)
        model: PreTrainedModel
        if not pretrained:
            model = AutoModelForTokenClassification.from_config(config, dtype=torch.float32)
        elif self.earlier_labels in ([], self.labels):
            model = load_weights(AutoModelForTokenClassification, self.base_model, config)
        else:
            set_labels(config, self.earlier_labels)
            model = load_weights(AutoModelForTokenClassification, self.base_model, config)
            relabel(model, self.labels)
        return model

    def begin_step(self, batch: Sequence[int]) -> float:
        return float(self.splits["train"].word_counts[list(batch)].sum())

    def save_model(self, model: PreTrainedModel, folder: Path) -> None:
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def _describe(examples: NerExamples) -> None:
    counts = count_entities(examples.corpus)
    sentences, windows = len(examples.corpus), len(examples.sizes)
    log.info(
        f"{examples.name.capitalize()} data: {counted(sentences, 'sentence')}"
        + (f" in {windows:,} windows" if windows > sentences else "")
        + f", {counted(int(examples.sizes.sum()), 'subword')}; "
        + (", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())) or "no entities")
    )
    examples.warn_of_unknown_types()


def _warn_of_doubtful_context(examples: NerExamples) -> None:
    if not examples.follows.any():
        log.warning("--context has no effect: no document of the training data has two sentences in a row.")
    elif examples.corpus[0]["document"] == examples.corpus[-1]["document"]:
        log.warning(
            "The training data marks no documents, so --context takes it for one running text. If it is not, "
            "mark them with -DOCSTART- lines or a document_id column, or drop --context."
        )

"""Named-entity recognition: text to windows of subwords, and logits back to entities."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ner_trainer.config import TrainConfig, inference_options
from ner_trainer.console import log
from ner_trainer.data.records import RECORD_VERSION, VERSION_KEY, Sentence
from ner_trainer.engine.task import Task, identify_data
from ner_trainer.runtime.batching import ModelConfig
from ner_trainer.tasks import AnsweringModel, Identities, Model, Output, Partners, Request, answer_texts
from ner_trainer.tasks.ner.head import head_of
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.tagger import load_tagger

if TYPE_CHECKING:
    from datasets import Dataset

    from ner_trainer.data.fingerprints import Fingerprints


class AnsweringTagger(AnsweringModel):
    """Answers each text with its entities, in a form that reads back as training data."""

    def __init__(self, model: Model, config: TrainConfig, **limits: Any) -> None:
        """Load the model. `limits` are a `Tagger`'s threshold, precision or recall."""
        self.tagger = load_tagger(model, config, **limits)

    def answer(self, texts: Sequence[str], partners: Partners = None) -> list[Output]:
        """Tag the texts, and return for each the object that `predict` prints."""
        tagged = zip(texts, self.tagger(texts), strict=True)
        return [{"text": text, "entities": entities, VERSION_KEY: RECORD_VERSION} for text, entities in tagged]


load_answering_model = AnsweringTagger


def build(
    config: TrainConfig,
    corpora: Mapping[str, Dataset],
    earlier: Identities = (),
    split_from: Sequence[Fingerprints] = (),
) -> Task:
    """Build the task that trains a tagger: on labels, on partial labels or from a teacher."""
    # These load torch, which an exported model runs without.
    from ner_trainer.tasks.ner.distillation import DistillationTask
    from ner_trainer.tasks.ner.partial import PartialTask
    from ner_trainer.tasks.ner.task import NerTask

    if (words := _words_of_earlier_run(config, corpora, earlier)) is not None:
        log.warning(
            "This run began on the words of its data, as all runs did up to release 8d6dfc4, and stays so. Its own "
            "scores may be too high: run `ner-trainer evaluate` on its model, or train anew in another --output_dir."
        )
        return DistillationTask(config, words, as_words=True) if config.teacher else NerTask(config, words)
    if config.partial_file or config.terms:
        task: NerTask = PartialTask(config, corpora, split_from)
    else:
        task = (DistillationTask if config.teacher else NerTask)(config, corpora)
    # A run that resumes dropped the starting model's types when it began, so a refusal would save nothing.
    if not any(run.get("data") == identify_data(task) for run in earlier):
        task.earlier_types.refuse_loss()
    return task


def _words_of_earlier_run(
    config: TrainConfig, corpora: Mapping[str, Dataset], earlier: Identities
) -> dict[str, Dataset] | None:
    """Return the corpora without their raw text, if one of the `earlier` runs began on just those words."""
    from ner_trainer.data.corpus import has_raw_text
    from ner_trainer.tasks.ner.distillation import RAW_HASH
    from ner_trainer.tasks.ner.examples import as_words, hash_in_context

    recorded = [run["data"] for run in earlier if "data" in run and ("teacher" in run["data"]) == bool(config.teacher)]
    recorded = [data for data in recorded if not data.get("unlabelled", "").startswith(RAW_HASH)]
    if not (recorded and (config.teacher or any(map(has_raw_text, corpora.values())))):
        return None
    words = {split: as_words(corpus) for split, corpus in corpora.items()}
    hashes = {split: hash_in_context(corpus, config.context) for split, corpus in words.items()}
    return words if any(hashes.items() <= data.items() for data in recorded) else None


def load(model: str, config: TrainConfig) -> Predictor:
    """Load a saved tagger for `evaluate`."""
    return Predictor(model, **inference_options(config))


def dummy_records(config: TrainConfig, words: list[str]) -> list[Sentence]:
    """Make a sentence of these words for each of four entity types, for `plan` without data."""
    return [Sentence(words, [f"B-{name}"] * len(words), 0, "", 0) for name in ("PER", "ORG", "LOC", "MISC")]


def recognises(model: str, config: ModelConfig) -> bool:
    """Tell whether a model has a head that finds entities."""
    return bool(head_of(config))


def predict(request: Request) -> Iterator[list[Output]]:
    """Yield the request's texts with their entities, a batch at a time."""
    with request.open_texts() as texts:
        yield from answer_texts(texts, AnsweringTagger(request.model, request.config, **request.limits))

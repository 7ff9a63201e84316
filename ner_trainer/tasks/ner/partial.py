"""Training on labels that are right but few: --partial_file, and the matches of --terms in --unlabelled_file.

The completely labelled validation data shows what share of the entities has a label, and so how little it says of a
word that it has none. It also sets the balance of precision and recall, which such labels leave open.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from torch import device
from transformers import PreTrainedModel

from ner_trainer.config import HOW_TO_GET_VALIDATION, TrainConfig, check_partial_labels, list_paths
from ner_trainer.console import counted, format_score, log
from ner_trainer.data.assignment import HELD_OUT, Frozen
from ner_trainer.data.corpus import column, column_or_nones, count_entities, entities_in, load_corpus, texts_in
from ner_trainer.data.fingerprints import Fingerprints
from ner_trainer.data.records import NOT_LABELLED, ReadOptions
from ner_trainer.data.spans import Overlap
from ner_trainer.data.splits import select_rows
from ner_trainer.data.tags import suggest_label_map
from ner_trainer.data.terms import Terms
from ner_trainer.engine.task import Scores
from ner_trainer.errors import InputError
from ner_trainer.tasks.ner.distillation import find_leaks, label_by_terms
from ner_trainer.tasks.ner.examples import NerExamples, hash_in_context
from ner_trainer.tasks.ner.head import WindowScores
from ner_trainer.tasks.ner.metrics import rates, score_texts
from ner_trainer.tasks.ner.mixture import MixtureSource
from ner_trainer.tasks.ner.span_decoding import MIN_LOGIT
from ner_trainer.tasks.ner.splitting import SplittingRule
from ner_trainer.tasks.ner.task import NerTask

# If a share c of the entities has a label, a word has none with the probability P(O) + (1 - c) P(entity). At the true
# c, a model soon learns by heart which entities lack one, so the loss multiplies c by this. On NCBI-disease's
# validation data a half scored 77.2, all of c 76.9 and a quarter 75.3.
SHARE_FACTOR = 0.5
PRIOR_WORDS = 20  # a type with fewer words than this in the validation data mostly goes by the other types
MAX_UNVALIDATED_SHARE = 0.1  # of a source's entities, whose types the validation data may lack
COARSE_BIASES, FINER_STEPS = (0, -2, 2, -4, 4), (1, 0.5)
MAX_BIAS = -MIN_LOGIT  # a span head keeps no span that a larger one would make an entity

MATCHED_TEXT = "--unlabelled_file, as --terms labels it,"  # in messages


class PartialTask(NerTask):
    """Trains on sentences whose entities are right and whose other words are unknown, beside any complete ones."""

    epochs_factor = 2  # each epoch has few entities to learn from
    saves_in_background = False  # the next validation changes the bias that is saved

    def __init__(
        self, config: TrainConfig, corpora: Mapping[str, Dataset], split_from: Sequence[Fingerprints] = ()
    ) -> None:
        """Read the partial labels, and leave out the sentences that this run or those of `split_from` hold out."""
        check_partial_labels(config, has_validation="validation" in corpora)
        self.terms = Terms.read(list_paths(config.terms), config.label_map) if config.terms else None
        held_out = {split: corpora[split] for split in ("validation", "test") if split in corpora}
        self.partial = {
            name: _without_held_out(name, corpus, held_out, split_from)
            for name, corpus in _read_partial(config, self.terms)
        }
        self.shares = {
            name: labelled_shares(name, corpus, corpora["validation"]) for name, corpus in self.partial.items()
        }
        self.further_types = frozenset(kind for shares in self.shares.values() for kind in shares)
        super().__init__(config, corpora)
        hashes = [hash_in_context(corpus, config.context) for corpus in self.partial.values()]
        self.other_inputs = {**self.other_inputs, "partial": " ".join(hashes)}
        self.terms_scores = {split: self._score_terms(self.terms, split) for split in held_out if self.terms}

    def calibrate(self, predictions: Sequence[WindowScores]) -> None:
        """Fit the balance of precision and recall to the kept model, and then its probabilities."""
        fit_entity_bias(self.labelled["validation"], predictions)
        log.info(f"For the best validation F1, {self.codec.entity_bias:+g} is added to the logits of entities.")
        super().calibrate(predictions)

    def final_metrics(self, model: Path, scores: Mapping[str, Scores], device: device) -> dict[str, Any]:
        """Add the scores of the terms alone, and say what to do if the model does not beat them."""
        if self.terms and scores["validation"]["f1"] <= self.terms_scores["validation"]["f1"]:
            log.warning(
                "The model is no better than the terms alone. Add some completely labelled texts as --train_file, or "
                "more raw text. Until then, pass --terms to predict and redact too."
            )
        return super().final_metrics(model, scores, device) | ({"terms": self.terms_scores} if self.terms else {})

    def save_model(self, model: PreTrainedModel, folder: Path) -> None:
        """Save the model with the bias in its weights, so that any program that loads it has the same balance."""
        self.head.add_entity_bias(model, self.codec.entity_bias)
        super().save_model(model, folder)

    def _score_terms(self, terms: Terms, split: str) -> Scores:
        """Score the terms alone on a held-out split, and log their F1."""
        corpus = self.labelled[split].corpus
        scores = score_texts(corpus, ((text, terms.find(text.text)) for text in texts_in(corpus)))
        log.info(f"The terms alone have a {split} f1 of {format_score(scores['f1'])}.")
        return scores

    def _entities_to_learn(self, gold: Dataset | None) -> tuple[set[str], set[Overlap]]:
        """Return the types and the overlaps of the complete and the partial labels together."""
        types, overlaps = super()._entities_to_learn(gold)
        for more_types, more_overlaps in map(super()._entities_to_learn, self.partial.values()):
            types, overlaps = types | more_types, overlaps | more_overlaps
        return types, overlaps

    def _splitting_rule(self, gold: Dataset | None) -> SplittingRule:
        return super()._splitting_rule(gold or next(iter(self.partial.values())))

    def _encode(self, name: str, corpus: Dataset) -> NerExamples:
        kind = _BalancedExamples if name == "validation" else NerExamples
        return kind(name, corpus, self.rule, self.windower, self.codec)

    def _sources(self) -> list[MixtureSource]:
        """Return any complete data, and the partial data with how far each type is allowed where it has no label."""
        sources = []
        for name, corpus in self.partial.items():
            allowed = [1 - SHARE_FACTOR * self.shares[name].get(kind, 0) for kind in sorted(self.codec.types)]
            source = MixtureSource.of(self._encode("partial", corpus))
            sources.append(replace(source, allowed=allowed, may_be_parts=name == MATCHED_TEXT))
        return self._with_labelled_data(sources)


def _read_partial(config: TrainConfig, terms: Terms | None) -> Iterator[tuple[str, Dataset]]:
    """Yield each corpus of partial labels, with its name for messages."""
    for path in list_paths(config.partial_file):
        yield path, load_corpus(path, ReadOptions.of(config).partial)
    if terms:
        yield MATCHED_TEXT, label_by_terms(config, terms)


def _without_held_out(
    name: str, corpus: Dataset, held_out: Mapping[str, Dataset], split_from: Sequence[Fingerprints]
) -> Dataset:
    """Leave out the sentences that are held out, here or by earlier runs, and refuse a rest without entities."""
    is_held_out = find_leaks(corpus, held_out.values()) | np.isin(Frozen.of(corpus, split_from).sides, HELD_OUT)
    if is_held_out.all():
        raise InputError(f"All of {name} also stands in the validation or test data, and must not be trained on.")
    corpus = select_rows(corpus, ~is_held_out) if is_held_out.any() else corpus
    if not (counts := count_entities(corpus)):
        raise InputError(f"{name} has no entities, so nothing can be learnt from it. Check its labels, or the terms.")
    listing = ", ".join(f"{kind} {count:,}" for kind, count in sorted(counts.items()))
    log.info(
        f"{name} has {counted(len(corpus), 'sentence')}; {listing}. "
        f"Left out, since validation or test data has them too: {int(is_held_out.sum()):,}."
    )
    return corpus


def labelled_shares(name: str, corpus: Dataset, validation: Dataset) -> dict[str, float]:
    """Estimate for each type of a partial corpus what share of its entities' words have a label."""
    labelled, words = Counter[str](), 0
    for tokens, spans in zip(column(corpus, "tokens"), entities_in(corpus), strict=True):
        words += len(tokens)
        labelled.update(span.type for span in spans for _ in range(span.start, span.end))
    found, searched = _entity_words(validation, labelled)
    counts = count_entities(corpus)
    if sum(counts[kind] for kind in counts if not found[kind]) > MAX_UNVALIDATED_SHARE * counts.total():
        lacking, known = sorted(kind for kind in counts if not found[kind]), count_entities(validation)
        raise InputError(
            f"{name} has {', '.join(lacking)}, and no completely labelled sentence of the validation data has that. "
            f"{suggest_label_map(lacking, known)}. Or else: {HOW_TO_GET_VALIDATION}."
        )
    # Both count words of the validation data: those that would have a label at this corpus's rate, and all.
    expected = {kind: count * searched[kind] / words for kind, count in labelled.items()}
    overall = sum(expected.values()) / sum(found[kind] for kind in labelled)
    log.info(
        f"Compared with the validation data, that text has labels for about {min(1, overall):.0%} of its entities."
    )
    return {kind: min(1, (expected[kind] + PRIOR_WORDS * overall) / (found[kind] + PRIOR_WORDS)) for kind in labelled}


def _entity_words(corpus: Dataset, types: Mapping[str, int]) -> tuple[Counter[str], Counter[str]]:
    """Count for each type the words in its entities, and all words, in the sentences that label it completely."""
    found, searched = Counter[str](), Counter[str]()
    unlabelled = (column_or_nones(corpus, name) for name in NOT_LABELLED)
    for tokens, spans, ranges, unknown in zip(column(corpus, "tokens"), entities_in(corpus), *unlabelled, strict=True):
        for kind in () if ranges else types.keys() - set(unknown or ()):
            searched[kind] += len(tokens)
            found[kind] += sum(span.end - span.start for span in spans if span.type == kind)
    return found, searched


class _BalancedExamples(NerExamples):
    """Validation data that scores each model at its best balance of precision and recall, as it would be saved."""

    def score(self, predictions: Sequence[WindowScores]) -> Scores:
        fit_entity_bias(self, predictions)
        return super().score(predictions)


def fit_entity_bias(examples: NerExamples, predictions: Sequence[WindowScores]) -> None:
    """Give the codec the bias for entities under which these predictions have the best F1."""

    @cache
    def f1_with(bias: float) -> float:
        examples.codec.entity_bias = bias
        correct = gold = predicted = 0
        for text, found in examples.decode(predictions):
            correct += len(found.entities.keys() & text.entities)
            gold, predicted = gold + len(text.entities), predicted + len(found.entities)
        return rates(correct, gold, predicted)["f1"]

    best: float = max(COARSE_BIASES, key=f1_with)
    for step in FINER_STEPS:
        best = max((best, best - step, min(best + step, MAX_BIAS)), key=f1_with)
    examples.codec.entity_bias = best

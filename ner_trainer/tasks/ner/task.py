"""Named-entity recognition as the engine sees it."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datasets import Dataset
from torch import Tensor, device
from transformers import PreTrainedModel

from ner_trainer.config import PathLike, TrainConfig, parse_label_map
from ner_trainer.console import counted, log
from ner_trainer.data.corpus import count_entities, count_labelled_words, entities_in, is_incomplete
from ner_trainer.data.records import quoted
from ner_trainer.data.spans import Overlap, labels_for, overlapping_pairs, parse_tag
from ner_trainer.data.splits import select_rows
from ner_trainer.engine.task import Scores, Task, tolerance_for
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import choose_max_length
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import load_tokenizer, set_dropout
from ner_trainer.tasks import record_settings, saved_settings
from ner_trainer.tasks.ner import entity_metric  # noqa: F401 (so that a broken install fails before the first epoch)
from ner_trainer.tasks.ner.calibration import CALIBRATION, RECALL_FIT, Calibration, RecallFit
from ner_trainer.tasks.ner.examples import NerExamples, ceiling_of, find_neighbours
from ner_trainer.tasks.ner.head import Codec, WindowScores, labels_to_keep
from ner_trainer.tasks.ner.incomplete import (
    ENTITY_RATES,
    LABELLED_APART,
    entity_rates,
    for_scoring,
    mark_unknown,
    refuse_only_entities,
    unknown_types_in,
)
from ner_trainer.tasks.ner.leaks import fit_recall
from ner_trainer.tasks.ner.mixture import CASINGS, Mixture, MixtureSource
from ner_trainer.tasks.ner.model import import_head, load_ner_config, read_words, set_labels
from ner_trainer.tasks.ner.span_decoding import SpanCodec
from ner_trainer.tasks.ner.splitting import Passage, SplittingRule
from ner_trainer.tasks.ner.splitting_inference import infer_rule
from ner_trainer.tasks.ner.tag_decoding import TagCodec
from ner_trainer.tasks.ner.teacher import EarlierTypes
from ner_trainer.tasks.ner.windows import Windower
from ner_trainer.tasks.tokenizer_fit import explain_poor_fit

if TYPE_CHECKING:
    from ner_trainer.engine.distributed import Cluster

SMALL_MODEL_LR_DECAY = 0.8  # measured with tags alone
MIN_GOLD_SHARE = 0.2  # of an epoch's examples, beside a teacher's or partial labels


class NerTask(Task):
    """Trains a tagging head or a span head on labelled texts."""

    monitor = "f1"
    packs = saves_in_background = True
    splits: dict[str, NerExamples | Mixture]
    calibration: Calibration | None = None
    recall_fit: RecallFit | None = None
    further_types: frozenset[str] = frozenset()  # those of a teacher or of partial labels
    sources: Sequence[MixtureSource] = ()  # where the training examples are a `Mixture`

    def __init__(self, config: TrainConfig, corpora: Mapping[str, Dataset]) -> None:
        """Choose the head and its labels, and encode the corpora. No weights are loaded yet."""
        kind, gold = config.head or "tags", corpora.get("train")
        types, overlaps = self._entities_to_learn(gold)
        if not types:
            raise InputError("The training data has no entities: every tag is O. Check the file and its tag column.")
        self.earlier_types = earlier = EarlierTypes(config, types, gold, self.further_types)
        types, overlaps = types | earlier.kept.keys(), overlaps | earlier.overlaps
        corpora, type_settings = self._mark_unknown_types(config, corpora)
        self.head = import_head(kind)
        self.small_model_lr_decay = SMALL_MODEL_LR_DECAY if kind == "tags" else None
        self.base_model = str(config.model_name_or_path)
        self.model_config = load_ner_config(self.base_model)
        self.tokenizer = load_tokenizer(self.base_model)
        self.max_length = choose_max_length(config.max_length, self.model_config, self.tokenizer)
        self.windower = windower = Windower(self.tokenizer, self.max_length, config.context, for_spans=kind == "spans")
        self.rule = rule = earlier.loosen(self._splitting_rule(gold))
        _log_rule(rule)
        self.codec, settings = _choose_codec(kind, sorted(types), sorted(overlaps), rule.multiline_types)
        self.card = self.head.card(self.codec.labels)

        self.earlier_labels = labels_to_keep(self.base_model, self.model_config, kind)
        earlier_types = _types_among(self.earlier_labels) if kind == "tags" else self.earlier_labels
        unscored = unknown_types_in(corpora["validation"]) if "validation" in corpora else set()
        # Validation data that cannot score a new type would favour the starting model, which lacks it.
        self.starts_trained = not types.isdisjoint(earlier_types) and unscored <= set(earlier_types)
        self.other_inputs = earlier.identity
        if "validation" in corpora:
            self.tolerance = tolerance_for(count_entities(corpora["validation"]).total())
        set_labels(self.model_config, self.codec.labels)
        settings |= {"max_length": self.max_length, "context": config.context}
        if config.label_map:
            settings["label_map"] = parse_label_map(config.label_map)
        record_settings(self.model_config, **settings, **type_settings, splitting=asdict(rule))
        if config.dropout is not None:
            set_dropout(self.model_config, config.dropout)

        self.labelled = {split: self._encode(split, corpus) for split, corpus in corpora.items()}
        for examples in self.labelled.values():
            _log_split(examples)
        if config.context and gold:
            _check_documents_for_context(self.labelled["train"])
        self.splits = dict(self.labelled)
        casings = CASINGS if config.augment and _is_cased(windower, self.base_model) else {}
        if casings or config.has_further_text or (gold and is_incomplete(corpora["train"])):
            self.sources = self._sources()
            mixture = Mixture(self.sources, casings, config.seed)
            self.splits["train"], self.draw_epoch = mixture, mixture.set_epoch
            self.undrawn = self.labelled.get("train")

    @property
    def further_corpora(self) -> list[Dataset]:
        """List the corpora that are trained on beside the training split."""
        return [source.examples.corpus for source in self.sources if source.examples.name != "train"]

    def prepare_on_ranks(self, cluster: Cluster, checkpoint_dir: PathLike | None) -> None:
        """Under --keep_types, have the starting model find its own types in the training data."""
        self.earlier_types.fill_in(self.sources, cluster, checkpoint_dir)

    def build_model(self, *, pretrained: bool = True) -> PreTrainedModel:
        config = copy.deepcopy(self.model_config)
        if pretrained:
            return self.head.load_model(self.base_model, config, self.earlier_labels)
        return self.head.build_model(config)

    def loss(self, model: PreTrainedModel, inputs: Inputs) -> Tensor:
        return self.head.summed_loss(model, inputs)

    def predict(self, model: PreTrainedModel, inputs: Inputs) -> list[WindowScores]:
        """Return each window's scores for decoding."""
        return self.codec.summarise(read_words(model, inputs).cpu().numpy(), inputs["word_counts"].cpu().numpy())

    def begin_step(self, batch: Sequence[int]) -> float:
        """Return the number of words in the batch, by which its summed loss is divided."""
        return float(self.splits["train"].word_counts[list(batch)].sum())

    def calibrate(self, predictions: Sequence[WindowScores]) -> None:
        """Fit the probabilities and the recall to the validation data, and record both in the model's config."""
        examples = self.labelled["validation"]
        self.recall_fit = fit_recall(examples.decode(predictions), len(examples.corpus))
        if self.recall_fit:
            settings = saved_settings(self.model_config) | {RECALL_FIT: self.recall_fit.to_settings()}
            record_settings(self.model_config, **settings)
        texts = ((found, set(text.entities)) for text, found in examples.decode(predictions))
        outcomes = ((found.probability(span), span in gold) for found, gold in texts for span in found.entities)
        self.calibration = Calibration.fit(outcomes, count_entities(examples.corpus).total())
        if self.calibration:
            settings = saved_settings(self.model_config) | {CALIBRATION: self.calibration.to_settings()}
            record_settings(self.model_config, **settings)
            predicted = counted(self.calibration.operating_points[-1].kept, "predicted entity")
            log.info(f"Calibrated the probabilities on the validation data's {predicted}.")

    def warn_of_final_model(self, split: str, predictions: Sequence[WindowScores], scores: Scores) -> None:
        """Warn if the kept model finds nothing. That is usual for the first validations of a healthy run."""
        nothing_is_right = scores["support"] and not scores["f1"]
        if nothing_is_right and not any(found.entities for _, found in self.labelled[split].decode(predictions)):
            corpus = self.labelled.get("train", self.labelled[split]).corpus
            advice = explain_poor_fit(self.base_model, self.tokenizer, corpus) or (
                "It has learnt too little: try more --num_train_epochs, a smaller --batch_size, or another "
                "--learning_rate (1e-4 to 3e-4 for small models, 2e-5 for large ones)."
            )
            log.warning(
                f"THE MODEL PREDICTS NO ENTITIES in the {split} data, which has {scores['support']:,}. {advice}"
            )

    def final_metrics(self, model: Path, scores: Mapping[str, Scores], device: device) -> dict[str, Any]:
        """Return the ceiling of each labelled split."""
        ceilings = {
            name: ceiling_of(count_entities(split.corpus).total(), split.out_of_reach)
            for name, split in self.labelled.items()
        }
        return {"ceiling": ceilings}

    def save_model(self, model: PreTrainedModel, folder: Path) -> None:
        self.head.save_model(model, folder)
        self.tokenizer.save_pretrained(folder)

    def _entities_to_learn(self, gold: Dataset | None) -> tuple[set[str], set[Overlap]]:
        """Return the entity types of the training data, and the ways in which its entities overlap."""
        types, overlaps = set[str](), set[Overlap]()
        for spans in entities_in(gold) if gold else ():
            types.update(span.type for span in spans)
            overlaps.update(kind for *_, kind in overlapping_pairs(spans))
        return types, overlaps

    def _splitting_rule(self, gold: Dataset | None) -> SplittingRule:
        """Infer from the training data how raw text is to be cut."""
        assert gold
        return infer_rule(gold, self.windower)

    def _mark_unknown_types(
        self, config: TrainConfig, corpora: Mapping[str, Dataset]
    ) -> tuple[dict[str, Dataset], dict[str, Any]]:
        """Mark in each split the types that only the starting model or partial labels have.

        Return the splits, and the settings by which later commands tell the same of other data.
        """
        corpora, kept = dict(corpora), self.earlier_types.kept
        rates = dict(kept)
        apart = {*kept, *self.earlier_types.types} if kept else set[str]()
        if gold := corpora.get("train"):
            refuse_only_entities(gold)
            rates = dict(entity_rates(gold)) | rates
            only_partial = frozenset[str]()
            if self.further_types and not config.teacher and config.missing_types != "absent":
                only_partial = self.further_types.difference(count_entities(gold))
            if only_partial:
                log.warning(
                    f"Only the partial labels have {', '.join(sorted(only_partial))}, so that is taken as unlabelled "
                    "in the other training data. If that holds no such entities, pass --missing_types absent."
                )
            corpora["train"] = mark_unknown(gold, {*kept, *only_partial})
            apart |= unknown_types_in(corpora["train"])
        for split in sorted(corpora.keys() - {"train"}):
            corpora[split] = for_scoring(corpora[split], {name: rates.get(name, 0) for name in apart}, config, split)
        settings = {ENTITY_RATES: dict(sorted(rates.items())), LABELLED_APART: sorted(apart)}
        return corpora, {name: value for name, value in settings.items() if value}

    def _encode(self, name: str, corpus: Dataset) -> NerExamples:
        return NerExamples(name, corpus, self.rule, self.windower, self.codec)

    def _sources(self) -> list[MixtureSource]:
        """Return the corpora that a `Mixture` draws from: here, the labelled training data alone."""
        examples = self.labelled["train"]
        if not (has_labels := count_labelled_words(examples.corpus) > 0).all():  # the rest would dilute each batch
            log.info(f"Not trained on, since nobody labelled them: {counted(int((~has_labels).sum()), 'sentence')}.")
            examples = self._encode("train", select_rows(examples.corpus, has_labels))
        return [MixtureSource.of(examples)]

    def _with_labelled_data(self, others: list[MixtureSource]) -> list[MixtureSource]:
        """Put any labelled training data before these sources, repeated until it has its share of an epoch."""
        if "train" not in self.labelled:
            return others
        [gold], count = NerTask._sources(self), sum(len(source.examples.sizes) for source in others)
        gold.repeats = math.ceil(MIN_GOLD_SHARE / (1 - MIN_GOLD_SHARE) * count / len(gold.examples.sizes))
        log.info(f"An epoch has each labelled sentence {counted(gold.repeats, 'time')}.")
        return [gold, *others]


def _choose_codec(
    head: str, types: list[str], overlaps: list[Overlap], multiline_types: Sequence[str]
) -> tuple[Codec, dict[str, Any]]:
    """Make the head's codec. Return it, and the settings from which a saved model makes it again."""
    if head == "tags":
        return TagCodec(labels_for(types), multiline_types), {}
    log.info(f"As in the training data, entities may be {' or '.join(overlaps) or 'apart only'}.")
    return SpanCodec(types, overlaps, multiline_types), {"head": head, "overlaps": overlaps}


def _types_among(tags: Sequence[str]) -> set[str]:
    """Return the entity types of a saved head's tags."""
    types = set()
    for tag in tags:
        with suppress(ValueError):  # such as LABEL_0
            types.add(parse_tag(tag)[1])
    return types


def _log_rule(rule: SplittingRule) -> None:
    """Log what the training data's raw text has allowed beyond whole words on one line."""
    if rule.edges:
        edges = ", ".join(quoted(name) if len(name) == 1 else name for name in rule.edges)
        log.info(f"As in the training data, entities may start or end inside a word, at: {edges}.")
    if rule.line_breaks:
        crossing = f"only {', '.join(rule.multiline_types)}" if rule.multiline_types else "no entity"
        log.info(f"The model sees line breaks. As in the training data, {crossing} may cross one.")


def _is_cased(windower: Windower, model: str) -> bool:
    """Tell whether the tokenizer distinguishes upper from lower case, and warn if it does not."""
    lower, upper = windower(map(Passage.of_words, [["london", "москва"], ["LONDON", "МОСКВА"]]))
    if lower == upper:
        log.warning(f"--augment casing has no effect, since {model} reads all text in lower case.")
    return lower != upper


def _log_split(examples: NerExamples) -> None:
    """Log a split's size and entities, and warn of those that the head cannot predict."""
    counts = count_entities(examples.corpus)
    sentences, windows = len(examples.corpus), len(examples.sizes)
    log.info(
        f"{examples.name.capitalize()} data: {counted(sentences, 'sentence')}"
        + (f" in {windows:,} windows" if windows != sentences else "")
        + f", {counted(int(examples.sizes.sum()), 'subword')}; "
        + (", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())) or "no entities")
    )
    examples.warn_of_ceiling()


def _check_documents_for_context(examples: NerExamples) -> None:
    """Warn if --context finds no neighbouring sentences, or no bounds between documents."""
    has_neighbours = find_neighbours(examples.corpus).any()
    if not has_neighbours and len(examples.sizes) <= len(examples.corpus):
        log.warning(
            "--context has no effect: no document of the training data has two sentences in a row. "
            "If its records are parts of documents, name those in a document_id column."
        )
    elif (
        has_neighbours
        and examples.corpus[0]["document"] == examples.corpus[-1]["document"]
        and not examples.corpus[0].get("in_document")
    ):
        log.warning(
            "The training data marks no documents, so --context takes it for one running text. If it is not, "
            "mark them with -DOCSTART- lines or a document_id column, or drop --context."
        )

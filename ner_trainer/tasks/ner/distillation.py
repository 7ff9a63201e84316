"""Distillation: a student learns from a teacher's scores for unlabelled text, and from any labelled data."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset

from ner_trainer.config import PathLike, TrainConfig
from ner_trainer.console import counted, format_score, log
from ner_trainer.data.cache import lengths_of
from ner_trainer.data.corpus import texts_in
from ner_trainer.data.spans import Overlap, Span
from ner_trainer.data.splits import select_rows
from ner_trainer.engine.task import Scores, as_code
from ner_trainer.errors import InputError
from ner_trainer.runtime.devices import release_memory
from ner_trainer.tasks.ner.examples import NerExamples, hash_in_context
from ner_trainer.tasks.ner.metrics import rates, score_texts
from ner_trainer.tasks.ner.mixture import ROW, LikelySpans, MixtureSource, row_positions
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.raw_text import find_leaks, read_unlabelled
from ner_trainer.tasks.ner.scoring import predict_texts
from ner_trainer.tasks.ner.splitting import SplittingRule
from ner_trainer.tasks.ner.task import NerTask
from ner_trainer.tasks.ner.teacher import Teacher, TeacherScorer

if TYPE_CHECKING:
    from ner_trainer.engine.distributed import Cluster

MAX_HELD_OUT = 500  # unlabelled sentences, to compare the two models on where no labelled ones are held out

RAW_HASH = "raw-"  # starts the text's hash in an identity, which tells it from the hash of an earlier release

MAX_TIMED_WORDS = 2**13  # few, since the other ranks wait meanwhile
WARM_UP_SENTENCES = 8


class DistillationTask(NerTask):
    """Trains on a teacher's scores for unlabelled text, mixed with any labelled data."""

    def __init__(self, config: TrainConfig, corpora: Mapping[str, Dataset], *, as_words: bool = False) -> None:
        """Read the unlabelled text, and leave out what is also held out. The teacher's weights are not loaded yet.

        `as_words` resumes a run of a release that kept the text's words alone.
        """
        self.config, self.teacher = config, Teacher(config)
        self.text = read_unlabelled(config, self.teacher.splitting, as_words=as_words)
        held_out = {split: corpora[split] for split in ("test", "validation") if split in corpora}
        self.is_trained_on = ~find_leaks(self.text, held_out.values())
        self.left_out = int((~self.is_trained_on).sum())
        if not self.is_trained_on.any():
            raise InputError(
                f"All the text of {config.unlabelled_file} also stands in the validation or test data, and must not "
                "be trained on. Pass another --unlabelled_file."
            )
        self.compared_on, self.compared = next(iter(held_out.items()), None) or ("unlabelled", self._hold_out_text())
        self.teacher_f1: float | None = None
        self.further_types = frozenset(self.teacher.types) - {"O"}
        super().__init__(config, corpora)
        text_hash = hash_in_context(self.unlabelled.examples.corpus, config.context or self.teacher.context)
        self.other_inputs = {
            "unlabelled": text_hash if as_words else RAW_HASH + text_hash,
            "teacher": self.teacher.content_hash,
        }
        taught_by = (
            f"{as_code(self.teacher.short_name)} on {counted(len(self.unlabelled.positions), 'unlabelled sentence')}"
        )
        self.card = self.card._replace(purpose=f"{self.card.purpose}, taught by {taught_by}")

    def prepare_on_ranks(self, cluster: Cluster, checkpoint_dir: PathLike | None) -> None:
        """Have the teacher score the held-out data and the unlabelled text."""
        with closing(TeacherScorer(self.teacher, cluster, checkpoint_dir)) as scorer:
            if (split := self.compared_on) in self.splits:  # first, since a poor teacher is worth knowing of early
                likely, positions = scorer.score(self.compared, split), row_positions(self.compared).tolist()
                found = ((text, likely.found_in(text, positions[text.first_row])) for text in texts_in(self.compared))
                self.teacher_f1 = cluster.on_main(lambda: score_texts(self.compared, found)["f1"])
                log.info(f"The teacher's {split} f1 is {format_score(self.teacher_f1)}.")
            # Score all the text, so that the saved scores also serve a run with other held-out data.
            self.unlabelled.targets = scorer.score(self.text, "unlabelled")
        if not self.unlabelled.targets.rows["found"].any():
            log.warning("The teacher finds no entities in the unlabelled text. Check --teacher and --unlabelled_file.")

    def final_metrics(self, model: Path, scores: Mapping[str, Scores], device: torch.device) -> dict[str, Any]:
        """Compare the teacher's and the student's F1, size and speed, on the same sentences and device."""
        load_student = partial(Predictor, str(model), str(device), mixed_precision=self.config.mixed_precision)
        teacher = _measure_model(partial(self.teacher.load, str(device)), self.compared, device)
        student = _measure_model(load_student, self.compared, device)
        new_types = dict(zip(self.teacher.own_types, self.teacher.types, strict=True))
        figures = {
            "split": self.compared_on,
            "teacher": {"f1": self.teacher_f1, **teacher.figures},
            "student": {"f1": scores.get(self.compared_on, {}).get("f1"), **student.figures},
            "agreement": _agreement_f1(teacher, student, new_types),
            "unlabelled_sentences": len(self.unlabelled.positions),
            "left_out": self.left_out,
        }
        return super().final_metrics(model, scores, device) | {"distillation": figures}

    def _entities_to_learn(self, gold: Dataset | None) -> tuple[set[str], set[Overlap]]:
        """Return the teacher's types, and the overlaps of both the teacher and the training data."""
        types, overlaps = super()._entities_to_learn(gold)
        self.teacher.check_types(types)
        if self.teacher.overlaps and self.config.head != "spans":
            log.warning("The teacher's entities may overlap, and tags learn the outermost. For all, pass --head spans.")
        return set(self.further_types), overlaps | set(self.teacher.overlaps)

    def _splitting_rule(self, gold: Dataset | None) -> SplittingRule:
        """Return the rule that cuts raw text: the labelled data's, or else the teacher's."""
        return super()._splitting_rule(gold) if gold else self.teacher.splitting

    def _sources(self) -> list[MixtureSource]:
        """Return the labelled data, repeated until it has its share of an epoch, and the unlabelled text."""
        corpus = select_rows(self.text, self.is_trained_on)
        examples = NerExamples("unlabelled", corpus, self.rule, self.windower, self.codec)
        unscored = LikelySpans(np.empty(0, ROW), [])  # until `prepare_on_ranks`; a plan needs no more
        self.unlabelled = MixtureSource(examples, unscored, row_positions(self.text)[:-1][self.is_trained_on])
        log.info(
            f"Unlabelled data: {counted(len(examples.corpus), 'sentence')}, "
            f"{counted(int(examples.sizes.sum()), 'subword')}. "
            f"Left out, since the validation or test data has them too: {self.left_out:,}."
        )
        return self._with_labelled_data([self.unlabelled])

    def _hold_out_text(self) -> Dataset:
        """Hold out unlabelled sentences to compare the models on. Return them, or all the text if it is too short."""
        count = min(MAX_HELD_OUT, int(self.config.holdout_fraction * len(self.text)))
        is_held = np.zeros(len(self.text), dtype=bool)
        is_held[np.linspace(0, len(self.text) - 1, count, dtype=np.int64)] = True
        if not count or (is_copy := find_leaks(self.text, [held := select_rows(self.text, is_held)])).all():
            return self.text
        self.is_trained_on = ~is_copy
        return held


class _Measurement(NamedTuple):
    """One model's size and speed, and the entities that it found while it was timed."""

    figures: dict[str, Any]
    entities: set[tuple[int, Span]]  # with the first rows of their texts


def _measure_model(load: Callable[[], Predictor], corpus: Dataset, device: torch.device) -> _Measurement:
    """Load a model, measure it on the start of the corpus, and free its memory again."""
    count = int(np.searchsorted(lengths_of(corpus, "tokens").cumsum(), MAX_TIMED_WORDS)) + 1
    sample, predictor = corpus.select(range(min(count, len(corpus)))), load()
    list(predict_texts(predictor, corpus.select(range(min(WARM_UP_SENTENCES, len(corpus))))))
    started = time.perf_counter()
    predictions = predict_texts(predictor, sample)
    entities = {(text.first_row, span) for text, prediction in predictions for span in prediction.entities}
    speed = len(sample) / (time.perf_counter() - started)
    figures = {**predictor.runtime.size()._asdict(), "sentences_per_second": speed}
    del predictor, predictions
    release_memory(device)
    return _Measurement(figures, entities)


def _agreement_f1(teacher: _Measurement, student: _Measurement, new_types: dict[str, str]) -> float:
    """Return the student's F1 with the teacher's entities as gold."""
    renamed = ((number, span._replace(type=new_types[span.type])) for number, span in teacher.entities)
    taught = {(number, span) for number, span in renamed if span.type != "O"}
    return rates(len(taught & student.entities), len(taught), len(student.entities))["f1"]

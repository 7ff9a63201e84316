"""NER with a teacher, as the engine sees it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from datasets import Dataset

from ner_trainer.config import PathLike, TrainConfig
from ner_trainer.console import counted, format_score, log
from ner_trainer.data.holdout import rows_of
from ner_trainer.data.text.overlaps import Overlap
from ner_trainer.data.text.rule import SplittingRule
from ner_trainer.engine.task import Scores, as_code
from ner_trainer.errors import InputError
from ner_trainer.tasks.ner.distilling.scores import Scoring
from ner_trainer.tasks.ner.distilling.side_by_side import agreement, try_model
from ner_trainer.tasks.ner.distilling.teacher import Teacher
from ner_trainer.tasks.ner.distilling.text import read_unlabelled, stands_in
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.likely import LikelySpans
from ner_trainer.tasks.ner.metric import score_corpus
from ner_trainer.tasks.ner.mixture import Source
from ner_trainer.tasks.ner.neighbours import hash_in_context
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.task import NerTask

if TYPE_CHECKING:
    from ner_trainer.engine.distributed.cluster import Cluster

GOLD_SHARE = 0.2  # of an epoch's examples, at least: the labelled ones are repeated until they have it
MOST_HELD_BACK = 500  # unlabelled sentences, to compare the two models on where no labelled ones are held out


class DistillationTask(NerTask):
    def __init__(self, config: TrainConfig, corpora: Mapping[str, Dataset]) -> None:
        self.config, self.teacher = config, Teacher(config)
        self.text = read_unlabelled(config, self.teacher.splitting)
        held_out = {split: corpora[split] for split in ("test", "validation") if split in corpora}
        self.is_learnt = ~stands_in(self.text, held_out.values())
        self.left_out = int((~self.is_learnt).sum())
        if not self.is_learnt.any():
            raise InputError(
                f"All the text of {config.unlabelled_file} also stands in the validation or test data, and must not "
                "be trained on. Pass another --unlabelled_file."
            )
        self.compared_on, self.compared = next(iter(held_out.items()), None) or ("unlabelled", self._hold_back())
        self.teacher_f1: float | None = None
        super().__init__(config, corpora)
        text_hash = hash_in_context(self.taught.examples.corpus, config.context or self.teacher.context)
        self.other_inputs = {"unlabelled": text_hash, "teacher": self.teacher.content_hash}
        taught_by = f"{as_code(self.teacher.short_name)} on {counted(len(self.taught.rows), 'unlabelled sentence')}"
        self.card = self.card._replace(purpose=f"{self.card.purpose}, taught by {taught_by}")

    def prepare_on_ranks(self, cluster: Cluster, checkpoint_dir: PathLike | None) -> None:
        with closing(Scoring(self.teacher, cluster, checkpoint_dir)) as scoring:
            if (split := self.compared_on) in self.splits:  # first, since a poor teacher is worth knowing of early
                found = map(scoring.scores_for(self.compared, split).found_in, range(len(self.compared)))
                self.teacher_f1 = cluster.on_main(lambda: score_corpus(self.compared, found)["f1"])
                log.info(f"The teacher's {split} f1 is {format_score(self.teacher_f1)}.")
            # Of all the text, so that they also serve a run with other held-out data.
            self.taught.targets = scoring.scores_for(self.text, "unlabelled")
        if not self.taught.targets.rows["found"].any():
            log.warning("The teacher finds no entities in the unlabelled text. Check --teacher and --unlabelled_file.")

    def final_metrics(self, model: Path, scores: Mapping[str, Scores], device: torch.device) -> dict[str, Any]:
        load_student = partial(Predictor, str(model), str(device), mixed_precision=self.config.mixed_precision)
        teacher = try_model(partial(self.teacher.load, str(device)), self.compared, device)
        student = try_model(load_student, self.compared, device)
        new_types = dict(zip(self.teacher.own_types, self.teacher.types, strict=True))
        figures = {
            "split": self.compared_on,
            "teacher": {"f1": self.teacher_f1, **teacher.figures},
            "student": {"f1": scores.get(self.compared_on, {}).get("f1"), **student.figures},
            "agreement": agreement(teacher, student, new_types),
            "unlabelled_sentences": len(self.taught.rows),
            "left_out": self.left_out,
        }
        return {"distillation": figures}

    def _entities_to_learn(self, gold: Dataset | None) -> tuple[set[str], set[Overlap]]:
        types, overlaps = super()._entities_to_learn(gold)
        self.teacher.check_types(types)
        if self.teacher.overlaps and self.config.head != "spans":
            log.warning("The teacher's entities may overlap, and tags learn the outermost. For all, pass --head spans.")
        return set(self.teacher.types) - {"O"}, overlaps | set(self.teacher.overlaps)

    def _splitting_rule(self, gold: Dataset | None) -> SplittingRule:
        return super()._splitting_rule(gold) if gold else self.teacher.splitting

    def _sources(self) -> list[Source]:
        examples = NerExamples("unlabelled", rows_of(self.text, self.is_learnt), self.windower, self.codec)
        unscored = LikelySpans.certain([], [])  # enough for a plan, and for a run to be admitted to its folder
        self.taught = Source(examples, unscored, np.flatnonzero(self.is_learnt))
        log.info(
            f"Unlabelled data: {counted(len(examples.corpus), 'sentence')}, "
            f"{counted(int(examples.sizes.sum()), 'subword')}. "
            f"Left out, since the validation or test data has them too: {self.left_out:,}."
        )
        if "train" not in self.labelled:
            return [self.taught]
        [gold] = super()._sources()
        gold.repeats = math.ceil(GOLD_SHARE / (1 - GOLD_SHARE) * len(examples.sizes) / len(gold.examples.sizes))
        log.info(f"An epoch has each labelled sentence {counted(gold.repeats, 'time')}.")
        return [gold, self.taught]

    def _hold_back(self) -> Dataset:
        count = min(MOST_HELD_BACK, int(self.config.holdout_fraction * len(self.text)))
        is_held = np.zeros(len(self.text), dtype=bool)
        is_held[np.linspace(0, len(self.text) - 1, count, dtype=np.int64)] = True
        if not count or (is_copy := stands_in(self.text, [held := rows_of(self.text, is_held)])).all():
            return self.text
        self.is_learnt = ~is_copy
        return held

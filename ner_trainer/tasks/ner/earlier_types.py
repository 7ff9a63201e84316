"""What becomes of the starting model's types that the new data does not label: --keep_types."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from ner_trainer.config import PathLike, TrainConfig
from ner_trainer.console import log
from ner_trainer.data.spans import Overlap
from ner_trainer.data.tags import are_alike, suggest_label_map
from ner_trainer.errors import InputError
from ner_trainer.tasks import read_config, saved_settings
from ner_trainer.tasks.ner.head import head_of
from ner_trainer.tasks.ner.mixture import MixtureSource
from ner_trainer.tasks.ner.splitting import SplittingRule
from ner_trainer.tasks.ner.tagger import load_codec
from ner_trainer.tasks.ner.teacher import Teacher, TeacherScorer, label_map_for

if TYPE_CHECKING:
    from ner_trainer.engine.distributed import Cluster


class EarlierTypes:
    """The starting model as the teacher of its own types. Without --keep_types it adds nothing to a run."""

    def __init__(self, config: TrainConfig, types: Collection[str]) -> None:
        """Find the model's types that are not among the `types` of the training data."""
        self.model = Teacher(config) if config.keep_types else None
        self.lacking = set[str]()
        self.overlaps = set[Overlap]()
        self.identity: dict[str, str] = {}
        if not self.model:
            return
        own = set(self.model.types) - {"O"}
        self.lacking, self.overlaps = own - set(types), set(self.model.overlaps)
        self.identity = {"keep_types": ", ".join(sorted(own))}
        renamed = {new for new in set(types) - own for old in self.lacking if are_alike(old, new)}
        if renamed and config.missing_types == "auto":
            raise InputError(
                f"The training data has {', '.join(sorted(renamed))}, and the starting model "
                f"{', '.join(sorted(self.lacking))}. {suggest_label_map(renamed, self.lacking)}. "
                "If they are different types, pass --missing_types unknown."
            )
        if self.lacking:
            log.info(f"The starting model fills in {', '.join(sorted(self.lacking))}, which the training data lacks.")

    def loosen(self, rule: SplittingRule) -> SplittingRule:
        """Return a splitting rule under which the kept types stay within reach too."""
        if not (self.model and self.lacking):
            return rule
        earlier = self.model.splitting
        base = earlier if earlier.multiline_types and not rule.multiline_types else rule
        edges, multiline_types = {*rule.edges, *earlier.edges}, {*rule.multiline_types, *earlier.multiline_types}
        verbatim = base.verbatim or (bool(edges) and (rule.verbatim or earlier.verbatim))
        return replace(base, edges=sorted(edges), multiline_types=sorted(multiline_types), verbatim=verbatim)

    def fill_in(self, sources: Sequence[MixtureSource], cluster: Cluster, checkpoint_dir: PathLike | None) -> None:
        """Have the model score each source that leaves something unknown. This is a collective."""
        if not self.model:
            return
        with closing(TeacherScorer(self.model, cluster, checkpoint_dir)) as scorer:
            for source in filter(lambda source: source.is_incomplete, sources):
                source.filled_in = scorer.score(source.examples.corpus, source.examples.name)


def refuse_dropping_types(config: TrainConfig, types: Collection[str]) -> None:
    """Refuse a run that would lose types of a model that ner_trainer trained, unless --keep_types is stated."""
    name = str(config.model_name_or_path)
    model_config = read_config(name)
    if config.keep_types is not None or not ((settings := saved_settings(model_config)) and head_of(model_config)):
        return
    new_names = label_map_for(settings, config)
    if dropped := {new_names.get(old, old) for old in load_codec(name, model_config).types} - {"O", *types}:
        keep = "Use a teacher that finds them" if config.teacher else "Pass --keep_types true to keep them"
        renamed = [new for new in types if any(are_alike(old, new) for old in dropped)]
        raise InputError(
            f"{name} finds {', '.join(sorted(dropped))}, which the training data lacks, so the new model would not. "
            f"{keep}, or --keep_types false to drop them."
            + (f" {suggest_label_map(renamed, dropped)}." if renamed else "")
        )

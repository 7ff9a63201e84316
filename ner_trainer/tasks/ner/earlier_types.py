"""What becomes of the starting model's types that the new data does not label: --keep_types."""

from __future__ import annotations

from collections.abc import Sequence, Set
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from datasets import Dataset

from ner_trainer.config import PathLike, TrainConfig
from ner_trainer.console import log
from ner_trainer.data.tags import are_alike, suggest_label_map
from ner_trainer.errors import InputError
from ner_trainer.tasks import read_config, saved_settings
from ner_trainer.tasks.ner.head import head_of
from ner_trainer.tasks.ner.incomplete import ENTITY_RATES, Rates, lacking_types
from ner_trainer.tasks.ner.mixture import MixtureSource
from ner_trainer.tasks.ner.predictor import load_codec
from ner_trainer.tasks.ner.splitting import SplittingRule
from ner_trainer.tasks.ner.teacher import Teacher, TeacherScorer, label_map_for

if TYPE_CHECKING:
    from ner_trainer.engine.distributed import Cluster


class EarlierTypes:
    """The starting model's types. Under --keep_types the model is their teacher, and else it adds nothing to a run."""

    def __init__(self, config: TrainConfig, types: Set[str], gold: Dataset | None, elsewhere: Set[str]) -> None:
        """Find the types that the new data lacks. It has these `types`, in `gold` or `elsewhere`."""
        self.config, self.types = config, set(types)
        self.model = Teacher(config) if config.keep_types else None
        own = _own_rates(config)
        self.lacking = (lacking_types(gold, own) if gold else set(own)) - elsewhere
        self.kept = {name: own[name] for name in self.lacking} if self.model else {}
        self.overlaps = set(self.model.overlaps if self.model else ())
        self.identity = {"keep_types": ", ".join(sorted(own))} if self.model else {}
        if not self.kept:
            return
        if (advice := self._advise_renaming()) and config.missing_types == "auto":
            raise InputError(
                f"The starting model finds {', '.join(sorted(self.kept))}, and the training data has a like type under "
                f"another name.{advice} If they are different types, pass --missing_types unknown."
            )
        log.info(f"The starting model fills in {', '.join(sorted(self.kept))}, which the training data lacks.")

    def refuse_loss(self) -> None:
        """Refuse a run that would lose types of a model that ner_trainer trained, unless --keep_types is stated."""
        if self.lacking and self.config.keep_types is None:
            keep = "Use a teacher that finds them" if self.config.teacher else "Pass --keep_types true to keep them"
            raise InputError(
                f"{self.config.model_name_or_path} finds {', '.join(sorted(self.lacking))}, of which the training data "
                f"has none or hardly any, so the new model would not. {keep}, or --keep_types false to let them go."
                + self._advise_renaming()
            )

    def _advise_renaming(self) -> str:
        """Advise --label_map if a new type is named like one that the data lacks. Else return an empty string."""
        gone = self.lacking - self.types
        renamed = [new for new in self.types if any(are_alike(old, new) for old in gone)]
        return f" {suggest_label_map(renamed, gone)}." if renamed else ""

    def loosen(self, rule: SplittingRule) -> SplittingRule:
        """Return a splitting rule under which the kept types stay within reach too."""
        if not (self.model and self.kept):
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


def _own_rates(config: TrainConfig) -> Rates:
    """Return the starting model's types under --label_map. Unasked, only a model that ner_trainer trained has any."""
    name = str(config.model_name_or_path)
    settings = saved_settings(model_config := read_config(name))
    if not (config.keep_types or (settings and head_of(model_config))):
        return {}
    new_names, rates = label_map_for(settings, config), settings.get(ENTITY_RATES, {})
    own = {new_names.get(old, old): rates.get(old, 0) for old in sorted(load_codec(name, model_config).types)}
    return {name: rate for name, rate in own.items() if name != "O"}

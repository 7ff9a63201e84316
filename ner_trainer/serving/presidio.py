"""The tagger as a recogniser of Microsoft Presidio, which has the pattern recognisers and the anonymisers."""

from __future__ import annotations  # they name Presidio's classes, which may be missing

from collections.abc import Collection, Mapping
from typing import Any

from ner_trainer.config import PathLike
from ner_trainer.errors import InputError, require_extra
from ner_trainer.tasks.ner.calibration import DIGITS
from ner_trainer.tasks.ner.tagger import Entity, Tagger

try:
    from presidio_analyzer import AnalysisExplanation, EntityRecognizer, RecognizerResult
    from presidio_analyzer.nlp_engine.ner_model_configuration import MODEL_TO_PRESIDIO_ENTITY_MAPPING
except ModuleNotFoundError as error:
    if error.name != "presidio_analyzer":
        raise
    # `from ner_trainer import *` and `help` load this module, so only making a recogniser may need the extra.
    EntityRecognizer = object

# Presidio drops a result whose score is 0, which a probability can be after rounding.
MIN_SCORE = 10**-DIGITS


class PresidioRecognizer(EntityRecognizer):  # type: ignore[misc]
    """Gives a `Tagger`'s entities to Presidio's `AnalyzerEngine`, each with its `probability` as the score."""

    def __init__(
        self,
        model: PathLike | Tagger,
        *,
        label_map: Mapping[str, str] | None = None,
        supported_language: str = "en",
        name: str | None = None,
        **loading: Any,
    ) -> None:
        """Take a `Tagger`, or load one by passing `model` and the other keywords to `Tagger.from_pretrained`.

        `label_map` renames entity types, as in `{"PER": "PERSON"}`. The types that it leaves out keep their names.
        """
        require_extra("presidio_analyzer", "presidio", "PresidioRecognizer")
        if isinstance(model, Tagger) and loading:
            raise InputError(
                f"A Tagger that is already loaded cannot take {', '.join(loading)}. "
                "Pass the model's path instead, or set that when you make the Tagger."
            )
        self.tagger = model if isinstance(model, Tagger) else Tagger.from_pretrained(model, **loading)
        label_map = _check_label_map(label_map, self.tagger.types)
        self._names = {label: label_map.get(label, label) for label in sorted(self.tagger.types)}
        # What Presidio's own recognisers call the types that the user has not named.
        self._synonyms: dict[str, str] = {
            label: MODEL_TO_PRESIDIO_ENTITY_MAPPING[label]
            for label in self._names
            if label in MODEL_TO_PRESIDIO_ENTITY_MAPPING and label not in label_map
        }
        super().__init__(
            supported_entities=_SupportedEntities(set(self._names.values()), set(self._synonyms.values())),
            name=name,
            supported_language=supported_language,
            # The tagger has filtered already. An engine's default_score_threshold would silently undo min_recall.
            score_thresholds={"default": 0},
        )

    def load(self) -> None:
        """Do nothing: the model is loaded first, since Presidio's constructor needs its types."""

    def get_supported_entities(self) -> list[str]:
        """Return the types of the model and of its terms, as `label_map` names them."""
        return list(self.supported_entities)

    def analyze(
        self, text: str, entities: Collection[str] | None = None, nlp_artifacts: object = None
    ) -> list[RecognizerResult]:
        """Return the text's entities of the requested types. Presidio's tokens are not used."""
        wanted = self._choose_labels(entities or ())
        return [self._to_result(entity) for entity in self.tagger(text) if entity["label"] in wanted]

    def _choose_labels(self, requested: Collection[str]) -> set[str]:
        """Return the tagger's labels that a request asks for. Refuse one that would miss a type over its name."""
        missed = {label: name for label, name in self._synonyms.items() if name in requested and label not in requested}
        if missed:
            raise InputError(
                f"Presidio was asked for {', '.join(sorted(set(missed.values())))}, which would miss the model's "
                f"{', '.join(missed)}. Add {', '.join(missed)} to `entities`, or give PresidioRecognizer a label_map "
                f"with {missed}. To leave a type out on purpose, map it to its own name."
            )
        # To an ad hoc recogniser, Presidio words a request for everything as the types of its registry alone.
        return {label for label, name in self._names.items() if name in requested} or set(self._names)

    def _to_result(self, entity: Entity) -> RecognizerResult:
        """Convert an entity to Presidio's result, with the explanation that `return_decision_process` shows."""
        score = max(entity["probability"], MIN_SCORE)
        reason = f"Found as {entity['label']} by ner_trainer"
        explanation = AnalysisExplanation(self.name, score, textual_explanation=reason)
        return RecognizerResult(self._names[entity["label"]], entity["start"], entity["end"], score, explanation)


class _SupportedEntities(list[str]):
    """Lists a recogniser's types, and also answers `in` for Presidio's synonyms of them.

    Presidio picks recognisers with `in`, and silently skips the rest. Asked for PERSON and EMAIL_ADDRESS, it would
    never call a model that has PER, and every name would stay visible. This way `analyze` is called, and can refuse.
    """

    def __init__(self, types: Collection[str], synonyms: Collection[str]) -> None:
        super().__init__(sorted(types))
        self._synonyms = synonyms

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._synonyms


def _check_label_map(label_map: Mapping[str, str] | None, types: Collection[str]) -> Mapping[str, str]:
    """Return the map, or an empty one for None. Refuse one that does not lead from the tagger's types to names."""
    if label_map is None:
        return {}
    if not isinstance(label_map, Mapping) or not all(isinstance(name, str) and name for name in label_map.values()):
        raise InputError(f"label_map cannot be {label_map!r}. Pass a dict of names, such as {{'PER': 'PERSON'}}.")
    if unknown := [str(label) for label in label_map if label not in types]:
        raise InputError(
            f"label_map renames {', '.join(unknown)}, which the model does not have. "
            f"Its keys must be among {', '.join(sorted(types))}."
        )
    return label_map

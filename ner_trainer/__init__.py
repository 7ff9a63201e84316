"""Fine-tune transformers for named-entity recognition, with the same result on one GPU or many."""

from __future__ import annotations  # so that azure.node starts, and can refuse a Python that is too old

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ner_trainer.config import TrainConfig
    from ner_trainer.data.corpus import read_corpus
    from ner_trainer.diagnosis import doctor
    from ner_trainer.errors import InputError, NerTrainerError
    from ner_trainer.serving.exporting import export
    from ner_trainer.tasks.ner.tagger import Tagger
    from ner_trainer.tasks.pairs.embedder import Embedder
    from ner_trainer.training import TrainResult, train

__version__ = "0.1.0"
__all__ = [
    "Embedder",
    "InputError",
    "NerTrainerError",
    "Tagger",
    "TrainConfig",
    "TrainResult",
    "doctor",
    "export",
    "read_corpus",
    "train",
]

# Names load on first use, so that importing the package loads no torch.
_HOMES = {
    "Embedder": "tasks.pairs.embedder",
    "InputError": "errors",
    "NerTrainerError": "errors",
    "Tagger": "tasks.ner.tagger",
    "TrainConfig": "config",
    "TrainResult": "training",
    "doctor": "diagnosis",
    "export": "serving.exporting",
    "read_corpus": "data.corpus",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

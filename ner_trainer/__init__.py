"""Fine-tune transformers for named-entity recognition, with the same result on one GPU or many."""

from __future__ import annotations  # so that azure.node starts, and can refuse a Python that is too old

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ner_trainer.azure.commands import azure_endpoint, azure_follow, azure_job, azure_rehearse, azure_submit, plan
    from ner_trainer.commands.check import check, convert
    from ner_trainer.commands.doctor import doctor
    from ner_trainer.commands.evaluate import audit, compare, evaluate, score
    from ner_trainer.commands.export import export
    from ner_trainer.commands.predict import predict
    from ner_trainer.commands.suggest import suggest
    from ner_trainer.commands.train import TrainResult, crossval, train
    from ner_trainer.config import TrainConfig
    from ner_trainer.data.corpus import read_corpus
    from ner_trainer.engine.tracking import TrainProgress
    from ner_trainer.errors import InputError, NerTrainerError
    from ner_trainer.tasks.ner.tagger import Tagger
    from ner_trainer.tasks.pairs import Embedder

__version__ = "0.1.0"
__all__ = [
    "Embedder",
    "InputError",
    "NerTrainerError",
    "Tagger",
    "TrainConfig",
    "TrainProgress",
    "TrainResult",
    "audit",
    "azure_endpoint",
    "azure_follow",
    "azure_job",
    "azure_rehearse",
    "azure_submit",
    "check",
    "compare",
    "convert",
    "crossval",
    "doctor",
    "evaluate",
    "export",
    "plan",
    "predict",
    "read_corpus",
    "score",
    "suggest",
    "train",
]

# Names load on first use, so that importing the package loads no torch.
_HOMES = {
    "Embedder": "tasks.pairs",
    "InputError": "errors",
    "NerTrainerError": "errors",
    "Tagger": "tasks.ner.tagger",
    "TrainConfig": "config",
    "TrainProgress": "engine.tracking",
    "TrainResult": "commands.train",
    "audit": "commands.evaluate",
    "azure_endpoint": "azure.commands",
    "azure_follow": "azure.commands",
    "azure_job": "azure.commands",
    "azure_rehearse": "azure.commands",
    "azure_submit": "azure.commands",
    "check": "commands.check",
    "compare": "commands.evaluate",
    "convert": "commands.check",
    "crossval": "commands.train",
    "doctor": "commands.doctor",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "plan": "azure.commands",
    "predict": "commands.predict",
    "read_corpus": "data.corpus",
    "score": "commands.evaluate",
    "suggest": "commands.suggest",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

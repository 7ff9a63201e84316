"""Fine-tune transformers for named-entity recognition, with the same result on one GPU or many."""

from __future__ import annotations  # so that azure.node starts, and can refuse a Python that is too old

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # "x as x" tells type checkers that the name is public
    from ner_trainer.azure.commands import azure_endpoint as azure_endpoint
    from ner_trainer.azure.commands import azure_follow as azure_follow
    from ner_trainer.azure.commands import azure_job as azure_job
    from ner_trainer.azure.commands import azure_rehearse as azure_rehearse
    from ner_trainer.azure.commands import azure_submit as azure_submit
    from ner_trainer.azure.commands import plan as plan
    from ner_trainer.commands.check import check as check
    from ner_trainer.commands.check import convert as convert
    from ner_trainer.commands.doctor import doctor as doctor
    from ner_trainer.commands.encode import encode as encode
    from ner_trainer.commands.evaluate import audit as audit
    from ner_trainer.commands.evaluate import evaluate as evaluate
    from ner_trainer.commands.export import export as export
    from ner_trainer.commands.predict import predict as predict
    from ner_trainer.commands.redact import redact as redact
    from ner_trainer.commands.review import review as review
    from ner_trainer.commands.score import compare as compare
    from ner_trainer.commands.score import score as score
    from ner_trainer.commands.suggest import sample as sample
    from ner_trainer.commands.suggest import suggest as suggest
    from ner_trainer.commands.train import TrainResult as TrainResult
    from ner_trainer.commands.train import crossval as crossval
    from ner_trainer.commands.train import train as train
    from ner_trainer.config import TrainConfig as TrainConfig
    from ner_trainer.data.corpus import read_corpus as read_corpus
    from ner_trainer.engine.tracking import TrainProgress as TrainProgress
    from ner_trainer.errors import InputError as InputError
    from ner_trainer.errors import NerTrainerError as NerTrainerError
    from ner_trainer.serving.presidio import PresidioRecognizer as PresidioRecognizer
    from ner_trainer.tasks.ner.tagger import Tagger as Tagger
    from ner_trainer.tasks.pairs import Embedder as Embedder

__version__ = "0.1.0"

# The public names, by module. Each loads on first use, so that importing the package loads no torch.
_PUBLIC_NAMES = {
    "azure.commands": ["azure_endpoint", "azure_follow", "azure_job", "azure_rehearse", "azure_submit", "plan"],
    "commands.check": ["check", "convert"],
    "commands.doctor": ["doctor"],
    "commands.encode": ["encode"],
    "commands.evaluate": ["audit", "evaluate"],
    "commands.export": ["export"],
    "commands.predict": ["predict"],
    "commands.redact": ["redact"],
    "commands.review": ["review"],
    "commands.score": ["compare", "score"],
    "commands.suggest": ["sample", "suggest"],
    "commands.train": ["TrainResult", "crossval", "train"],
    "config": ["TrainConfig"],
    "data.corpus": ["read_corpus"],
    "engine.tracking": ["TrainProgress"],
    "errors": ["InputError", "NerTrainerError"],
    "serving.presidio": ["PresidioRecognizer"],
    "tasks.ner.tagger": ["Tagger"],
    "tasks.pairs": ["Embedder"],
}
_MODULE_OF = {name: module for module, names in _PUBLIC_NAMES.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

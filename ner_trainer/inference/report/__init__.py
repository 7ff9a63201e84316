"""One self-contained HTML file about a model."""

import html
import json

from ner_trainer.config import TrainConfig
from ner_trainer.engine.outcome import Outcome
from ner_trainer.engine.task import Task


def training_report(task: Task, config: TrainConfig, outcome: Outcome) -> str:
    return f"<!doctype html><pre>{html.escape(json.dumps(outcome.metrics, indent=2))}</pre>"

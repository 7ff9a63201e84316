"""Tasks of your own: `train(config, task=...)`. Unlike the public names, these may change in a later release."""

import sys
from collections.abc import Sequence
from typing import Any

from ner_trainer.cli.parsing import Parser, config_from
from ner_trainer.config import TrainConfig
from ner_trainer.engine.task import Card, Coupling, Examples, Task
from ner_trainer.runtime.batching import MicroBatch

__all__ = ["Card", "Coupling", "Examples", "MicroBatch", "Task", "parse_options"]


def parse_options(argv: Sequence[str] | None = None, **defaults: Any) -> TrainConfig:
    """Read the options of `ner-trainer train` from a script's command line, over the script's own defaults."""
    parser = Parser()
    parser.add_train_options()
    return config_from(parser.parse(sys.argv[1:] if argv is None else argv), **defaults)

"""Tell a model that its pipeline's gate has rejected from a pipeline that has crashed. Both end as a failed step."""

from collections.abc import Iterable
from pathlib import Path

from ner_trainer.azure.job_yaml import COMPARISON_FILE
from ner_trainer.storage import read_json

REJECTED = 3  # the exit status of `compare --require`


def describe_rejection(outputs: Iterable[Path]) -> str | None:
    """Return the verdict of a comparison that the model did not pass, if one of these folders holds one."""
    for folder in outputs:
        comparison = read_json(folder / COMPARISON_FILE) or {}
        if comparison.get("passed") is False:
            return f"The new model, B, did not pass the gate, so nothing is registered. {comparison['verdict']}"
    return None

"""seqeval as an `evaluate.Metric`. It has a module of its own, since importing `evaluate` loads torch."""

from typing import Any

import datasets
import evaluate

from ner_trainer.tasks.ner.metrics import Tags, TypeCounts, count_tags


class EntityMetric(evaluate.Metric):  # type: ignore[misc]
    """Counts entities by type. `evaluate.load` would fetch and run a script, and clusters are often offline."""

    def _info(self) -> Any:
        """Describe the metric and its inputs to the `evaluate` library."""
        tags = datasets.List(datasets.Value("string"))
        return evaluate.MetricInfo(
            description="An entity counts when its type and both its ends are right.",
            citation="Hiroki Nakayama, 2018. seqeval: A Python framework for sequence labeling evaluation.",
            features=datasets.Features({"predictions": tags, "references": tags}),
        )

    def _compute(self, predictions: Tags, references: Tags) -> TypeCounts:
        return count_tags(list(predictions), list(references))

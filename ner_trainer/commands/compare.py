"""`compare`: whether one model is really better than another on text that neither has seen, and the gate on that."""

import gc
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import compress
from typing import Any, cast, get_args

import numpy as np
from datasets import Dataset

from ner_trainer.commands.score import Labelled, read_labels, warn_of_mismatched_types
from ner_trainer.config import (
    RUNNING_OPTIONS,
    TASKS,
    Metric,
    Requirement,
    TrainConfig,
    config_from_keywords,
)
from ner_trainer.console import counted, format_score, log, showing_messages
from ner_trainer.data.corpus import Data, count_entities
from ner_trainer.data.fingerprints import Fingerprints, RowMask
from ner_trainer.data.records import ENTITY_READ_OPTIONS, ReadOptions
from ner_trainer.data.spans import Span
from ner_trainer.errors import InputError
from ner_trainer.tasks import Model, read_config, task_of
from ner_trainer.tasks.ner.head import head_of, resolve_head
from ner_trainer.tasks.ner.incomplete import for_scoring, types_to_excuse
from ner_trainer.tasks.ner.metrics import ALPHA, Bootstrap, Tally, align, by_sentence, compare_tallies
from ner_trainer.tasks.ner.predictions import scored_among
from ner_trainer.tasks.ner.tagger import Tagger, load_predictor, model_argument

METRIC_NAMES = {"f1": "F1", "precision": "precision", "recall": "recall"}
MIN_GATE_ENTITIES = 20  # with fewer, any model would be no worse
MIN_TOLERATED_DROP = 0.05  # under --require no_worse, where the data cannot show the drop to be real
# No model on the hub has such a name, so a mistyped file is not looked for there.
_DATA_FILE_NAME = re.compile(r"[*?[]|\.(?:jsonl?|[ct]sv|txt|conll\w*|iob\w?|bio\w*|parquet|arrow|xlsx|spacy|gz)$", re.I)


def compare(
    a: Labelled | Tagger,
    b: Labelled | Tagger,
    gold: Data,
    *,
    require: Requirement | None = None,
    metric: Metric = "f1",
    by_sentence: bool = False,
    gold_column: str | None = None,
    predicted_column: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return B's score minus A's, with its 95% interval and p-value, on the gold data that neither trained on.

    Each is a model or its predictions. With `require`, the result's "passed" says whether B meets that.
    `by_sentence` ignores the gold data's documents. The other options are the command's.
    """
    config = config_from_keywords("compare", options, [*ENTITY_READ_OPTIONS, *RUNNING_OPTIONS])
    for name, value, allowed in (("require", require or "better", Requirement), ("metric", metric, Metric)):
        if value not in get_args(allowed):
            raise InputError(f"--{name} cannot be {value!r}. It takes {' or '.join(get_args(allowed))}.")
    systems = {"A": a, "B": b}
    with showing_messages():
        models = {side: model for side, system in systems.items() if (model := _as_model(system, config))}
        for model in models.values():
            require_tagger(model)
            config = resolve_head(config, model)
        read_options = ReadOptions.of(config)
        corpus = read_labels(gold, read_options, "gold", gold_column, "the gold data")
        predictions = {  # these are read first, so that their faults come before a model loads
            side: read_labels(system, read_options, "predicted", predicted_column, f"the data set {side}", corpus)
            for side, system in systems.items()
            if side not in models and not isinstance(system, Tagger)
        }
        excused = {name: rate for model in models.values() for name, rate in types_to_excuse(model, config).items()}
        if config.missing_types == "unknown":
            excused = {name: 0.0 for found in predictions.values() for name in count_entities(found)} | excused
        corpus = for_scoring(corpus, excused, config, "gold")
        known = {side: found for side, model in models.items() if (found := _fingerprints_of(model))}
        seen = {side: found.known_to_be_seen_in(corpus) for side, found in known.items()}
        unseen = _unseen_rows(corpus, seen)
        bootstrap = Bootstrap(np.zeros(unseen.sum(), np.int64)) if by_sentence else Bootstrap.of(corpus, unseen)
        tallies = {side: Tally(bootstrap) for side in systems}
        for side, predicted in predictions.items():
            warn_of_mismatched_types(corpus, predicted)
            for sentence in compress(align(corpus, predicted), unseen):
                tallies[side].add(sentence.gold, sentence.predicted)
        for side, model in models.items():
            log.info(f"Running {side}, {model}")
            _tally_model(model, config, corpus, unseen, tallies[side])
            gc.collect()  # free this model's weights before the next one loads
    figures = compare_tallies(tallies["A"], tallies["B"], metric)
    counts = {
        side.lower(): int(seen[side].sum()) if side in known and known[side].is_complete else None for side in "AB"
    }
    left_out = int((~unseen).sum())
    result = {**figures, "metric": metric, "seen_by": counts}
    if left_out:
        result |= {"seen_in_training": left_out, "unseen": figures}
    else:
        result["seen_in_training"] = None if None in counts.values() else 0
    verdict = [_describe_comparison(result, bootstrap), *_describe_seen(result)]
    if require:
        failure = _why_not_better(result) if require == "better" else _why_worse(result)
        result["passed"] = not failure
        verdict.append(f"B fails --require {require}: {failure}." if failure else f"B passes --require {require}.")
    return result | {"verdict": " ".join(verdict)}


def _as_model(system: Labelled | Tagger, config: TrainConfig) -> Model | None:
    """Return the model that `system` is or names, or None if it is predictions."""
    if isinstance(system, Tagger) or hasattr(system, "state_dict"):
        return model_argument(cast(Tagger, system), config)
    if not isinstance(system, str | os.PathLike):
        return None
    path = os.path.expanduser(system)  # noqa: PTH111 (os.path answers "no" where pathlib raises)
    if any(os.path.isfile(f"{path}/{name}") for name in ("config.json", "model/config.json")):  # noqa: PTH113
        return path
    return None if os.path.exists(path) or _DATA_FILE_NAME.search(path) else path  # noqa: PTH110


def require_tagger(model: Model) -> None:
    """Refuse a model that has not been trained to find entities."""
    if (task := task_of(model)) != "ner":
        raise InputError(
            f"{model} {TASKS[task].purpose}, and `compare` takes only models that find entities. "
            "Run `evaluate` on each."
        )
    if not head_of(read_config(model)):
        raise InputError(f"{model} has not been trained to tag words. Train it first, or name a model that has.")


def _fingerprints_of(model: Model) -> Fingerprints | None:
    """Return the fingerprints of what a model trained on, if that is known."""
    from ner_trainer.commands.earlier_runs import fingerprints_of  # it loads torch, which files can do without

    return fingerprints_of(model)


def _unseen_rows(corpus: Dataset, seen: Mapping[str, RowMask]) -> RowMask:
    """Return the rows that neither model is known to have trained on, and refuse a corpus that has none."""
    unseen = ~np.any([np.zeros(len(corpus), np.bool_), *seen.values()], axis=0)
    if not unseen.any():
        counts = " and ".join(f"{side} on {int(rows.sum()):,}" for side, rows in seen.items() if rows.any())
        raise InputError(
            f"Each of the gold data's {counted(len(corpus), 'sentence')} was trained on: {counts}. Compare on data "
            "that neither has seen, such as the splits/test.jsonl of a run that has the other as its --split_from."
        )
    return np.asarray(unseen)


def _tally_model(model: Model, config: TrainConfig, corpus: Dataset, rows: RowMask, tally: Tally) -> None:
    """Load a model, run it on the corpus, and add its predictions for these rows to `tally`."""
    from ner_trainer.tasks.ner.scoring import predict_corpus  # it loads torch too

    for text, prediction in predict_corpus(load_predictor(model, config), corpus):
        found: Collection[Span] = prediction.entities
        if isinstance(model, Tagger):  # it is judged by what it gives, under its limits and with its terms
            given = model._with_terms(text.text, model._filter(prediction.with_unscored().widened(model._cutoff)))
            found = scored_among(given, text.entities, text.unknown)
        for gold, predicted, _ in by_sentence(text, found, rows):
            tally.add(gold, predicted)


def _why_not_better(comparison: dict[str, Any]) -> str | None:
    """Return why B is not shown to be better than A, or None if it is."""
    if comparison["difference"] <= 0:
        return f"its {METRIC_NAMES[comparison['metric']]} is not above A's"
    return None if comparison["p_value"] < ALPHA else "its lead could be chance"


def _why_worse(comparison: dict[str, Any]) -> str | None:
    """Return where B is worse than A, overall or on a type, or why that cannot be told. Return None if it passes.

    A few documents can show hardly any difference to be real, so a large drop fails even where it is not.
    """
    if comparison["support"] < MIN_GATE_ENTITIES:
        return f"it takes {MIN_GATE_ENTITIES} gold entities to judge by, and there are {comparison['support']}"
    rows = [("overall", comparison), *((f"on {name}", row) for name, row in comparison["per_type"].items())]
    places = [
        f"{place} (by {format_score(drop)})"
        for place, row in rows
        if (drop := -row["difference"]) > 0
        and (row["p_value"] < ALPHA or drop > max(MIN_TOLERATED_DROP, 1 / math.sqrt(row["support"])))
    ]
    return f"its {METRIC_NAMES[comparison['metric']]} is lower {', '.join(places)}" if places else None


def _describe_seen(comparison: dict[str, Any]) -> Iterator[str]:
    """Say what was left out because a model trained on it, and of which model that is unknown."""
    counts = {side.upper(): count for side, count in comparison["seen_by"].items()}
    if left_out := comparison["seen_in_training"]:
        by_side = " and ".join(f"{side} on {count:,}" for side, count in counts.items() if count)
        yield f"It leaves out {counted(left_out, 'sentence')} that either trained on" + (
            f": {by_side}." if by_side else "."
        )
    if unknown := " or ".join(side for side, count in counts.items() if count is None):
        data = "the rest" if left_out else "this data"
        yield f"Whether {unknown} trained on {data} is unknown, and that would flatter it."


def _describe_comparison(comparison: dict[str, Any], bootstrap: Bootstrap) -> str:
    """Say in words which side is better, overall and by type, and what data that rests on."""
    low, high = map(format_score, comparison["interval"])
    difference, metric = format_score(comparison["difference"]), METRIC_NAMES[comparison["metric"]]
    figures = f"B's {metric} minus A's is {difference}, 95% interval {low} to {high}"
    if is_real := comparison["p_value"] < ALPHA:
        winner = "B is better than A" if comparison["difference"] > 0 else "A is better than B"
        overall = f"{winner}, and the difference is real"
    else:
        overall = "This data shows no real difference between A and B"
    significant = {name: row["difference"] for name, row in comparison["per_type"].items() if row["p_value"] < ALPHA}
    by_type = []
    for side, sign in (("B", 1), ("A", -1)):
        if names := ", ".join(name for name, difference in significant.items() if sign * difference > 0):
            by_type.append(f"{side} is better on {names}")
    types = "By type, " + ", and ".join(by_type) if by_type else "No single type shows a real difference"
    basis = counted(len(bootstrap.group_of), "sentence")
    if bootstrap.by_document:
        basis += f", resampled as {bootstrap.documents:,} documents or single records"
    elif bootstrap.documents > 1:
        basis += f" in only {bootstrap.documents} documents"
        basis += "" if is_real else " (if those are just parts of one shuffled set, pass --by_sentence)"
    return (
        f"{overall} ({figures}). {types}. This rests on {basis}, and does not cover the variation between "
        "training seeds: the same recipe, trained again, may differ as much."
    )

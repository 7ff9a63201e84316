"""`score` and `compare`: predictions against the gold labels, whether one model is really better, and the gate.

Files of predictions are scored without torch.
"""

import gc
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import compress, starmap
from typing import Any, Literal, TypeAlias, cast, get_args

import numpy as np
from datasets import Dataset

from ner_trainer.config import (
    RUNNING_OPTIONS,
    TASKS,
    Metric,
    Requirement,
    TrainConfig,
    config_from_keywords,
    parse_label_map,
)
from ner_trainer.console import counted, format_score, log, showing_messages
from ner_trainer.data.corpus import Data, column, count_entities, load_corpus, store
from ner_trainer.data.fingerprints import Fingerprints, RowMask
from ner_trainer.data.records import ENTITY_READ_OPTIONS, ReadOptions, Sentence
from ner_trainer.data.source import parse_label_names
from ner_trainer.data.spans import Span, to_iob2, to_spans
from ner_trainer.data.tags import suggest_label_map
from ner_trainer.engine.task import Scores
from ner_trainer.errors import InputError
from ner_trainer.tasks import Model, read_config, task_of
from ner_trainer.tasks.ner.head import head_of, resolve_head
from ner_trainer.tasks.ner.incomplete import for_scoring, types_to_excuse
from ner_trainer.tasks.ner.metrics import ALPHA, Bootstrap, Scorer, Tally, align, by_sentence, compare_tallies
from ner_trainer.tasks.ner.predictions import scored_among
from ner_trainer.tasks.ner.tagger import Tagger, load_predictor, model_argument

Labelled: TypeAlias = Data | Iterable[Iterable[str | int]]  # the last has a list of tags for each sentence

NOT_SCORED = -100  # transformers' label for a subword that is not the first of its word
_USUAL_TAG = re.compile(r"O|[BIESLU]-[^./\s]+")


METRIC_NAMES = {"f1": "F1", "precision": "precision", "recall": "recall"}
MIN_GATE_ENTITIES = 20  # with fewer, any model would be no worse
MIN_TOLERATED_DROP = 0.05  # under --require no_worse, where the data cannot show the drop to be real
# No model on the hub has such a name, so a mistyped file is not looked for there.
_DATA_FILE_NAME = re.compile(r"[*?[]|\.(?:jsonl?|[ct]sv|txt|conll\w*|iob\w?|bio\w*|parquet|arrow|xlsx|spacy|gz)$", re.I)


def score(
    gold: Labelled,
    predicted: Labelled,
    *,
    gold_column: str | None = None,
    predicted_column: str | None = None,
    **options: Any,
) -> Scores:
    """Score predictions against `gold`: the same text, however it is tokenized. It takes the reading options.

    Either may also be a list of tags for each sentence, as seqeval takes them. With `label_names` those may be ids,
    and the positions where the gold id is -100 are skipped.
    """
    read_options = ReadOptions.of(config := config_from_keywords("score", options, ENTITY_READ_OPTIONS))
    with showing_messages():
        gold_tags, predicted_tags = _as_tag_lists(gold), _as_tag_lists(predicted)
        if gold_tags and predicted_tags:
            gold, predicted = _without_unscored(gold_tags, predicted_tags)
        if gold_tags and not predicted_tags:  # the words come from the predictions
            predictions = read_labels(predicted, read_options, "predicted", predicted_column, "the predicted data")
            corpus = read_labels(gold, read_options, "gold", gold_column, "the gold data", predictions)
        else:
            corpus = read_labels(gold, read_options, "gold", gold_column, "the gold data")
            name = "the predicted data"
            predictions = read_labels(predicted, read_options, "predicted", predicted_column, name, corpus)
        warn_of_mismatched_types(corpus, predictions)
        if config.missing_types == "unknown":
            corpus = for_scoring(corpus, dict.fromkeys(count_entities(predictions), 0), config, "gold")
        scorer = Scorer(Bootstrap.of(corpus))
        for sentence in align(corpus, predictions):
            scorer.add(*sentence)
        return scorer.scores()


def read_labels(
    source: Labelled,
    options: ReadOptions,
    role: Literal["gold", "predicted"],
    column_name: str | None,
    name: str,
    words_from: Dataset | None = None,
) -> Dataset:
    """Read gold or predicted labels. Messages call data in memory `name`. Lists of tags get `words_from`'s words."""
    if tags := _as_tag_lists(source):
        return _corpus_of_tags(tags, options, name, words_from)
    column_name = column_name or options.label_column_name
    options = replace(options, role=role, label_column_name=column_name, column_flag=f"--{role}_column")
    return load_corpus(cast(Data, source), options, name)


def _as_tag_lists(source: Any) -> list[list[Any]] | None:
    """Return a list of tags for each sentence if the source is such lists, an array, or one sentence's tags."""
    if hasattr(source, "tolist"):  # an array or a tensor
        source = source.tolist()
    elif type(source).__name__ == "Column":  # of a Dataset
        source = list(source)
    if not isinstance(source, list | tuple) or not source:
        return None
    if all(isinstance(tag, int) or (isinstance(tag, str) and _USUAL_TAG.fullmatch(tag)) for tag in source):
        return [list(source)]
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in source]
    if not all(isinstance(row, list | tuple) for row in rows):
        return None
    if any(isinstance(item, dict) for row in rows for item in row):
        raise InputError(
            'Lists of entities have no text to be scored against. Pass [{"text": ..., "entities": ...}] for each text, '
            "as predict() returns it, or a list of tags for each sentence."
        )
    return list(map(list, rows))


def _require_same_lengths(tags: Sequence[Sized], others: Sequence[Sized], name: str) -> None:
    """Refuse lists of tags that do not have one tag for each word, or each tag, of the other side."""
    if len(tags) != len(others):
        raise InputError(
            f"{name} has {counted(len(tags), 'sentence')}, and the other side {len(others):,}. Pass as many."
        )
    for number, (own, other) in enumerate(zip(tags, others, strict=True), start=1):
        if len(own) != len(other):
            raise InputError(
                f"Sentence {number:,} of {name} has {counted(len(own), 'tag')}, and the other side {len(other):,}. "
                "Give each word one tag."
            )


def _without_unscored(gold: list[list[Any]], predicted: list[list[Any]]) -> tuple[list[list[Any]], list[list[Any]]]:
    """Drop from both sides the positions whose gold id is -100, and the sentences that this leaves empty."""
    _require_same_lengths(predicted, gold, "the predicted data")
    sentences = (
        [pair for pair in zip(*both, strict=True) if pair[0] != NOT_SCORED]
        for both in zip(gold, predicted, strict=True)
    )
    if not (kept := list(filter(None, sentences))):
        raise InputError("The gold data has no tag to score. Pass a list of tags for each sentence.")
    return [[tag for tag, _ in pairs] for pairs in kept], [[tag for _, tag in pairs] for pairs in kept]


def _corpus_of_tags(tags: list[list[Any]], options: ReadOptions, name: str, words_from: Dataset | None) -> Dataset:
    """Make a corpus of lists of tags, which are read as seqeval reads them. Nothing is inferred of them."""
    words = list(column(words_from, "tokens")) if words_from else [["word"] * len(row) for row in tags]
    _require_same_lengths(tags, words, name)
    names = dict(enumerate(parse_label_names(options.label_names))) if options.label_names else {}
    new_types = parse_label_map(options.label_map)

    def sentence(number: int, row: list[Any]) -> Sentence:
        """Make the record of one list of tags."""
        try:
            spans = to_spans([tag if isinstance(tag, str) else names[tag] for tag in row])
        except ValueError as error:
            raise InputError(f"Sentence {number + 1:,} of {name}: {error}.") from None
        except (KeyError, TypeError):
            raise InputError(
                f"Sentence {number + 1:,} of {name} has a tag that is neither a string nor the id of one. For ids, "
                "pass all their names as label_names. For logits, take their argmax first."
            ) from None
        spans = [span._replace(type=new) for span in spans if (new := new_types.get(span.type, span.type)) != "O"]
        return Sentence(words[number], to_iob2(spans, len(row)), 0, name, number + 1)

    return Dataset.from_file(str(store(starmap(sentence, enumerate(tags)))))


def warn_of_mismatched_types(gold: Dataset, predicted: Dataset) -> None:
    """Warn where each side has entity types that the other lacks, which suggests that they name them differently."""
    expected, found = count_entities(gold).keys(), count_entities(predicted).keys()
    if (missed := expected - found) and (spurious := found - expected):
        log.warning(
            f"Only the gold labels have {', '.join(sorted(missed))}, and only the predictions "
            f"{', '.join(sorted(spurious))}. {suggest_label_map(missed, spurious)}"
        )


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
    from ner_trainer.tasks.ner.examples import predict_corpus  # it loads torch too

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
    places = []
    for place, row in rows:
        drop = -row["difference"]
        if drop > 0 and row["p_value"] < ALPHA:
            places.append(f"{place} (by {format_score(drop)})")
        elif drop > 0 and drop > max(MIN_TOLERATED_DROP, 1 / math.sqrt(row["support"])):
            places.append(f"{place} (by {format_score(drop)}, which may be chance but is too much to risk)")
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

"""`encode`: labelled data as windows of subwords, for a training loop of the caller's own or transformers' `Trainer`.

It reads, cuts and aligns with the code that `train` uses, so nothing is truncated, and `Tagger` later reads as it did.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Dataset, DatasetDict, Features, List, Value
from numpy.typing import NDArray

from ner_trainer.config import config_from_keywords, labels_by_id
from ner_trainer.console import log, showing_messages
from ner_trainer.data.cache import ROWS_AT_ONCE, store_batches
from ner_trainer.data.corpus import Data, LabelledText, count_entities, load_corpus
from ner_trainer.data.records import ENTITY_READ_OPTIONS, ReadOptions
from ner_trainer.data.spans import labels_for
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import FastTokenizer, ModelConfig, batches_of, choose_max_length
from ner_trainer.tasks import saved_settings
from ner_trainer.tasks.ner.examples import encode_texts, warn_of_ceiling
from ner_trainer.tasks.ner.head import labels_of
from ner_trainer.tasks.ner.incomplete import unknown_types_in
from ner_trainer.tasks.ner.predictions import OutOfReach, WordIndex
from ner_trainer.tasks.ner.splitting import SplittingRule
from ner_trainer.tasks.ner.tag_decoding import TagCodec
from ner_trainer.tasks.ner.windows import Windower, copy_tokenizer

IGNORED = -100  # the label that torch's cross-entropy leaves out

_labels_last_inferred: WeakKeyDictionary[FastTokenizer, list[str]] = WeakKeyDictionary()


def encode(
    corpus: Data | Mapping[str, Data],
    tokenizer: FastTokenizer,
    *,
    labels: Sequence[str] | Mapping[Any, Any] | None = None,
    config: ModelConfig | None = None,
    **options: Any,
) -> Dataset | DatasetDict:
    """Return a `Dataset` of windows with `input_ids`, `attention_mask` and `labels`, which are not padded.

    A word's tag stands at its first subword, in the one window where it has most context. All else is -100, as are the
    words that nobody labelled. `features["labels"].feature.names` has the tags, which are IOB2.

    `corpus` is whatever `read_corpus` takes. For a dict of several splits, the result is a `DatasetDict` with one set
    of labels. `labels` states the tags and their order. `config` is the model's: one that tags already gives its
    labels, its window and its way of cutting text. The other options are `max_length` and `read_corpus`'s.
    """
    settings = config_from_keywords("encode", options, [*ENTITY_READ_OPTIONS, "max_length"])
    if config is not None and not hasattr(config, "id2label"):
        raise InputError(f"config cannot be a {type(config).__name__}. Pass the model's, as in config=model.config.")
    if isinstance(corpus, Mapping) and corpus.keys() & {"text", "tokens"}:
        raise InputError("A dict stands for several splits. Pass records as a list of dicts, or as a Dataset.")
    own_tokenizer, saved = copy_tokenizer(tokenizer), saved_settings(config) if config else {}
    max_length = choose_max_length(settings.max_length or saved.get("max_length"), config, own_tokenizer)
    windower, rule = Windower(own_tokenizer, max_length, saved.get("context", 0)), SplittingRule.from_settings(saved)
    with showing_messages():
        given = corpus if isinstance(corpus, Mapping) else {"encoded": corpus}
        corpora = {
            name: load_corpus(data, ReadOptions.of(settings), f"the {name} data") for name, data in given.items()
        }
        types = {name for split in corpora.values() for name in count_entities(split)}
        if labels is None:
            is_named = config is not None and "LABEL_0" not in labels_of(config)
            labels = labels_of(config) if config and is_named else _infer_labels(types, tokenizer)
        codec = TagCodec(_check_labels(labels, types))
        encoded = {name: _encode_split(name, split, rule, windower, codec) for name, split in corpora.items()}
    return DatasetDict(encoded) if isinstance(corpus, Mapping) else encoded["encoded"]


def _infer_labels(types: set[str], tokenizer: FastTokenizer) -> list[str]:
    """Return the tags of these types, and warn if the last call, perhaps for another split, numbered them otherwise."""
    if not types:
        raise InputError("The data has no entities to take labels from. Check its column of tags, or pass labels=.")
    labels = labels_for(types)
    if (earlier := _labels_last_inferred.get(tokenizer, labels)) != labels and len({*earlier} & {*labels}) > 1:
        log.warning(
            "This data has other types than the data that was encoded before it, so THE SAME ID MEANS ANOTHER TAG. "
            'For one model, encode the splits together, as in encode({"train": ..., "test": ...}), or pass labels=.'
        )
    _labels_last_inferred[tokenizer] = labels
    return labels


def _check_labels(labels: Any, types: set[str]) -> list[str]:
    """Return the labels as a list. Refuse them unless they are the IOB2 tags of these types, and perhaps of others."""
    names = labels_by_id(labels, "labels") if isinstance(labels, Collection) and not isinstance(labels, str) else []
    if sorted(names) != labels_for(own_types := {name[2:] for name in names if name != "O"}) or not own_types:
        raise InputError(
            f"The labels must be a list of O, and of B- and I- for each type, such as {labels_for(types or ['PER'])}. "
            f"They are {labels!r}."
        )
    if missing := sorted(types - own_types):
        raise InputError(
            f"The data has {', '.join(missing)}, which the labels lack. Add their tags, or drop them with "
            f"label_map={dict.fromkeys(missing, 'O')}."
        )
    return names


def _encode_split(name: str, corpus: Dataset, rule: SplittingRule, windower: Windower, codec: TagCodec) -> Dataset:
    """Encode one corpus into a memory-mapped file, and warn of the entities that its windows cannot hold."""
    features = Features(
        input_ids=List(Value("int32")), attention_mask=List(Value("int8")), labels=List(ClassLabel(names=codec.labels))
    )
    out_of_reach, outside = OutOfReach(), codec.labels.index("O")
    counts = np.zeros(3, np.int64)  # of the words that are unknown, outside every entity, and inside one

    def rows() -> Iterator[dict[str, list[int]]]:
        """Yield each window that has a label. One without would make a batch's mean loss NaN."""
        for text, passages in encode_texts(corpus, rule, windower):
            out_of_reach.add(text, index := WordIndex(passages), codec)
            is_unknown, targets = _unknown_words(text, index), index.targets(text.entities, codec)
            for first, windows in zip(index.bounds, passages, strict=False):
                for window in windows:
                    tags = np.array(next(targets))
                    words = slice(first + window.words.start, first + window.words.stop)
                    tags[is_unknown[words] & (tags == outside)] = IGNORED
                    counts[:] += np.bincount((tags != IGNORED) * (1 + (tags != outside)), minlength=3)
                    if (tags != IGNORED).any():
                        labels = np.full(size := len(window.input_ids), IGNORED)
                        labels[window.word_starts] = tags
                        yield {"input_ids": window.input_ids, "attention_mask": [1] * size, "labels": labels.tolist()}

    batches = batches_of(rows(), lambda _: 1, ROWS_AT_ONCE)
    stored = store_batches(pa.RecordBatch.from_pylist(batch, features.arrow_schema) for batch in batches)
    unknown, known_outside, inside = counts.tolist()
    if known_outside < min(unknown, max(inside, 1)):
        raise InputError(
            f"In the {name} data, {unknown:,} words may be entities that nobody labelled, and only {known_outside:,} "
            "are known to be none, so a plain loss would teach entities everywhere. Use train(), whose loss takes "
            "incomplete labels."
        )
    if lacking := unknown_types_in(corpus):
        log.warning(
            f"Some of the {name} data was not labelled for {', '.join(sorted(lacking))}, so only its entities are "
            "learnt there. train() learns from its other words too."
        )
    warn_of_ceiling(name, corpus, codec, out_of_reach)
    return Dataset.from_file(str(stored))


def _unknown_words(text: LabelledText, index: WordIndex) -> NDArray[np.bool_]:
    """Tell for each word of a text whether it may be in an entity, of any type, that nobody labelled."""
    is_unknown = np.zeros(len(index.starts), np.bool_)
    for span in text.unknown:
        is_unknown[index.touched_by(span)] = True
    return is_unknown

"""Training an encoder-decoder on sources and targets: the task, its examples and its scores."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import numpy as np
import regex
import torch
from datasets import Dataset
from numpy.typing import NDArray
from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedModel

from ner_trainer.config import COLUMN_OPTIONS, TrainConfig
from ner_trainer.console import counted, log
from ner_trainer.data.cache import INT32_LIST, encode_cached, lengths_of
from ner_trainer.data.corpus import column, content_hash
from ner_trainer.data.records import quoted
from ner_trainer.engine.task import Card, Scores, Task, tolerance_for
from ner_trainer.runtime.batching import MicroBatch, Sizes
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import load_config, load_weights, set_dropout
from ner_trainer.tasks import record_settings
from ner_trainer.tasks.text2text.model import (
    LINE_BREAK,
    Generation,
    TextCodec,
    add_embedding,
    lay_out_texts,
    loss_and_generation,
    packing_fault,
    summed_loss,
)

ENCODING_VERSION = 2  # part of the cache key: raise it when the same inputs would give other subwords
SIDES = ("source", "target")
FLAGS = ("source_cut", "target_cut", "target_unknown")
KV_CACHE_RATIO = 8  # in training, a subword takes at least the memory of so many in the KV cache
T5_RATE_FACTOR = 3  # on the learning rate: T5 is usually fine-tuned to generate at 1e-4 to 3e-4
LOSS_OF_A_MISTAKE = 4  # of a subword to which the model gives about 2%
SEPARATORS = ",;."  # a new token for the line break starts near these marks
CARD_METADATA = {"library_name": "transformers", "pipeline_tag": "text-generation"}
CARD_USAGE = """
```python
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
model = AutoModelForSeq2SeqLM.from_pretrained("path/to/this/folder")
inputs = tokenizer({source!r}, truncation=True, max_length={length}, return_tensors="pt")
tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True){tidy}
```
"""
# rouge_score's own tokenizer drops all but ASCII. On ASCII this finds the same words.
_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}]|[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}]]+", regex.V1
)


class TextExamples:
    """A corpus of sources and targets as the engine's examples."""

    def __init__(self, name: str, corpus: Dataset, codec: TextCodec) -> None:
        self.name, self.corpus, self.codec = name, corpus, codec
        self.content_hash = content_hash(corpus)
        self.encoded = _tokenize_corpus(corpus, self.content_hash, codec)
        self.source_sizes, self.target_sizes = (lengths_of(self.encoded, side) for side in SIDES)
        self.sizes = self.source_sizes + self.target_sizes
        if name != "train":
            self.sizes = np.maximum(self.sizes, generation_sizes(codec, self.source_sizes))

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        """Lay a micro-batch's sources and targets out as tensors."""
        chosen, codec = self.encoded[micro_batch.examples], self.codec
        sources, targets = (
            [list(islice(texts, len(row))) for row in micro_batch.rows]
            for texts in (iter(chosen[side].to_pylist()) for side in SIDES)
        )
        return lay_out_texts(sources, targets, codec.markers, micro_batch.layout.multiple, codec.max_target_length)

    def score(self, predictions: Sequence[Generation]) -> Scores:
        """Return the mean loss of the targets, and the scores of the generated texts against them."""
        return self.score_rows(predictions, np.ones(len(self.sizes), dtype=bool))

    def score_rows(self, predictions: Sequence[Generation], rows: NDArray[np.bool_]) -> Scores:
        """Score the records of a mask over the corpus's rows, as if there were no others. It must hold at least one."""
        chosen = list(compress(predictions, rows))
        loss = sum(prediction.loss for prediction in chosen) / int(self.target_sizes[rows].sum())
        generated = self.codec.decode([prediction.subwords for prediction in chosen])
        return {
            "loss": loss if np.isfinite(loss) else None,
            **text_scores(generated, list(compress(column(self.corpus, "target"), rows))),
            "support": len(chosen),
        }

    def warn_of_lost_text(self) -> None:
        """Warn of sources and targets that were truncated, and of targets that the tokenizer cannot spell."""
        codec = self.codec
        problems = (
            ("source", f"had to be cut at {codec.max_source_length} subwords (see --max_source_length)"),
            ("target", f"had to be cut at {codec.max_target_length} subwords (see --max_target_length)"),
            ("target", "had characters that this model's tokenizer lacks, and that it can never write"),
        )
        for flag, (side, problem) in zip(FLAGS, problems, strict=True):
            if len(affected := np.flatnonzero(self.encoded.data.column(flag).to_numpy())):
                first = self.corpus[int(affected[0])]
                log.warning(
                    f"In the {self.name} data, {counted(len(affected), side)} of {len(self.corpus):,} {problem}, "
                    f"the first at {first['file']}, line {first['line']}."
                )


def _tokenize_corpus(corpus: Dataset, corpus_hash: str, codec: TextCodec) -> Dataset:
    """Tokenize a corpus's sources and targets, through the cache."""

    def tokenize_rows(rows: dict[str, list[str]]) -> dict[str, list[Any]]:
        sources, sources_cut = codec.encode_sources(rows["source"])
        targets, targets_cut = codec.encode_targets(rows["target"])
        loses_breaks = not codec.keeps_line_breaks
        unknown = [
            codec.tokenizer.unk_token_id in ids[:-1] or (loses_breaks and LINE_BREAK in text)
            for ids, text in zip(targets, rows["target"], strict=True)
        ]
        return dict(zip((*SIDES, *FLAGS), (sources, targets, sources_cut, targets_cut, unknown), strict=True))

    tokenizer = codec.tokenizer.backend_tokenizer
    tokenizer.no_truncation()  # it remembers the last call's, which would change the key
    key = ["text2text", ENCODING_VERSION, corpus_hash, tokenizer.to_str(), codec.settings, codec.markers]
    columns = dict.fromkeys(SIDES, INT32_LIST) | dict.fromkeys(FLAGS, datasets.Value("bool"))
    return encode_cached(corpus, tokenize_rows, columns, key)


def generation_sizes(codec: TextCodec, source_sizes: Sizes) -> Sizes:
    """Estimate the memory of generating from each source, in subwords of training."""
    return np.maximum(source_sizes, codec.num_beams * (source_sizes + codec.max_target_length) // KV_CACHE_RATIO)


class TextToTextTask(Task):
    """Text to text as the engine sees it."""

    monitor, greater_is_better = "loss", False
    saves_in_background = starts_trained = True
    splits: dict[str, TextExamples]
    loss = staticmethod(summed_loss)
    predict = staticmethod(loss_and_generation)

    def __init__(self, config: TrainConfig, corpora: Mapping[str, Dataset], *, line_breaks: bool = True) -> None:
        self.base_model = str(config.model_name_or_path)
        self.model_config = load_config(self.base_model)
        self.codec = codec = TextCodec(self.base_model, self.model_config, config)
        self.new_token: int | None = None
        if line_breaks and lacks_line_break(codec, corpora["train"]):
            log.info("The training data has line breaks and the tokenizer has none, so it gets a token for them.")
            self.new_token = codec.add_line_break()
            self.other_inputs = {"line break": str(self.new_token)}  # this tells the run from one of an earlier release
        self.max_length = codec.max_source_length
        self.learning_rate_factor = T5_RATE_FACTOR if "t5" in self.model_config.model_type else 1
        self.model_config.decoder_start_token_id = codec.markers.start
        # Stated columns may be the reverse of what their names say, so `evaluate` and `predict` must know them.
        columns = {name: value for name in COLUMN_OPTIONS if (value := getattr(config, name))}
        record_settings(self.model_config, task="text2text", columns=columns, **codec.settings)
        if config.dropout is not None:
            set_dropout(self.model_config, config.dropout)
        tidy = r'.replace("\n ", "\n")' if LINE_BREAK in codec.tokenizer.get_added_vocab() else ""
        usage = CARD_USAGE.format(source=codec.source_prefix + "Your text.", length=self.max_length, tidy=tidy)
        self.card = Card("write one text from another", usage, CARD_METADATA)

        self.splits = {split: TextExamples(split, corpus, codec) for split, corpus in corpora.items()}
        for split, examples in self.splits.items():
            log.info(
                f"{split.capitalize()} data: {counted(len(examples.corpus), 'example')}, with "
                f"{examples.source_sizes.sum():,} subwords in sources and {examples.target_sizes.sum():,} in targets"
            )
            examples.warn_of_lost_text()
        if validation := self.splits.get("validation"):  # a record is won or lost by one subword of its target
            lengths = validation.target_sizes
            self.tolerance = tolerance_for(len(lengths)) * LOSS_OF_A_MISTAKE / float(lengths.mean())
        first = corpora["train"][0]
        log.info(f"It learns to turn {quoted(codec.source_prefix + first['source'])} into {quoted(first['target'])}.")
        longest = int(self.splits["train"].source_sizes.max())
        self.packing_fault = partial(packing_fault, markers=codec.markers, longest=longest)

    def build_model(self, *, pretrained: bool = True) -> PreTrainedModel:
        model = build_seq2seq(self.base_model, self.model_config, self.codec, pretrained=pretrained)
        if self.new_token is not None:
            separators = self.codec.tokenizer(SEPARATORS, add_special_tokens=False)["input_ids"]
            add_embedding(model, self.new_token, like=separators)
        return model

    def begin_step(self, batch: Sequence[int]) -> float:
        """Return the number of target subwords in the batch, by which its summed loss is divided."""
        return float(self.splits["train"].target_sizes[list(batch)].sum())

    def save_model(self, model: PreTrainedModel, folder: Path) -> None:
        """Save the model and its tokenizer, with a config that says truly whether the output layer is tied."""
        model.save_pretrained(folder)
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        if not is_tied and not getattr(model.config, "scale_decoder_outputs", False):
            # transformers 5 calls every T5 tied, and other loaders would then drop this one's output layer.
            model.config.tie_word_embeddings = False
            model.config.save_pretrained(folder)
        self.codec.tokenizer.backend_tokenizer.no_truncation()
        self.codec.tokenizer.save_pretrained(folder)


def lacks_line_break(codec: TextCodec, corpus: Dataset) -> bool:
    """Tell whether a source or a target has a line break, and the tokenizer would lose it."""
    return not codec.keeps_line_breaks and any(LINE_BREAK in text for side in SIDES for text in column(corpus, side))


def build_seq2seq(name: str, config: PreTrainedConfig, codec: TextCodec, *, pretrained: bool = True) -> PreTrainedModel:
    """Load an encoder-decoder that generates as `codec` says, or without `pretrained` build it from the config."""
    config = copy.deepcopy(config)
    model: PreTrainedModel = (
        load_weights(AutoModelForSeq2SeqLM, name, config)
        if pretrained
        else AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float32)
    )
    model.generation_config = codec.generation_config(model.generation_config)
    return model


def text_scores(generated: Sequence[str], targets: Sequence[str]) -> dict[str, float]:
    """Score generated texts against their targets by BLEU, ROUGE-L and exact match."""
    from rouge_score.rouge_scorer import RougeScorer  # it loads NLTK, which no other task should wait for
    from sacrebleu.metrics.bleu import BLEU

    rouge = RougeScorer(["rougeL"], tokenizer=_UnicodeTokenizer())
    return {
        "bleu": BLEU(force=True).corpus_score(generated, [targets]).score,  # `force` only mutes advice on spacing
        "rouge_l": fmean(found["rougeL"].fmeasure for found in map(rouge.score, targets, generated)),
        "exact_match": fmean(map(is_exact_match, generated, targets)),
    }


def is_exact_match(generated: str, target: str) -> bool:
    """Tell whether two texts are equal but for the spacing within lines, which tokenizers do not keep."""
    return list(map(str.split, generated.split(LINE_BREAK))) == list(map(str.split, target.split(LINE_BREAK)))


class _UnicodeTokenizer:
    def tokenize(self, text: str) -> list[str]:
        """Split a text into lower-case words of any script, for ROUGE."""
        return _WORD.findall(text.lower())

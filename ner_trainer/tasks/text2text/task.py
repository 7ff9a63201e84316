"""Training an encoder-decoder on sources and targets: tokenizing, rows, the loss, generation and the scores.

A packed row holds the same examples on the encoder's side and on the decoder's.
"""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import datasets
import numpy as np
import regex
import torch
from datasets import Dataset
from numpy.typing import NDArray
from tokenizers import AddedToken
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from transformers import (
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import BaseModelOutput

from ner_trainer.config import COLUMN_OPTIONS, DEFAULT_TARGET_LENGTH, GENERATION_OPTIONS, TrainConfig
from ner_trainer.console import counted, log
from ner_trainer.data.cache import INT32_LIST, encode_cached, lengths_of
from ner_trainer.data.corpus import column, content_hash
from ner_trainer.data.records import quoted
from ner_trainer.engine.task import Card, Scores, Task, tolerance_for
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import MicroBatch, Sizes, choose_max_length
from ner_trainer.runtime.packing import Inputs, additive_mask, fault_in_packed, lay_out
from ner_trainer.runtime.pretrained import load_config, load_tokenizer, load_weights, set_dropout
from ner_trainer.tasks import record_settings, saved_settings

IGNORE_INDEX = -100  # the label that cross_entropy leaves out
# The generation settings that a model keeps. Its others, such as a minimum length, suit its earlier training.
KEPT_GENERATION_SETTINGS = ("bos_token_id", "forced_bos_token_id", "forced_eos_token_id", "bad_words_ids")
LINE_BREAK = "\n"

Rows = Sequence[Sequence[Sequence[int]]]  # the subwords of each text in each row
Encoded = tuple[list[list[int]], list[bool]]  # each text's subwords, and whether it was cut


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


class Markers(NamedTuple):
    """The ids of the special tokens."""

    start: int  # the decoder's first input
    end: int
    pad: int


class Generation(NamedTuple):
    """What the model gives for one example."""

    loss: float  # summed over the target
    subwords: list[int]  # as generated


def is_seq2seq(config: PreTrainedConfig) -> bool:
    """Tell whether a model is an encoder-decoder that transformers can generate text with."""
    return bool(config.is_encoder_decoder) and type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING


class TextCodec:
    """Turns texts into subwords and back, under a run's options or those that the model was saved with."""

    def __init__(self, name: str, model_config: PreTrainedConfig, options: TrainConfig) -> None:
        if not is_seq2seq(model_config):
            raise InputError(
                f"{name} is a {model_config.model_type} model, and text to text needs one with an encoder and a "
                "decoder. Choose one such as google/flan-t5-base or google-t5/t5-small."
            )
        self.tokenizer = tokenizer = load_tokenizer(name)
        if getattr(tokenizer, "tgt_lang", "") is None:
            raise InputError(
                f"{name} marks each text with its language, and names none for the targets. Save it to a folder with a "
                "tokenizer that was loaded with src_lang and tgt_lang, or choose a model such as google/mt5-small."
            )
        saved = saved_settings(model_config)
        prefix, source_length, target_length, beams = (
            saved.get(option) if getattr(options, option) is None else getattr(options, option)
            for option in GENERATION_OPTIONS
        )
        # Either option limits the source, and the lower wins.
        stated = {flag: value for flag in ("max_source_length", "max_length") if (value := getattr(options, flag))}
        option = min(stated, key=stated.__getitem__, default="max_source_length")
        self.source_prefix: str = prefix or ""
        self.max_source_length = choose_max_length(stated.get(option, source_length), model_config, tokenizer, option)
        self.max_target_length = choose_max_length(
            target_length or DEFAULT_TARGET_LENGTH, model_config, tokenizer, "max_target_length"
        )
        self.num_beams: int = beams or 1
        pad = tokenizer.pad_token_id or 0
        starts = (getattr(model_config, "decoder_start_token_id", None), tokenizer.bos_token_id, pad)
        end = pad if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.markers = Markers(next(start for start in starts if start is not None), end, pad)
        if len(tokenizer(self.source_prefix)["input_ids"]) >= self.max_source_length:
            raise InputError(
                f"--source_prefix alone fills the {self.max_source_length} subwords of a source. Shorten it."
            )

    @property
    def keeps_line_breaks(self) -> bool:
        """Tell whether a line break comes back from its subwords. SentencePiece makes a space of it."""
        return LINE_BREAK in self.tokenizer.decode(self.tokenizer(f"a{LINE_BREAK}b")["input_ids"])

    def add_line_break(self) -> int:
        """Give the line break a token of its own, which is saved with the tokenizer, and return its id."""
        self.tokenizer.add_tokens([AddedToken(LINE_BREAK, normalized=False)])
        return int(self.tokenizer.get_added_vocab()[LINE_BREAK])

    @property
    def settings(self) -> dict[str, Any]:
        """Return the generation options in force, by name."""
        return {option: getattr(self, option) for option in GENERATION_OPTIONS}

    def encode_sources(self, texts: Sequence[str]) -> Encoded:
        """Tokenize sources behind the prefix. Return their subwords, and whether each was cut."""
        prefixed = [self.source_prefix + text for text in texts]
        encoded = self.tokenizer(prefixed, truncation=True, max_length=self.max_source_length)
        return [ids or [self.markers.end] for ids in encoded["input_ids"]], _truncation_flags(encoded)

    def encode_targets(self, texts: Sequence[str]) -> Encoded:
        """Tokenize targets, each with the end token last. Return their subwords, and whether each was cut."""
        limit, end = self.max_target_length, self.markers.end
        encoded = self.tokenizer(text_target=list(texts), truncation=True, max_length=limit)
        ended = [ids if end in ids[-1:] else [*ids[: limit - 1], end] for ids in encoded["input_ids"]]
        return ended, _truncation_flags(encoded)

    def decode(self, generated: Sequence[list[int]]) -> list[str]:
        """Turn generated subwords back into texts, without special tokens."""
        texts = self.tokenizer.batch_decode(
            list(generated), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        if LINE_BREAK in self.tokenizer.get_added_vocab():  # it is decoded as a word, with a space beside it
            texts = [re.sub(f" ?{LINE_BREAK} ?", LINE_BREAK, text) for text in texts]
        return [text.strip() for text in texts]

    def generation_config(self, own: GenerationConfig) -> GenerationConfig:
        """Build the generation settings for these options, keeping a few of the model's `own`."""
        return GenerationConfig(
            decoder_start_token_id=self.markers.start,
            eos_token_id=self.markers.end,
            pad_token_id=self.markers.pad,
            max_new_tokens=self.max_target_length,
            num_beams=self.num_beams,
            **{name: getattr(own, name) for name in KEPT_GENERATION_SETTINGS},
        )


def _truncation_flags(encoded: Any) -> list[bool]:
    """Tell of each text in a tokenizer's output whether it was truncated."""
    return [bool(encoding.overflowing) for encoding in encoded.encodings]


@torch.no_grad()
def add_embedding(model: Any, token: int, like: list[int]) -> None:
    """Give a new token its rows in the embeddings and the output layer, near those of the tokens `like` it.

    Under LoRA the rows never change, and a token whose row is only a mean of others can never score highest. So each
    gets a direction of its own, drawn alike on every rank. T5's spare rows would not do, since they are nearly equal.
    """
    embeddings, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    if (missing := token + 1 - len(embeddings)) > 0:
        grown = torch.cat([output, output[:missing]])
        model.resize_token_embeddings(token + 1, mean_resizing=False)
        if output is not embeddings:  # transformers 5 calls every T5 tied, and resizing makes it so
            model.get_output_embeddings().weight = torch.nn.Parameter(grown)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if not (rows := layer.weight).is_meta:
            noise = torch.randn(rows.shape[1], generator=torch.Generator().manual_seed(0))
            rows[token] = rows[like].mean(0) + noise * rows[:token].std(0)


def lay_out_texts(sources: Rows, targets: Rows, markers: Markers, multiple: int = 1, longest_target: int = 0) -> Inputs:
    """Build the model's inputs and labels. Pad each side to a `multiple`, but targets not beyond `longest_target`."""
    source_length, unpadded = (max(sum(map(len, row)) for row in rows) for rows in (sources, targets))
    target_length = max(unpadded, min(math.ceil(unpadded / multiple) * multiple, longest_target))
    inputs = lay_out(sources, math.ceil(source_length / multiple) * multiple, markers.pad)
    decoder = lay_out([[[markers.start, *ids[:-1]] for ids in row] for row in targets], target_length, markers.pad)
    if inputs.pop("positions", None) is not None:  # only models with relative positions can be packed
        inputs["target_segments"] = decoder["segments"]
    labels = lay_out(targets, target_length, IGNORE_INDEX)["input_ids"]
    return {**inputs, "decoder_input_ids": decoder["input_ids"], "labels": labels}


def summed_loss(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """Sum the cross-entropy over all the targets' subwords."""
    logits, _ = _forward(model, inputs)
    return cross_entropy(logits.flatten(0, 1).float(), inputs["labels"].flatten(), reduction="sum")


def loss_and_generation(model: PreTrainedModel, inputs: Inputs) -> list[Generation]:
    """Compute each example's loss, and generate its output. The rows must not be packed."""
    labels, (logits, encoded) = inputs["labels"], _forward(model, inputs)
    losses = cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none").view_as(labels).sum(1)
    del logits
    # Where each layer's weights are gathered from all ranks, a rank that has finished must keep step.
    is_sharded = any(isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in model.parameters())
    generated = model.generate(  # type: ignore[operator]
        encoder_outputs=encoded, attention_mask=inputs["attention_mask"], use_cache=True, synced_gpus=is_sharded
    )
    return list(map(Generation, losses.tolist(), generated[:, 1:].tolist()))


def _forward(model: PreTrainedModel, inputs: Inputs) -> tuple[Tensor, BaseModelOutput]:
    """Return the decoder's logits and the encoder's output.

    The encoder is run apart, since the model has one mask for self- and cross-attention, and packed rows need two.
    """
    if "segments" in inputs:
        sources, targets = inputs["segments"][:, None, None, :], inputs["target_segments"][:, None, :, None]
        encoder_mask = additive_mask(model, sources.mT == sources)
        decoder_mask = additive_mask(model, (targets == targets.mT).tril())
        cross_mask = additive_mask(model, (targets == sources) | (targets == 0))  # so that padding sees something
    else:
        encoder_mask = cross_mask = inputs["attention_mask"]
        decoder_mask = None
    encoded = model.get_encoder()(input_ids=inputs["input_ids"], attention_mask=encoder_mask)
    output = model(
        encoder_outputs=encoded,
        attention_mask=cross_mask,
        decoder_input_ids=inputs["decoder_input_ids"],
        decoder_attention_mask=decoder_mask,
        use_cache=False,
    )
    return output.logits, encoded


@torch.no_grad()
def packing_fault(model: PreTrainedModel, markers: Markers, longest: int) -> str | None:
    """Try packed rows against separate ones. Return why packing would change this model's logits, or None."""
    # One source is long, since a short one would hide a window of local attention.
    random, vocabulary = np.random.RandomState(0), model.config.get_text_config(decoder=True).vocab_size
    sources, targets = (
        [random.randint(vocabulary, size=size).tolist() for size in sizes]
        for sizes in ((3, max(2, longest - 5), 2), (4, 2, 3))
    )
    model.eval()

    def logits_of_row(row_sources: list[list[int]], row_targets: list[list[int]]) -> Tensor:
        return _forward(model, lay_out_texts([row_sources], [row_targets], markers))[0][0]

    expected = torch.cat([logits_of_row([source], [target]) for source, target in zip(sources, targets, strict=True)])
    return fault_in_packed(lambda: logits_of_row(sources, targets), expected)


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

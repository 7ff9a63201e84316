"""Sources and targets through an encoder-decoder: tokenizing, laying out rows, the loss and generation.

A packed row holds the same examples on the encoder's side and on the decoder's.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import AddedToken
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from ner_trainer.config import DEFAULT_TARGET_LENGTH, GENERATION_OPTIONS, TrainConfig
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import choose_max_length
from ner_trainer.runtime.packing import Inputs, additive_mask, fault_in_packed, lay_out
from ner_trainer.runtime.pretrained import load_tokenizer
from ner_trainer.tasks import saved_settings

IGNORE_INDEX = -100  # the label that cross_entropy leaves out
# The generation settings that a model keeps. Its others, such as a minimum length, suit its earlier training.
KEPT_GENERATION_SETTINGS = ("bos_token_id", "forced_bos_token_id", "forced_eos_token_id", "bad_words_ids")
LINE_BREAK = "\n"

Rows = Sequence[Sequence[Sequence[int]]]  # the subwords of each text in each row
Encoded = tuple[list[list[int]], list[bool]]  # each text's subwords, and whether it was cut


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

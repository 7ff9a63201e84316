"""MERGED."""

import copy
import hashlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModel,
    AutoModelForTextEncoding,
    PreTrainedConfig,
    PreTrainedModel,
)

from ner_trainer.config import Pooling
from ner_trainer.console import log
from ner_trainer.errors import InputError, first_line
from ner_trainer.runtime.batching import MicroBatch, RowShape, choose_max_length
from ner_trainer.runtime.packing import Inputs, lay_out, read_slots
from ner_trainer.runtime.pretrained import load_tokenizer, load_weights
from ner_trainer.storage import json_bytes

# --- was tasks/pairs/pooling.py
# How an encoder's output becomes an embedding, in the files that sentence-transformers reads and writes.

# Each pooling's name in newer files, and its flag in the older files, which all versions read.
NAMES: dict[Pooling, tuple[str, str]] = {
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "first": ("cls", "pooling_mode_cls_token"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}


@dataclass(frozen=True)
class Pipeline:
    pooling: Pooling
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False

    def save(self, folder: Path, width: int) -> None:
        steps = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if self.normalize else {})
        flags = {flag: pooling == self.pooling for pooling, (_, flag) in NAMES.items()}
        files = {
            "modules.json": [
                {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for number, (path, kind) in enumerate(steps.items())
            ],
            "sentence_bert_config.json": {"max_seq_length": self.max_length, "do_lower_case": self.lower_case},
            "1_Pooling/config.json": {"word_embedding_dimension": width, **flags},
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(json_bytes(content))


def has_pipeline(name: str) -> bool:
    return _read(name, "modules.json") is not None


def load_pipeline(name: str, config: PreTrainedConfig, pooling: Pooling | None = None) -> Pipeline:
    """The model's own, if it has one. `pooling` overrules it, and then drops the steps that cannot be trained here."""
    if (modules := _read(name, "modules.json")) is None:
        if not pooling and not Path(name).is_dir() and try_to_load_from_cache(name, "modules.json") is None:
            log.warning(f"The hub could not be asked whether {name} has a pooling of its own. If so, pass --pooling.")
        is_decoder = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) not in MODEL_FOR_MASKED_LM_MAPPING
        if is_decoder and pooling == "first":
            raise InputError(f"The first subword of a {config.model_type} model sees no other. Pass --pooling last.")
        return Pipeline(pooling or ("last" if is_decoder else "mean"))
    steps = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    settings = _read(name, f"{steps.get('Pooling')}/config.json") or {}
    stated = settings.get("pooling_mode") or [key for key, on in settings.items() if on and "pooling_mode_" in key]
    modes = [stated] if isinstance(stated, str) else stated
    own = next((ours for ours, theirs in NAMES.items() if len(modes) == 1 and modes[0] in theirs), None)
    unknown = [f"a {kind} step" for kind in steps if kind not in ("Transformer", "Pooling", "Normalize")]
    unknown += [] if own else [f"the pooling {' with '.join(modes) or 'unstated'}"]
    if prompt := (_read(name, "config_sentence_transformers.json") or {}).get("default_prompt_name"):
        unknown.append(f"the default prompt {prompt}")
    if unknown and not pooling:
        raise InputError(
            f"{name} has {' and '.join(unknown)}, which ner_trainer does not do. To train its encoder without that, "
            "pass --pooling mean, first or last."
        )
    if unknown:
        log.warning(f"{name} has {' and '.join(unknown)}, which --pooling replaces.")
    text = _read(name, "sentence_bert_config.json") or {}
    return Pipeline(
        pooling or own or "mean", "Normalize" in steps, text.get("max_seq_length"), bool(text.get("do_lower_case"))
    )


def _read(model: str, file: str) -> Any:
    try:
        path = Path(model, file) if Path(model).is_dir() else Path(hf_hub_download(model, file))
        return json.loads(path.read_bytes())
    except (FileNotFoundError, EntryNotFoundError):
        return None
    except (ValueError, HfHubHTTPError) as error:
        raise InputError(f"Cannot read {file} of {model}: {first_line(error)}. Fetch the model again.") from None


# --- was tasks/pairs/tokenizing.py
# Texts to subwords, exactly as sentence-transformers will do it with the saved model.

ABSENT = 0  # in place of a text's id, where a pair has fewer negatives than another


def text_id(subwords: list[int]) -> int:
    """Equal where the model sees the same."""
    digest = hashlib.blake2b(np.array(subwords, np.int32).tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "big", signed=True)


class TextEncoder:
    def __init__(
        self,
        name: str,
        config: PreTrainedConfig,
        max_length: int | None = None,
        pooling: Pooling | None = None,
        normalize: bool | None = None,
    ) -> None:
        self.tokenizer, own = load_tokenizer(name), load_pipeline(name, config, pooling)
        self.max_length = choose_max_length(max_length or own.max_length, config, self.tokenizer)
        normalize = own.normalize if normalize is None else normalize
        self.pipeline = replace(own, max_length=self.max_length, normalize=normalize)
        # Padding is masked, so any token serves a decoder that has none. On the left it would shift the positions.
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        self.pad_id: int = self.tokenizer.pad_token_id or 0

    def __call__(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        """Each text's subwords, and whether it was cut at `max_length`."""
        texts = [text.lower() if self.pipeline.lower_case else text for text in texts]
        encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length)
        stand_in = [self.tokenizer.unk_token_id or 0]  # for a text that yields no subwords
        return [ids or stand_in for ids in encoded["input_ids"]], [bool(e.overflowing) for e in encoded.encodings or ()]


# --- was tasks/pairs/model.py
# Texts to embeddings: all the texts of every pair go through the encoder in one forward pass.

Embeddings = NDArray[np.float32]
POOLED = {"mean": slice(None), "first": slice(1), "last": slice(-1, None)}


def build_encoder(name: str, config: PreTrainedConfig, *, pretrained: bool = True) -> PreTrainedModel:
    auto_class: Any = AutoModelForTextEncoding if config.is_encoder_decoder or "t5" in config.model_type else AutoModel
    if type(config) not in auto_class._model_mapping:
        raise InputError(
            f"transformers has no text encoder for {config.model_type} models. "
            "Choose another, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    config = copy.deepcopy(config)
    model: PreTrainedModel = (
        load_weights(auto_class, name, config) if pretrained else auto_class.from_config(config, dtype=torch.float32)
    )
    if isinstance(pooler := getattr(model, "pooler", None), torch.nn.Module):
        pooler.requires_grad_(False)  # unused, but loaders expect it
    return model


def collate_texts(texts: Sequence[ArrayLike], row_shape: RowShape, pooling: Pooling, pad_id: int) -> Inputs:
    """`pooled_slots` indexes the flattened rows, and `owners` says whose embedding each of those slots goes into."""
    ids = [np.asarray(text) for text in texts]
    rows: MicroBatch = row_shape.cut(range(len(ids)), np.array(list(map(len, ids))), sys.maxsize)[0]
    pooled = {}
    for number, members in enumerate(rows.rows):
        start = number * rows.length
        for text in members:
            pooled[text] = np.arange(start, start + len(ids[text]))[POOLED[pooling]]
            start += len(ids[text])
    counts = torch.tensor([len(pooled[text]) for text in range(len(ids))])
    return {
        **lay_out([[ids[text] for text in members] for members in rows.rows], rows.length, pad_id),
        "pooled_slots": torch.from_numpy(np.concatenate([pooled[text] for text in range(len(ids))])),
        "owners": torch.repeat_interleave(counts),
        "counts": counts,
    }


def embed_texts(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    vectors = read_slots(model, inputs, inputs["pooled_slots"]).float()
    sums = vectors.new_zeros(len(inputs["counts"]), vectors.shape[1]).index_add(0, inputs["owners"], vectors)
    return sums / inputs["counts"][:, None]


def embed_pairs(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """Pairs x texts x width, of length 1: every loss and score is made of cosines. An absent negative is zeros."""
    vectors = torch.nn.functional.normalize(embed_texts(model, inputs), dim=-1)
    if "text_numbers" not in inputs:
        return torch.unflatten(vectors, 0, (-1, 2))
    return torch.nn.functional.pad(vectors, (0, 0, 0, 1))[inputs["text_numbers"]]


def pair_embeddings(model: PreTrainedModel, inputs: Inputs) -> list[Embeddings]:
    return list(embed_pairs(model, inputs).cpu().numpy())

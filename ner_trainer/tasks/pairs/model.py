"""Texts to embeddings: tokenizing, the encoder and its pooling, as sentence-transformers does them.

The pooling is saved in, and read from, that library's files. All the texts of a micro-batch go through the encoder in
one forward pass.
"""

import copy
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
from ner_trainer.runtime.batching import RowShape, choose_max_length
from ner_trainer.runtime.packing import Inputs, lay_out, read_slots
from ner_trainer.runtime.pretrained import load_tokenizer, load_weights, pinned_commit
from ner_trainer.storage import json_bytes

# Each pooling's name in newer files, and its flag in the older files, which all versions read.
POOLING_NAMES: dict[Pooling, tuple[str, str]] = {
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "first": ("cls", "pooling_mode_cls_token"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}

POOLED_POSITIONS = {"mean": slice(None), "first": slice(1), "last": slice(-1, None)}

TUNED_ENCODER_RATE = 1e-4  # the most by default for a model that embeds texts already, since more undoes that

Embeddings = NDArray[np.float32]


@dataclass(frozen=True)
class Pipeline:
    """The steps around the encoder: how a text is prepared, and how the output becomes an embedding."""

    pooling: Pooling
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False

    def save(self, folder: Path, width: int) -> None:
        """Write the files from which sentence-transformers builds these steps."""
        steps = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if self.normalize else {})
        flags = {flag: pooling == self.pooling for pooling, (_, flag) in POOLING_NAMES.items()}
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
    """Tell whether a model has the modules.json of sentence-transformers."""
    return _read_json(name, "modules.json") is not None


def load_pipeline(name: str, config: PreTrainedConfig, pooling: Pooling | None = None) -> Pipeline:
    """Read a model's pipeline, or choose one for a plain model. Unsupported steps are dropped only with `pooling`."""
    if (modules := _read_json(name, "modules.json")) is None:
        is_known = Path(name).is_dir() or try_to_load_from_cache(name, "modules.json", revision=pinned_commit(name))
        if not (pooling or is_known):
            log.warning(f"The hub could not be asked whether {name} has a pooling of its own. If so, pass --pooling.")
        is_decoder = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) not in MODEL_FOR_MASKED_LM_MAPPING
        if is_decoder and pooling == "first":
            raise InputError(f"The first subword of a {config.model_type} model sees no other. Pass --pooling last.")
        return Pipeline(pooling or ("last" if is_decoder else "mean"))
    steps = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    settings = _read_json(name, f"{steps.get('Pooling')}/config.json") or {}
    stated = settings.get("pooling_mode") or [key for key, on in settings.items() if on and "pooling_mode_" in key]
    modes = [stated] if isinstance(stated, str) else stated
    own = next((ours for ours, theirs in POOLING_NAMES.items() if len(modes) == 1 and modes[0] in theirs), None)
    unsupported = [f"a {kind} step" for kind in steps if kind not in ("Transformer", "Pooling", "Normalize")]
    unsupported += [] if own else [f"the pooling {' with '.join(modes) or 'unstated'}"]
    if prompt := (_read_json(name, "config_sentence_transformers.json") or {}).get("default_prompt_name"):
        unsupported.append(f"the default prompt {prompt}")
    if unsupported and not pooling:
        raise InputError(
            f"{name} has {' and '.join(unsupported)}, which ner_trainer does not do. To train its encoder without "
            "that, pass --pooling mean, first or last."
        )
    if unsupported:
        log.warning(f"{name} has {' and '.join(unsupported)}, which --pooling replaces.")
    tokenizing = _read_json(name, "sentence_bert_config.json") or {}
    max_length, lower_case = tokenizing.get("max_seq_length"), bool(tokenizing.get("do_lower_case"))
    return Pipeline(pooling or own or "mean", "Normalize" in steps, max_length, lower_case)


def _read_json(model: str, file: str) -> Any:
    """Read a JSON file of a model in a folder or on the hub. Return None if there is no such file."""
    try:
        if Path(model).is_dir():
            return json.loads(Path(model, file).read_bytes())
        return json.loads(Path(hf_hub_download(model, file, revision=pinned_commit(model))).read_bytes())
    except (FileNotFoundError, EntryNotFoundError):
        return None
    except (ValueError, HfHubHTTPError) as error:
        raise InputError(f"Cannot read {file} of {model}: {first_line(error)}. Fetch the model again.") from None


class TextEncoder:
    """Turns texts into the model's inputs, exactly as sentence-transformers will with the saved model."""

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
        """Tokenize texts. Return each one's subwords, and whether it was cut at `max_length`."""
        texts = [text.lower() if self.pipeline.lower_case else text for text in texts]
        encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length)
        fallback = [self.tokenizer.unk_token_id or 0]  # for a text that yields no subwords
        return [ids or fallback for ids in encoded["input_ids"]], [bool(e.overflowing) for e in encoded.encodings or ()]

    def collate(self, texts: Sequence[ArrayLike], row_shape: RowShape) -> Inputs:
        """Lay out tokenized texts as rows, with the `pooled_slots` of the flattened rows and each slot's text."""
        ids = [np.asarray(text) for text in texts]
        batch = row_shape.cut(range(len(ids)), np.array(list(map(len, ids))), sys.maxsize)[0]
        pooled = {}
        for number, row in enumerate(batch.rows):
            start = number * batch.length
            for text in row:
                pooled[text] = np.arange(start, start + len(ids[text]))[POOLED_POSITIONS[self.pipeline.pooling]]
                start += len(ids[text])
        counts = torch.tensor([len(pooled[text]) for text in range(len(ids))])
        return {
            **lay_out([[ids[text] for text in row] for row in batch.rows], batch.length, self.pad_id),
            "pooled_slots": torch.from_numpy(np.concatenate([pooled[text] for text in range(len(ids))])),
            "owners": torch.repeat_interleave(counts),
            "counts": counts,
        }


def build_encoder(name: str, config: PreTrainedConfig, *, pretrained: bool = True) -> PreTrainedModel:
    """Load a model's text encoder in float32, or without `pretrained` build it from the config alone."""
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


def embed_texts(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """Run the encoder, and return for each text the mean of the vectors at its pooled slots."""
    vectors = read_slots(model, inputs, inputs["pooled_slots"]).float()
    sums = vectors.new_zeros(len(inputs["counts"]), vectors.shape[1]).index_add(0, inputs["owners"], vectors)
    return sums / inputs["counts"][:, None]


def embed_pairs(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """Return unit embeddings as pairs x texts x width, with zeros for an absent negative."""
    vectors = torch.nn.functional.normalize(embed_texts(model, inputs), dim=-1)  # every loss and score takes cosines
    if "text_numbers" not in inputs:
        return torch.unflatten(vectors, 0, (-1, 2))
    return torch.nn.functional.pad(vectors, (0, 0, 0, 1))[inputs["text_numbers"]]

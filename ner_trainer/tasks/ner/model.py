"""The half of a head that needs torch: its model and its loss, and running a saved one. head.py has the other half."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ner_trainer.console import log
from ner_trainer.engine.task import Card
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import (
    CPU_TOKENS,
    GROUPED_BY_LENGTH,
    MAX_TOKEN_BUDGET,
    Arrays,
    Collate,
    Cut,
    FastTokenizer,
    MicroBatch,
    ModelConfig,
    ModelSize,
    RowShape,
    Sizes,
    TokenBudget,
    choose_max_length,
    cut_end_to_end,
)
from ner_trainer.runtime.devices import HostCopy, to_device
from ner_trainer.runtime.kernels import has_fused_layers, use_fused_layers
from ner_trainer.runtime.packing import (
    Inputs,
    TorchRuntime,
    as_packed,
    as_tensors,
    predict_examples,
    read_end_to_end,
    read_slots,
)
from ner_trainer.runtime.pretrained import load_config, load_tokenizer, quiet_transformers
from ner_trainer.tasks import saved_settings
from ner_trainer.tasks.ner.head import Codec, WindowScores, WordOutputs, head_of, labels_of, split_by_window
from ner_trainer.tasks.ner.predictor import InMemoryModel
from ner_trainer.tasks.ner.windows import copy_tokenizer

HEAD_MODULES = {"tags": "tag_model", "spans": "span_model"}


class Head(Protocol):
    """The functions of a head's module. Its model gives a vector for each subword, and a word is read at its first."""

    def build_model(self, config: PreTrainedConfig) -> PreTrainedModel:
        """Build the model with random weights."""

    def load_model(self, name: str, config: PreTrainedConfig, earlier_labels: Sequence[str]) -> PreTrainedModel:
        """Load a model for the labels of `config`. `earlier_labels` are the saved head's, if it is of this kind."""

    def summed_loss(self, model: PreTrainedModel, inputs: Inputs) -> Tensor:
        """Return a micro-batch's loss, summed over its words."""

    def add_entity_bias(self, model: PreTrainedModel, bias: float) -> None:
        """Change the head's weights so that the logits of all entities are higher by `bias`."""

    def save_model(self, model: PreTrainedModel, folder: Path) -> None:
        """Write the model's config and weights to a folder."""

    def card(self, labels: Sequence[str]) -> Card:
        """Return what the model card says of a model with this head."""


def import_head(name: str) -> Head:
    """Import the module of the head "tags" or "spans"."""
    return cast(Head, import_module(f"{__package__}.{HEAD_MODULES[name]}"))


def load_saved_model(name: str, config: ModelConfig) -> PreTrainedModel:
    """Load a trained model with its head, whichever kind that is."""
    return import_head(str(head_of(config))).load_model(name, cast(PreTrainedConfig, config), labels_of(config))


def load_ner_config(name: str) -> PreTrainedConfig:
    """Load a model's config, and refuse a model that cannot have a token-classification head."""
    config = load_config(name)
    if type(config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{name} is a {config.model_type} model, which transformers cannot give a token-classification head. "
            "Choose a text encoder such as FacebookAI/roberta-base."
        )
    saved_settings(config)  # refuses a newer format
    return config


def set_labels(config: PreTrainedConfig, labels: Sequence[str]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: number for number, label in enumerate(labels)}


def classifier_of(model: PreTrainedModel) -> tuple[str, nn.Linear]:
    """Return the name and module of a token-classification model's last layer. Each family names it differently."""
    body = set(model.base_model.modules())
    linear = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    return [(name, layer) for name, layer in linear if layer not in body][-1]


def log_type_changes(old: set[str], new: set[str]) -> None:
    """Log which entity types the head keeps, adds and drops."""
    changes = {"keeps": old & new, "adds": new - old, "drops (the training data has none)": old - new}
    clauses = (f"{verb} {', '.join(sorted(types))}" for verb, types in changes.items() if types)
    log.info(f"The model's head {'; '.join(clauses)}.")


def read_words(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    """Run the model, and return its float32 output at each word's first subword."""
    return read_slots(model, inputs, inputs["word_slots"]).float()


def word_outputs(model: PreTrainedModel, inputs: Inputs) -> list[WordOutputs]:
    """Run the model, and return an array of its words' outputs for each window."""
    return split_by_window(read_words(model, inputs).cpu().numpy(), inputs["word_counts"].cpu().numpy())


class TorchNerRuntime(TorchRuntime):
    """The `Runtime` of a model that is saved for PyTorch."""

    def __init__(self, name: str, config: ModelConfig, device: str | None, mixed_precision: str) -> None:
        super().__init__(partial(load_saved_model, name, config), word_outputs, device, mixed_precision)
        self.budget = TokenBudget(self.max_tokens)
        use_fused_layers(self.model)
        # A CPU pays for every slot, so it gets no padding. A GPU pays for every operation, so it gets one mask.
        self.cut: Cut = GROUPED_BY_LENGTH.cut
        if has_fused_layers(self.model):
            packed = RowShape(packing=True, max_row_length=choose_max_length(None, config, None))
            self.cut = cut_end_to_end if self.device.type == "cpu" else packed.cut

    @staticmethod
    def load_tokenizer(name: str) -> FastTokenizer:
        return load_tokenizer(name)

    def size(self) -> ModelSize:
        """Return the model's number of parameters, and their bytes."""
        parameters = self.model.num_parameters()
        return ModelSize(parameters, 4 * parameters)

    @contextmanager
    def running(self, collate: Collate, sizes: Sizes, codec: Codec) -> Iterator[Callable[[], list[WindowScores]]]:
        """Queue all windows on the device, in micro-batches that fit. Yield a function that waits for their scores.

        A micro-batch is read only once the next is queued, so a GPU has work while the host has its own.
        """
        scores: dict[int, WindowScores] = {}
        unread: deque[tuple[list[int], Sizes, HostCopy]] = deque()

        def read_oldest() -> None:
            examples, word_counts, arriving = unread[0]
            self.require_finite(outputs := arriving.read().numpy())
            scores.update(zip(examples, codec.summarise(outputs, word_counts), strict=True))
            unread.popleft()

        def queue(micro_batch: MicroBatch) -> list[int]:
            arrays = collate(micro_batch)
            arriving = self._start(arrays, sizes[micro_batch.examples].tolist())
            if unread:
                read_oldest()
            unread.append((micro_batch.examples, arrays["word_counts"], arriving))
            return micro_batch.examples

        def wait() -> list[WindowScores]:
            if unread:
                read_oldest()
            return [scores[index] for index in range(len(sizes))]

        predict_examples(queue, range(len(sizes)), sizes, self.budget, self.device, self.cut)
        yield wait

    def _start(self, arrays: Arrays, lengths: list[int]) -> HostCopy:
        """Queue a forward pass and the copy of its words' outputs, and read nothing from the device."""
        if has_fused_layers(self.model):
            arrays = as_packed(arrays)  # transformers would read a mask, to see whether it can do without
        inputs = {name: to_device(tensor, self.device) for name, tensor in as_tensors(arrays).items()}
        with self.inferring():
            if self.cut is cut_end_to_end:
                return HostCopy(read_end_to_end(self.model, inputs, inputs["word_slots"], lengths).float())
            return HostCopy(read_words(self.model, inputs))


class BorrowedRuntime:
    """The `Runtime` of a caller's own model, which may be in training. Nothing is cast, moved or replaced."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.label_count = model, len(labels_of(model.config))
        self.budget = TokenBudget(MAX_TOKEN_BUDGET["cuda"] if model.device.type == "cuda" else CPU_TOKENS)

    def size(self) -> ModelSize:
        """Return the model's number of parameters, and their bytes."""
        return ModelSize(self.model.num_parameters(), self.model.get_memory_footprint(return_buffers=False))

    @contextmanager
    def running(self, collate: Collate, sizes: Sizes, codec: Codec) -> Iterator[Callable[[], list[WindowScores]]]:
        """Run the model on all windows with dropout off. Yield a function that returns their scores."""
        device = self.model.device

        def predict(micro_batch: MicroBatch) -> list[WindowScores]:
            arrays = collate(micro_batch)
            if arrays["input_ids"].max() >= getattr(self.model.config, "vocab_size", np.inf):
                raise InputError(
                    "The tokenizer has tokens that the model lacks. Pass the model's own tokenizer, or after adding "
                    "tokens call model.resize_token_embeddings(len(tokenizer))."
                )
            inputs = {name: tensor.to(device) for name, tensor in as_tensors(arrays).items()}
            if not np.isfinite(outputs := read_words(self.model, inputs).cpu().numpy()).all():
                raise InputError("This model's output is not finite. If it is in training, that has diverged.")
            if outputs.shape[-1] != self.label_count:
                raise InputError(
                    f"This model scores {outputs.shape[-1]} labels, and its config names {self.label_count}. Set "
                    "config.id2label to its classifier's labels, and make the Tagger again."
                )
            return codec.summarise(outputs, arrays["word_counts"])

        # By module, since a caller may keep a frozen encoder in evaluation mode under a head that trains.
        modes = {module: module.training for module in self.model.modules()}
        try:
            self.model.eval()
            scores = predict_examples(predict, range(len(sizes)), sizes, self.budget, device)
        finally:
            for module, is_training in modes.items():
                module.training = is_training
        yield lambda: scores

    def save(self, config: ModelConfig, tokenizer: FastTokenizer, folder: Path) -> None:
        """Write a copy of the model to a folder. Its own `save_pretrained` would change its config."""
        with torch.random.fork_rng(devices=[]):
            duplicate = import_head("tags").build_model(cast(PreTrainedConfig, copy.deepcopy(config)))
        try:
            duplicate.load_state_dict(self.model.state_dict())
        except RuntimeError:
            raise InputError(
                "This model cannot be copied, as when it has adapters or shards. Save it whole, and pass its folder."
            ) from None
        with quiet_transformers():
            duplicate.save_pretrained(folder)
        cast(PreTrainedTokenizerBase, tokenizer).save_pretrained(folder)


def borrow_model(model: nn.Module, tokenizer: FastTokenizer) -> InMemoryModel:
    """Find the token-classification model inside any wrappers, and copy what predicting would change."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if any(hasattr(module, "prompt_encoder") for module in modules):
        raise InputError(
            "This model has a learnt prompt, which peft adds outside the model, so Tagger would not use it. "
            "Adapters inside the model, such as LoRA, do work."
        )
    # FSDP derives a class of its own, and peft's wrapper has such a name too.
    inner = next((it for it in modules if isinstance(it, PreTrainedModel) and _token_classifier_name(it)), None)
    if inner is None:
        raise InputError(
            f"Tagger.from_model takes a model of AutoModelForTokenClassification, not a {type(model).__name__}. "
            "For a folder or a name on the hub, call Tagger.from_pretrained."
        )
    config = copy.deepcopy(inner.config)
    config.architectures = [_token_classifier_name(inner)]  # until it is saved, that is the pretrained model's
    if head_of(config) != "tags":
        raise InputError(
            "This model came from a folder with a span head, which only Tagger.from_pretrained loads. "
            "If you have given it a head for tags, run `del model.config.ner_trainer`."
        )
    if "LABEL_0" in labels_of(config):
        raise InputError(
            "This model's labels have no names. Load it with id2label=dict(enumerate(labels)), where `labels` is "
            'the features["labels"].feature.names of what encode() returns.'
        )
    return InMemoryModel(config, copy_tokenizer(tokenizer), BorrowedRuntime(inner))


def _token_classifier_name(model: PreTrainedModel) -> str:
    """Return the name of transformers' token-classification class that a model is one of, or an empty string."""
    names = [kind.__name__ for kind in type(model).__mro__ if kind.__name__.endswith("ForTokenClassification")]
    return next((name for name in reversed(names) if not name.startswith("Generic")), "")

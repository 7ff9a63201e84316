"""What `doctor` trains: a tiny BERT with random weights, on made-up sentences."""

import random
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import BertConfig, BertForTokenClassification, BertTokenizer, PreTrainedModel

from ner_trainer.config import TrainConfig
from ner_trainer.data.splits import load_splits
from ner_trainer.engine.model import build_trainable
from ner_trainer.runtime.batching import GlobalBatches, RowShape
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import quiet_transformers
from ner_trainer.scratch import scratch_folder
from ner_trainer.tasks.ner.task import NerTask

SENTENCE_COUNT = 400
WORDS = {kind: [f"{kind.lower()}{number}" for number in range(40)] for kind in ("O", "PER", "LOC", "ORG")}
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
WIDTH = 1024  # of the feed-forward layers, so that activations outweigh all else
MORE_THAN_ANY_DEVICE = 2**50  # bytes

Weights = dict[str, Tensor]


def write_sentences(path: Path) -> Path:
    """Write tagged sentences of many lengths as CoNLL, the same ones on every rank."""
    draw, lines = random.Random(0), []
    for _ in range(SENTENCE_COUNT):
        for kind in draw.choices(list(WORDS), weights=(12, 1, 1, 1), k=draw.randint(5, 16)):
            tags = ["O"] if kind == "O" else [f"B-{kind}", f"I-{kind}"][: draw.randint(1, 2)]
            lines += [f"{draw.choice(WORDS[kind])} {tag}" for tag in tags]
        lines.append("")
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def model_files() -> dict[str, bytes]:
    """As bytes, for rank 0 to send: the nodes may share no disk."""
    words = [word for of_a_kind in WORDS.values() for word in of_a_kind]
    tokenizer = BertTokenizer({piece: n for n, piece in enumerate([*SPECIAL_TOKENS, *words])}, do_lower_case=False)
    with torch.random.fork_rng([]), quiet_transformers(), scratch_folder() as folder:
        torch.default_generator.manual_seed(0)
        settings = BertConfig.from_dict({**SHAPE, "vocab_size": len(tokenizer), "intermediate_size": WIDTH})
        BertForTokenClassification(settings).bert.save_pretrained(folder)  # with no head, as users' models come
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}


class WatchedTask(NerTask):
    """NER, which notes the types that it computes in, and runs out of memory above `most_slots`."""

    def __init__(self, config: TrainConfig, most_slots: int | None = None) -> None:
        super().__init__(config, load_splits(config, {}))
        self.most_slots, self.training = most_slots, False
        self.dtypes: set[torch.dtype] = set()

    def begin_step(self, batch: Sequence[int]) -> float:
        self.training = True  # what came before was the forecast
        return super().begin_step(batch)

    def loss(self, model: PreTrainedModel, inputs: Inputs) -> Tensor:
        head = model.get_submodule("classifier")
        with head.register_forward_hook(self._watch):
            return super().loss(model, inputs)

    def _watch(self, head: torch.nn.Module, arguments: object, logits: Tensor) -> None:
        if not self.training:
            return
        self.dtypes.add(logits.dtype)
        if self.most_slots and logits.shape[0] * logits.shape[1] > self.most_slots:
            # The allocator's own error, with the activations alive, and at no cost to others on the device.
            torch.empty(MORE_THAN_ANY_DEVICE, dtype=torch.uint8, device=logits.device)


def textbook_weights(config: TrainConfig) -> tuple[Weights, Weights]:
    """Before and after plain SGD on whole padded batches, in one process on the CPU, with none of the engine's step."""
    task = NerTask(config, load_splits(config, {}))
    with torch.random.fork_rng([]), torch.enable_grad():
        model, examples = build_trainable(task, config), task.splits["train"]
        before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        optimizer = torch.optim.SGD(model.parameters(), config.learning_rate or 0)
        batches = GlobalBatches(len(examples.sizes), config.batch_size or 0, config.seed)
        for step in range(config.max_train_steps or 0):
            [whole] = RowShape().cut(batches[step], examples.sizes, sys.maxsize)
            inputs = examples.collate(whole)
            (task.loss(model, inputs) / len(inputs["labels"])).backward()
            optimizer.step()
            optimizer.zero_grad()
    return before, {name: weight.detach() for name, weight in model.named_parameters()}


def distance(first: Weights, second: Weights) -> float:
    return float(torch.stack([(first[name] - second[name]).abs().max() for name in first]).max())

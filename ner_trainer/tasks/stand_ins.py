"""What lets `plan` build the real task where it has no data, or no tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice

from datasets import Dataset
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import TokenizersBackend

from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.data.corpus import store
from ner_trainer.errors import InputError
from ner_trainer.runtime.lengths import LONGEST_DEFAULT
from ner_trainer.runtime.pretrained import load_config, load_tokenizer
from ner_trainer.scratch import scratch_folder
from ner_trainer.tasks import package_of

SUBWORDS_PER_WORD = 2  # on the safe side: English news has about 1.3, and tweets 1.8


def made_up_corpus(config: TrainConfig, count: int) -> Dataset:
    """At least `count` records, whose texts all reach --max_length."""
    records = package_of(config.task).made_up(config, ["a"] * (config.max_length or LONGEST_DEFAULT))
    return Dataset.from_file(str(store(islice(cycle(records), max(count, len(records))))))


@contextmanager
def with_a_tokenizer(config: TrainConfig) -> Iterator[TrainConfig]:
    """A config.json is enough to plan with, so a model without a tokenizer gets one in a temporary copy."""
    model_config = load_config(model := str(config.model_name_or_path))
    with scratch_folder() as folder:
        try:
            load_tokenizer(model)
        except InputError:
            if config.train_file or config.dataset_name or config.teacher:
                log.warning(
                    "The model's tokenizer cannot be loaded, so lengths are estimated from the counts of words."
                )
            model_config.save_pretrained(folder)
            _counting_tokenizer().save_pretrained(folder)
            config = replace(config, model_name_or_path=folder)
        yield config


def _counting_tokenizer() -> TokenizersBackend:
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "a": 1, "b": 2}, "[UNK]"))
    tokenizer.normalizer = normalizers.Replace(Regex(r"\S+"), " a" * SUBWORDS_PER_WORD)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return TokenizersBackend(tokenizer_object=tokenizer, unk_token="[UNK]", pad_token="[UNK]")

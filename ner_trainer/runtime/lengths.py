"""How many subwords a model takes at once."""

from ner_trainer.errors import InputError
from ner_trainer.runtime.protocols import FastTokenizer, ModelConfig

LONGEST_DEFAULT = 512


def choose_max_length(
    asked: int | None, config: ModelConfig, tokenizer: FastTokenizer | None, option: str = "max_length"
) -> int:
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if limit is not None and limit < 1:  # XLNet's way to say that there is none
        limit = None
    if limit and any(family in config.model_type for family in ("roberta", "camembert", "mpnet", "longformer")):
        limit -= 2  # their positions start at 2
    if asked and limit and asked > limit:
        comfort = " For NER nothing is lost, since longer inputs are split into windows." * (option == "max_length")
        raise InputError(f"--{option} is {asked}, but this model takes at most {limit} subwords. Lower it.{comfort}")
    stated = tokenizer.model_max_length if tokenizer is not None else LONGEST_DEFAULT
    return asked or int(min(limit or LONGEST_DEFAULT, stated, LONGEST_DEFAULT))

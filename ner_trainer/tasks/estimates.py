"""What a memory forecast assumes where it has no data, or no tokenizer."""

from ner_trainer.console import log
from ner_trainer.errors import InputError
from ner_trainer.runtime.pretrained import load_config, load_tokenizer

SUBWORDS_PER_WORD = 2  # on the safe side: English news has about 1.3, and tweets 1.8
EXAMPLES = 10_000


def has_tokenizer(model: str) -> bool:
    load_config(model)  # so that an unknown model is not taken for a missing tokenizer
    try:
        load_tokenizer(model)
    except InputError:
        log.warning("The model's tokenizer cannot be loaded, so lengths are estimated from the counts of words.")
        return False
    return True

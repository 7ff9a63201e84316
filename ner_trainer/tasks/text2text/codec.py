"""Texts to subwords and back, under the options of a run or those that a model was saved with."""

from collections.abc import Sequence
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from ner_trainer.config import DEFAULT_TARGET_LENGTH, GENERATION_OPTIONS, TrainConfig
from ner_trainer.errors import InputError
from ner_trainer.runtime.lengths import choose_max_length
from ner_trainer.runtime.pretrained import load_tokenizer
from ner_trainer.tasks.settings import saved_settings
from ner_trainer.tasks.text2text.model import Markers, is_seq2seq

Encoded = tuple[list[list[int]], list[bool]]  # each text's subwords, and whether it was cut

# The rest of a model's own settings, such as a least length, suit what it was trained for before.
KEPT_IN_GENERATION = ("bos_token_id", "forced_bos_token_id", "forced_eos_token_id", "bad_words_ids")


class Codec:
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
        stated = {
            option: value for option in ("max_source_length", "max_length") if (value := getattr(options, option))
        }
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
    def settings(self) -> dict[str, Any]:
        return {option: getattr(self, option) for option in GENERATION_OPTIONS}

    def sources(self, texts: Sequence[str]) -> Encoded:
        prefixed = [self.source_prefix + text for text in texts]
        encoded = self.tokenizer(prefixed, truncation=True, max_length=self.max_source_length)
        return [ids or [self.markers.end] for ids in encoded["input_ids"]], _were_cut(encoded)

    def targets(self, texts: Sequence[str]) -> Encoded:
        """Each ends as generation must, whether or not the tokenizer sees to that."""
        limit, end = self.max_target_length, self.markers.end
        encoded = self.tokenizer(text_target=list(texts), truncation=True, max_length=limit)
        ended = [ids if end in ids[-1:] else [*ids[: limit - 1], end] for ids in encoded["input_ids"]]
        return ended, _were_cut(encoded)

    def decode(self, generated: Sequence[list[int]]) -> list[str]:
        texts = self.tokenizer.batch_decode(
            list(generated), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return [text.strip() for text in texts]

    def generation_config(self, own: GenerationConfig) -> GenerationConfig:
        return GenerationConfig(
            decoder_start_token_id=self.markers.start,
            eos_token_id=self.markers.end,
            pad_token_id=self.markers.pad,
            max_new_tokens=self.max_target_length,
            num_beams=self.num_beams,
            **{name: getattr(own, name) for name in KEPT_IN_GENERATION},
        )


def _were_cut(encoded: Any) -> list[bool]:
    return [bool(encoding.overflowing) for encoding in encoded.encodings]

"""`predict`: texts through a model in batches of bounded size, in their order."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from ner_trainer.cli.predictions import Tagged
from ner_trainer.config import TrainConfig, inference_options
from ner_trainer.console import log
from ner_trainer.data.pairs.reader import read_text_pairs
from ner_trainer.data.records import Pair, ReadOptions
from ner_trainer.data.unlabelled import Text, Texts, open_texts
from ner_trainer.runtime.batches import batches_of
from ner_trainer.tasks.ner.tagger import Tagger
from ner_trainer.tasks.pairs.predictor import Embedder
from ner_trainer.tasks.progress import showing_progress

CHARACTERS_AT_ONCE = 2**18
RECORD_OVERHEAD = 32  # in characters, so that a batch of empty texts ends too


def tag_texts(
    model: str, file: str | None, text: str | None, config: TrainConfig, threshold: float
) -> Iterator[Tagged]:
    """With neither a file nor a text, from standard input."""
    given = None if text is None else nullcontext(Texts(iter([Text(text, {}, 1)])))
    with given or open_texts(file, ReadOptions.of(config)) as texts:
        tagger = Tagger.from_pretrained(model, **inference_options(config))
        with showing_progress(texts.lines) as advance:
            for batch in batches_of(texts.items, _text_size, CHARACTERS_AT_ONCE):
                found = tagger(item.text for item in batch)
                sure = ([entity for entity in its if entity["score"] >= threshold] for its in found)
                yield zip(batch, sure, strict=True)
                advance(len(batch), batch[-1].line)


def compare_texts(model: str, file: str | None, text: str | None, config: TrainConfig) -> Iterator[dict[str, Any]]:
    """The cosine of each pair in the file, or else the text's embedding."""
    embedder = Embedder(model, **inference_options(config))
    if file is None:
        yield {"text": text, "embedding": embedder.embed([text or ""])[0].tolist()}
    else:
        with showing_progress(None) as advance:
            for batch in batches_of(read_text_pairs(file, ReadOptions.of(config)), _pair_size, CHARACTERS_AT_ONCE):
                cosines = embedder.cosines([(pair.sentence1, pair.sentence2) for pair in batch])
                for (first, second, *_, line), cosine in zip(batch, cosines, strict=True):
                    yield {"sentence1": first, "sentence2": second, "score": round(cosine, 4), "line": line}
                advance(2 * len(batch), batch[-1].line)
    if embedder.texts_cut:
        log.warning(f"Texts cut at {embedder.encoder.max_length} subwords (see --max_length): {embedder.texts_cut:,}")


def _text_size(item: Text) -> int:
    """The other fields wait in memory too, but take far less of it than a text that is being tagged."""
    return len(item.text) + len(str(item.fields)) // 16 + RECORD_OVERHEAD


def _pair_size(pair: Pair) -> int:
    return len(pair.sentence1) + len(pair.sentence2) + RECORD_OVERHEAD

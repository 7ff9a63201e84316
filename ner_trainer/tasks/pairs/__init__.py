"""Sentence pairs: one encoder for both texts, trained so that the cosine of their embeddings means something."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from ner_trainer.config import TrainConfig, inference_options
from ner_trainer.console import log
from ner_trainer.data.records import Pair, ReadOptions
from ner_trainer.data.unlabelled import read_text_pairs
from ner_trainer.errors import InputError
from ner_trainer.tasks.pairs.embedder import Embedder
from ner_trainer.tasks.pairs.pooling import has_pipeline
from ner_trainer.tasks.pairs.scale import parse_range
from ner_trainer.tasks.pairs.task import PairsTask
from ner_trainer.tasks.streams import Output, Request, in_batches, showing_progress

build, load = PairsTask, Embedder


def made_up(config: TrainConfig, words: list[str]) -> list[Pair]:
    """With scores, since the contrastive loss too holds one micro-batch's activations."""
    return [Pair(" ".join(words), " ".join(words), score, "", 0) for score in parse_range(config.score_range or "0,1")]


def recognises(model: str, config: PreTrainedConfig) -> bool:
    return has_pipeline(model)


def predict(request: Request) -> Iterator[list[Output]]:
    """The cosine of each pair in the file, or else the text's embedding."""
    if request.pretty or request.threshold:
        raise InputError(f"{request.model} embeds texts and finds no entities. Drop --pretty and --threshold.")
    if request.file is None and request.text is None:
        raise InputError(f"{request.model} embeds texts. Pass either a file of pairs to score, or --text to embed.")
    embedder = Embedder(request.model, **inference_options(request.config))
    if request.file is None:
        yield [{"text": request.text, "embedding": embedder.embed([request.text or ""])[0].tolist()}]
    else:
        pairs = read_text_pairs(request.file, ReadOptions.of(request.config))
        with showing_progress(None) as advance:
            for batch in in_batches(pairs, lambda pair: len(pair.sentence1) + len(pair.sentence2)):
                yield list(map(_output, batch, embedder.cosines([pair[:2] for pair in batch])))
                advance(2 * len(batch), batch[-1].line)
    if embedder.texts_cut:
        log.warning(f"Texts cut at {embedder.encoder.max_length} subwords (see --max_length): {embedder.texts_cut:,}")


def _output(pair: Pair, cosine: float) -> Output:
    return {"sentence1": pair.sentence1, "sentence2": pair.sentence2, "score": round(cosine, 4), "line": pair.line}

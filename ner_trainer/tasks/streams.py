"""`predict`: texts through a model in batches of bounded size, in their order."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich import progress

from ner_trainer.config import TrainConfig, inference_options
from ner_trainer.console import SECONDS_BETWEEN_LINES, counted, log, stderr
from ner_trainer.data.records import Pair, ReadOptions
from ner_trainer.data.unlabelled import Text, Texts, open_texts, read_text_pairs
from ner_trainer.runtime.batching import batches_of
from ner_trainer.tasks.ner.tagger import Entity, Tagger
from ner_trainer.tasks.pairs.predictor import Embedder

Tagged = Iterable[tuple[Text, list[Entity]]]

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


@contextmanager
def showing_progress(total_lines: int | None) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that is told how many more texts are done, and the line that they reach."""
    # Results that scroll on the same terminal would tear the bar, and show the progress themselves.
    visible = stderr.is_terminal and not sys.stdout.isatty()
    bar = progress.Progress(console=stderr, transient=True, redirect_stdout=False)
    task, done, last_line = bar.add_task("starting", total=total_lines), 0, time.monotonic()

    def advance(texts: int, line: int) -> None:
        nonlocal done, last_line
        done += texts
        bar.update(task, completed=line, description=counted(done, "text"))
        if not stderr.is_terminal and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            log.info(f"Done with {counted(done, 'text')}" + (f" ({line / total_lines:.0%})" if total_lines else ""))
            last_line = time.monotonic()

    with bar if visible else nullcontext():
        yield advance

import sys
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext

from ner_trainer.cli.parsing import Parser, config_from
from ner_trainer.cli.printing import print_json
from ner_trainer.config import TrainConfig
from ner_trainer.console import log
from ner_trainer.data.sentence import ReadOptions
from ner_trainer.data.texts import TABLES, Text, Texts, open_texts, require_file
from ner_trainer.errors import InputError
from ner_trainer.inference.batches import batches_of
from ner_trainer.inference.progress import showing_progress

CHARACTERS_AT_ONCE = 2**18
RECORD_OVERHEAD = 32  # in characters, so that a batch of empty texts ends too


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained or exported model's folder, or a model's name on the hub.")
    parser.add_argument(
        "file", nargs="?", help="Text, a table or JSON Lines; pairs for a pairs model. Default: standard input."
    )
    parser.add_argument("--text", help="One text, in place of a file.")
    parser.add_argument(
        "--format",
        choices=["lines", "document", "jsonl", *TABLES],
        help="lines: a text a line; document: all of it is one text. Default: a table or JSON if it is, else lines.",
    )
    parser.add_argument("--text_column_name", metavar="TEXT", help="The column or key of the texts. Default: found.")
    parser.add_argument(
        "--threshold", type=float, default=0.0, metavar="X", help="Leave out entities that score below this, 0 to 1."
    )
    parser.add_flag("pretty", "Show the texts with their entities highlighted, in place of JSON Lines.")
    parser.add_options(["on_bad_rows", "max_length", "mixed_precision", "use_cpu"])


def run(arguments: Namespace) -> None:
    config = config_from(arguments)
    if not 0 <= arguments.threshold <= 1:
        raise InputError(f"--threshold is {arguments.threshold:g}, but scores run from 0 to 1. Try 0.9.")
    if arguments.file and arguments.text is not None:
        raise InputError("Both a file and --text are given. Pass one of them.")
    if arguments.file not in (None, "-"):
        require_file(arguments.file)
    from ner_trainer.inference.embedder import is_pairs_model

    (_compare_pairs if is_pairs_model(arguments.model) else _tag_texts)(arguments, config)


def _tag_texts(arguments: Namespace, config: TrainConfig) -> None:
    with _open(arguments.file, arguments.text, ReadOptions.of(config)) as texts:
        from ner_trainer.inference.output import print_highlighted, print_records
        from ner_trainer.inference.tagger import Tagger

        tagger = Tagger.from_pretrained(
            arguments.model,
            device="cpu" if config.use_cpu else None,
            max_length=config.max_length,
            mixed_precision=config.mixed_precision,
        )
        show = print_highlighted if arguments.pretty else print_records
        with showing_progress(texts.lines) as advance:
            for batch in batches_of(texts.items, _size, CHARACTERS_AT_ONCE):
                found = tagger(item.text for item in batch)
                sure = ([entity for entity in its if entity["score"] >= arguments.threshold] for its in found)
                show(zip(batch, sure, strict=True))
                advance(len(batch), batch[-1].line)


def _compare_pairs(arguments: Namespace, config: TrainConfig) -> None:
    from ner_trainer.data.pairs import read_text_pairs
    from ner_trainer.inference.embedder import Embedder

    if arguments.pretty or arguments.threshold:
        raise InputError(f"{arguments.model} embeds texts and finds no entities. Drop --pretty and --threshold.")
    if arguments.file in (None, "-") and arguments.text is None:
        raise InputError(f"{arguments.model} embeds texts. Pass either a file of pairs to score, or --text to embed.")
    embedder = Embedder(arguments.model, "cpu" if config.use_cpu else None, config.max_length, config.mixed_precision)
    if arguments.text is not None:
        print_json({"text": arguments.text, "embedding": embedder.embed([arguments.text])[0].tolist()})
    else:
        pairs = read_text_pairs(arguments.file, ReadOptions.of(config))
        for batch in batches_of(pairs, lambda pair: sum(map(len, pair)) + RECORD_OVERHEAD, CHARACTERS_AT_ONCE):
            for (first, second), cosine in zip(batch, embedder.cosines(batch), strict=True):
                print_json({"sentence1": first, "sentence2": second, "score": round(cosine, 4)})
    if embedder.texts_cut:
        log.warning(f"Texts cut at {embedder.encoder.max_length} subwords (see --max_length): {embedder.texts_cut:,}")


def _open(file: str | None, text: str | None, options: ReadOptions) -> AbstractContextManager[Texts]:
    if text is not None:
        return nullcontext(Texts(iter([Text(text, {}, 1)])))
    if file in (None, "-") and sys.stdin.isatty():
        raise InputError("There is no text to tag. Pass a file or --text, or pipe text in.")
    return open_texts(None if file == "-" else file, options)


def _size(item: Text) -> int:
    """The other fields wait in memory too, but take far less of it than a text that is being tagged."""
    return len(item.text) + len(str(item.fields)) // 16 + RECORD_OVERHEAD

"""Print the commands' results on standard output: JSON, tables, and text with its entities highlighted."""

from __future__ import annotations

import io
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, get_args

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ner_trainer.console import counted, format_score, gib
from ner_trainer.data.records import Findings, Level, printable
from ner_trainer.data.spans import Span, in_text_order, overlapping_pairs
from ner_trainer.storage import json_line

if TYPE_CHECKING:  # these load more than `COMMAND --help` should
    from ner_trainer.data.statistics import Statistics
    from ner_trainer.tasks import Output

MAX_COLUMNS = 4  # of corpora in the table of entity types; more are added up in one
SEEN_KEYS = ("seen_in_training", "unseen")
COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red", "bright_cyan", "bright_green", "bright_magenta")
# Control characters would drive the terminal, and half a surrogate pair cannot be printed.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send standard output to standard error for a while. DeepSpeed and gloo log there, also from C++."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def print_json(value: Any) -> None:
    print(json_line(value), flush=True)


def print_json_lines(outputs: list[Output]) -> None:
    """Print each object as a line of JSON, and flush."""
    for output in outputs:
        # JSON is UTF-8 in any locale. A lone surrogate becomes the escape that JSON has for it.
        sys.stdout.buffer.write(json_line(output).encode(errors="backslashreplace") + b"\n")
    sys.stdout.buffer.flush()


def _print_plain(content: Table | str, *, soft_wrap: bool = False) -> None:
    """Print a table or a text through rich, which must never take users' text for markup."""
    Console(markup=False, emoji=False, highlight=False).print(content, soft_wrap=soft_wrap)


def _number_table(title: str | Column, headers: Iterable[str]) -> Table:
    """Return an empty table with a column of row names, and a right-aligned column for each header."""
    return Table(title, *(Column(header, justify="right") for header in headers), box=box.SIMPLE_HEAD)


def print_scores(scores: dict[str, Any], title: str) -> None:
    """Print a table of scores and, if the model trained on some of the data, another for the rest."""
    _print_score_table({name: value for name, value in scores.items() if name not in SEEN_KEYS}, title)
    if seen := scores.get("seen_in_training"):
        rest = (
            "The rest alone:" if scores["unseen"] else "That is all of them, so these scores say nothing of new text."
        )
        print(f"  The model was trained on {seen:,} of these records. {rest}")
        if scores["unseen"]:
            _print_score_table(scores["unseen"], "unseen")
    elif seen is None and "seen_in_training" in scores:
        print("  Whether the model was trained on any of this is unknown.")


def _print_score_table(scores: dict[str, Any], title: str) -> None:
    """Print a table of scores: by entity type for NER, and one row a score for the other tasks."""
    if "per_type" not in scores:
        table = _number_table(title, [""])
        for name, value in scores.items():
            table.add_row(name, format_score(value))
        _print_plain(table)
        return
    table = _number_table(Column(title, overflow="fold"), ("precision", "recall", "F1", "support"))
    for name, row in [*scores["per_type"].items(), ("all", scores)]:
        cells = (format_score(row[key]) for key in ("precision", "recall", "f1", "support"))
        table.add_row(name, *cells, style="bold" if row is scores else None)
    _print_plain(table)
    if "f1_interval" in scores:  # a run that an earlier release finished has none
        print("  95% interval of F1: {} to {}".format(*map(format_score, scores["f1_interval"])))
        print("  By overlap: precision {}, recall {}, F1 {}".format(*map(format_score, scores["overlap"].values())))
    if leaks := scores.get("leaks"):
        characters, mentions, documents = map(format_score, leaks.values())
        count = counted(scores["masking"]["documents"], "document")
        print(f"  Leaks if masked: {characters} of characters, {mentions} of mentions, {documents} of {count}")
    if "calibration_error" in scores:
        print(f"  Calibration error: {format_score(scores['calibration_error'])}")


def print_masked(counts: dict[str, Any]) -> None:
    """Print a table of how many places `redact` has masked, by type."""
    table = _number_table(Column("type", overflow="fold"), ["masked"])
    for name, count in counts["masked"].items():
        table.add_row(name, format_score(count))
    table.add_row("all", format_score(sum(counts["masked"].values())), style="bold")
    _print_plain(table)


def print_comparison(comparison: dict[str, Any]) -> None:
    """Print a table of two systems' scores and their difference, by type and overall, and then the verdict."""
    metric = comparison["metric"].capitalize()
    headers = (f"{metric} of A", f"{metric} of B", "B - A", "interval", "p")
    table = _number_table(Column("type", overflow="fold"), headers)
    for name, row in [*comparison["per_type"].items(), ("all", comparison)]:
        interval = "{:+.4f} to {:+.4f}".format(*row["interval"])
        cells = f"{row['a']:.4f}", f"{row['b']:.4f}", f"{row['difference']:+.4f}", interval, f"{row['p_value']:.4f}"
        table.add_row(name, *cells, style="bold" if row is comparison else None)
    _print_plain(table)
    _print_plain(comparison["verdict"], soft_wrap=True)


def print_distillation(metrics: dict[str, Any]) -> None:
    """Print a table of the teacher's and the student's F1, size and speed, and how far they agree."""
    table = _number_table(metrics["split"], ("F1", "parameters", "MB", "sentences/s"))
    for role in ("teacher", "student"):
        model = metrics[role]
        cells = model["f1"], model["parameters"], round(model["bytes"] / 1e6), round(model["sentences_per_second"])
        table.add_row(role, *("" if cell is None else format_score(cell) for cell in cells))
    _print_plain(table)
    print(f"  The student's F1 against the teacher: {format_score(metrics['agreement'])}")


def print_terms_scores(metrics: dict[str, Any]) -> None:
    """Print a table of the model's scores beside those of the terms alone."""
    table = _number_table("", ("precision", "recall", "F1"))
    for split, of_terms in metrics["terms"].items():
        for name, scores in (("terms alone", of_terms), ("model", metrics[split])):
            table.add_row(f"{split}, {name}", *(format_score(scores[key]) for key in ("precision", "recall", "f1")))
    _print_plain(table)


def print_folds(metrics: dict[str, Any]) -> None:
    """Print a table of each fold's scores, with their mean and standard deviation."""
    names = [name for name in metrics["folds"][0] if f"{name}_mean" in metrics]
    table = _number_table("fold", names)
    for number, scores in enumerate(metrics["folds"], 1):
        table.add_row(str(number), *(format_score(scores[name]) for name in names))
    for summary, style in (("mean", "bold"), ("std", None)):
        table.add_row(summary, *(format_score(metrics[f"{name}_{summary}"]) for name in names), style=style)
    _print_plain(table)
    if seen := metrics.get("seen_in_training"):
        print(f"  The folds' models were trained on {seen:,} of their test records, which flatters these scores.")


def print_plan(plan: dict[str, Any], title: str) -> None:
    """Print a plan's settings, a table of the memory that it needs on each GPU, and its advice."""
    print(
        f"{title}: {counted(plan['world_size'], 'GPU')}, mixed precision {plan['mixed_precision']}, "
        f"sharding {plan['sharding']}, up to {plan['max_tokens']:,} tokens at a time"
    )
    table = _number_table("on each GPU", [""])
    for name, needed in plan["breakdown"].items():
        if needed or name != "loading":
            table.add_row(name, gib(needed))
    table.add_row("peak", gib(plan["peak_bytes"]), style="bold")
    table.add_row("available", gib(plan["available_bytes"]))
    _print_plain(table)
    print(plan["advice"])


def print_check_report(findings: Findings, corpora: list[Statistics], *, overlaps_kept: bool) -> None:
    """Print the faults, repairs and warnings that `check` found, and then each corpus's statistics."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack the data's script
    for level in get_args(Level):
        print(f"{level.capitalize()}s: {findings.count(level) or 'none'}")
        for finding in findings.of(level):
            print(*(f"  {line}" for line in finding.listing()), sep="\n")
    corpora = [corpus for corpus in corpora if corpus.files or corpus.nesting]
    for corpus in corpora:
        files = [counted(len(corpus.files), "file")] if len(corpus.files) > 1 else []
        lengths = "median {median:,}, 95% up to {p95:,}, longest {longest:,}".format(**corpus.summary()["lengths"])
        print(f"\n{corpus.name}: {', '.join(files + corpus.describe())}\n  Words in {corpus.measured}: {lengths}")
        if corpus.nesting:
            _print_nesting(corpus.nesting.summary(), "Overlaps" if overlaps_kept else "With --on_overlap keep")
        if any(source["unlabelled_types"] for other in corpora for source in other.sources):
            _print_sources(corpus.sources)
    if any(corpus.types for corpus in corpora):
        _print_plain(_entity_count_table(corpora))


def _print_sources(sources: list[dict[str, Any]]) -> None:
    """Print which types each group of a corpus's files labels, and which are unknown there."""
    for source in sources:
        types, unknown = (printable(", ".join(source[key])) for key in ("types", "unlabelled_types"))
        first, *others = source["files"]
        files = f"{first} and {counted(len(others), 'other file')}" if others else first
        print(f"  In {files}: {types or 'no entities'}" + (unknown and f"; unknown: {unknown}"))


def _print_nesting(nesting: dict[str, Any], title: str) -> None:
    """Print how many entities are nested or overlap, and the best F1 that a flat tagger could reach on them."""
    print(
        f"  {title}: {nesting['nested']:,} of {nesting['entities']:,} entities inside a longer one, "
        f"{counted(nesting['crossing_pairs'], 'crossing pair')}, "
        f"{counted(nesting['spans_with_several_types'], 'span')} with several types, "
        f"greatest depth {nesting['greatest_depth']}\n"
        f"  Best F1 of a flat tagger: {format_score(nesting['outermost_f1'])} with the outermost entities, which "
        f"--head tags learns, and {format_score(nesting['best_flat_f1'])} at most. --head spans has no such limit"
    )


def _entity_count_table(corpora: list[Statistics]) -> Table:
    """Return a table of how many entities of each type each corpus has."""
    groups = [[corpus] for corpus in corpora] if len(corpora) <= MAX_COLUMNS else [corpora]
    titles = ["entities"] if len(groups) == 1 else [corpus.split or corpus.name for corpus in corpora]
    numbers = (Column(title, justify="right", overflow="fold") for title in titles)
    table = Table(Column("type", overflow="fold"), *numbers, box=box.SIMPLE_HEAD)
    for name in sorted({name for corpus in corpora for name in corpus.types}):
        table.add_row(name, *(f"{sum(corpus.types.get(name, 0) for corpus in group):,}" for group in groups))
    return table


def print_highlighted(outputs: list[Output]) -> None:
    """Print each text with its entities in colour, and in brackets for where there is no colour."""
    console = Console(soft_wrap=True)
    for output in outputs:
        scores = {Span(found["start"], found["end"], found["label"]): found["score"] for found in output["entities"]}
        console.print(_highlight_spans(_UNPRINTABLE.sub("\ufffd", output["text"]), scores))


def _highlight_spans(text: str, scores: dict[Span, float]) -> Text:
    """Return a text with each span as [words](TYPE score). Crossing spans are numbered, or they would look nested."""
    spans = in_text_order(scores)
    crossing = {span for one, other, kind in overlapping_pairs(spans) if kind == "crossing" for span in (one, other)}
    numbers = {span: f"#{number} " for number, span in enumerate(in_text_order(crossing), 1)}
    # At one offset, spans close before others open, and inner spans close first.
    edges = [(span.end, False, span) for span in reversed(spans)] + [(span.start, True, span) for span in spans]
    shown, done, opened_at = Text(), 0, {}
    for offset, opens, span in sorted(edges, key=lambda edge: edge[0]):
        shown.append(text[done:offset])
        done, number = offset, numbers.get(span, "")
        if opens:
            opened_at[span] = len(shown)
            shown.append(f"[{number}")
        else:
            colour = COLOURS[zlib.crc32(span.type.encode()) % len(COLOURS)]
            shown.append("]").stylize_before(f"bold {colour}", opened_at[span])
            shown.append(f"({number}{span.type} {scores[span]:.2f})", f"not bold {colour}")
    return shown.append(text[done:])

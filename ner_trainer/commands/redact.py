"""`redact`: write masked copies of documents and tables to a new folder.

It fails closed. Every file is read before any is masked, and the folder gets all the masked files or none.
"""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from ner_trainer.config import (
    RUNNING_OPTIONS,
    PathLike,
    config_from_keywords,
    list_paths,
)
from ner_trainer.console import counted, log, showing_messages, silenced
from ner_trainer.data.discovery import find_every_file
from ner_trainer.data.documents import DocumentReader
from ner_trainer.data.records import ReadOptions, escape_surrogates, printable, withholding_quotes
from ner_trainer.data.rewriting import EMPTIED, Record, Rewriter, open_rewriter
from ner_trainer.data.terms import Terms
from ner_trainer.data.unlabelled import check_format
from ner_trainer.errors import InputError
from ner_trainer.manifest import listed
from ner_trainer.storage import (
    is_world_readable,
    json_line,
    keep_to_owner,
    refusing_unwritable,
    remove_abandoned_scratch,
    scratch_folder,
    uninterruptible,
    whole_or_absent,
)
from ner_trainer.tasks import in_batches, read_config, showing_progress, size_of_fields
from ner_trainer.tasks.ner.calibration import RecallFit
from ner_trainer.tasks.ner.masking import Masked, PathMasker, Redactor
from ner_trainer.tasks.ner.predictor import Predictor, check_filter_for, choose_types, load_codec
from ner_trainer.tasks.ner.tagger import Tagger, limits_of, load_predictor, model_argument, terms_of

REDACT_OPTIONS = ("format", "text_column_name", "encoding", "terms", *RUNNING_OPTIONS)
FILE_OVERHEAD = 256  # in characters of a batch, since a file that waits there holds on to its first bytes
MAX_NAME_BYTES = 230  # of a masked name, which leaves room for a number and a suffix within the usual 255
MAX_COLUMNS = 100  # that are named, since a JSON file may have new keys in every record

Opener = Callable[[Path], Rewriter]


def redact(
    model: PathLike | Tagger,
    data: PathLike,
    out: PathLike,
    *,
    types: str | Sequence[str] | None = None,
    min_recall: float | None = None,
    numbered: bool = False,
    number_files: bool = False,
    key_file: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Mask the entities in a file, a folder or a glob, and write the results to the new folder `out`.

    Returns that folder as `output`, the numbers of `files` and `texts`, how many places of each type were `masked`,
    and the `unmasked_columns` of tables, which the model does not read. Each has the number of rows in which a term,
    or a name from the row's text, was masked there all the same.
    """
    config = config_from_keywords("redact", options, REDACT_OPTIONS)
    name = model_argument(model, config)
    # A Tagger's threshold is not used: it would only leave more names visible.
    min_recall, own_terms = limits_of(name, min_recall=min_recall)["min_recall"], terms_of(name)
    term_files = [*(own_terms.unchanged_files() if own_terms else ()), *list_paths(config.terms)]
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"redact() masks files, not a {type(data).__name__}. Pass one file, folder or glob.")
    check_format(config.format)
    folder, key_path = _expand(out), None if key_file is None else _expand(key_file)
    _check_outputs(folder, key_path, number_files)
    with showing_messages(), DocumentReader(config.encoding) as documents:
        with withholding_quotes():  # the terms are names too
            terms = Terms.read_by_type(term_files) if term_files else {}
        model_types = load_codec(name, read_config(name)).types
        chosen = choose_types(types, model_types.union(terms))
        _check_terms_are_used(terms, chosen)
        fitted = None if chosen is None or chosen >= model_types else chosen & model_types
        if min_recall and fitted is not None and not fitted:
            raise InputError("--min_recall acts on the model's types, and --types has none of those. Drop one of them.")
        check_filter_for(name, 0, None, min_recall, fitted)

        open_file = partial(open_rewriter, options=ReadOptions.of(config), documents=documents)
        targets = _name_outputs(_read_all(data, open_file), number_files)
        predictor = load_predictor(name, config)
        redactor = Redactor(predictor, predictor.cutoff_for(min_recall, fitted), terms, chosen, numbered=numbered)
        named = () if number_files else targets.values()
        tally, path_masker = _Tally(), PathMasker(named)
        with _filled_at_once(folder, private=not is_world_readable(targets)) as draft:
            _mask_files(targets, open_file, redactor, draft, tally, path_masker)
            path_masker.note_own_names(redactor)
            renamed = _mask_paths(draft, named, path_masker)
            if key_path:
                _write_key(key_path, targets)

        log.info(f"Wrote {counted(len(targets), 'masked file')} to {folder}")
        if chosen is not None:
            log.info(f"Not masked: {', '.join(sorted(model_types.union(terms) - chosen))}.")
        if min_recall is None:
            _log_expected_leaks(predictor, fitted)
        if not number_files:
            changed = f", except for {renamed:,} in which a name was masked" if renamed else ""
            log.info(f"Files and folders keep their names{changed}. To hide those wholly, pass --number_files.")
        tally.warn_of_columns()
    counts = {"texts": tally.texts, "masked": dict(sorted(tally.masked.items())), "unmasked_columns": tally.columns}
    return {"output": str(folder), "files": len(targets), **counts}


def _expand(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for an unknown ~user)


def _check_outputs(folder: Path, key_file: Path | None, number_files: bool) -> None:
    """Refuse a folder that holds anything, and a key file that would replace a file or travel with the masked ones."""
    with refusing_unwritable(folder, "Pass another --out"):
        if folder.is_dir():
            remove_abandoned_scratch(folder)
        if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(f"{folder} exists, and is not an empty folder. Delete it, or pass another --out.")
    if key_file is None:
        return
    if not number_files:
        raise InputError("--key_file says which file got which number. Add --number_files, or drop it.")
    if key_file.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"--key_file holds the files' names, so it must not lie in {folder}. Put it elsewhere.")
    if os.path.lexists(key_file):
        raise InputError(f"{key_file} exists. Delete it, or pass another --key_file.")


def _check_terms_are_used(terms: Collection[str], chosen: Collection[str] | None) -> None:
    """Refuse --types that leave every term visible, as when the list has PERSON and the model PER."""
    if terms and chosen is not None and not any(name in chosen for name in terms):
        raise InputError(f"--types leaves out all the terms, whose types are {', '.join(sorted(terms))}. Add those.")


def _read_all(data: PathLike, open_file: Opener) -> dict[Path, tuple[Path, str]]:
    """Read every file once, and refuse with all that cannot be masked. Return each one's relative path and suffix."""
    files, skipped = find_every_file(data)
    faults = [f"{printable(str(path))} would be skipped, since {reason}." for path, reason in skipped.items()]
    found = {}
    for path, relative in files.items():
        try:
            with silenced():  # any warning comes again when the file is masked
                for _ in (file := open_file(path)).records():
                    pass
            found[path] = relative, file.suffix
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError(
            "\n  ".join([f"Nothing was written, since {counted(len(faults), 'file')} cannot be masked:", *faults])
            + ("\nMend each, move it away, or leave it out with a glob such as 'letters/*.docx'." * bool(found))
        )
    if not found:
        raise InputError(f"{data} holds no file. Check the path.")
    return found


def _name_outputs(files: dict[Path, tuple[Path, str]], number_files: bool) -> dict[Path, Path]:
    """Return each file's path in the output folder. Of a.pdf and a.docx, that is a.pdf.txt and a.docx.txt."""
    if number_files:
        digits = len(str(len(files)))
        return {path: Path(f"{number:0{digits}}{files[path][1]}") for number, path in enumerate(files, start=1)}

    def short_name(relative: Path, suffix: str) -> Path:
        """Put the suffix in place of the file's own. What follows the dot in "Novak v. Acme" is none."""
        plain = relative.with_suffix("") if relative.suffix.lower() == ".gz" else relative
        return plain.with_suffix(suffix) if plain.suffix[1:].isalpha() else Path(f"{plain}{suffix}")

    def clashes(names: dict[Path, Path]) -> list[Path]:
        """List the files whose name another has too, or a folder, on a disk that ignores case."""
        counts = Counter(str(name).casefold() for name in names.values())
        counts.update({str(folder).casefold() for name in names.values() for folder in name.parents})
        return [path for path, name in names.items() if counts[str(name).casefold()] > 1]

    targets = {path: short_name(*name) for path, name in files.items()}
    for path in clashes(targets):
        relative, suffix = files[path]
        targets[path] = relative if relative.suffix == suffix else Path(f"{relative}{suffix}")
    if same := [printable(str(path)) for path in clashes(targets)]:
        raise InputError(f"{listed(same)} would be written under one name. Rename them, or pass --number_files.")
    return targets


def _mask_paths(folder: Path, files: Collection[Path], path_masker: PathMasker) -> int:
    """Rename the written files and folders whose names hold a masked one. Return their count.

    Where two would get one name, the second gets a number, so that two people's folders stay apart.
    """
    folders = dict.fromkeys(parent for file in files for parent in file.parents[:-1])
    taken = {str(path).casefold() for path in (*files, *folders)}
    numbers, renamed = Counter[Path](), 0
    for old in sorted([*files, *folders], key=lambda path: -len(path.parts)):  # a folder comes after its contents
        name, suffix = (old.name, "") if old in folders else (old.stem, old.suffix)
        if (masked := path_masker(name)) == name:
            continue
        masked = os.fsencode(masked)[:MAX_NAME_BYTES].decode(errors="ignore")
        new = wanted = old.with_name(masked + suffix)
        while str(new).casefold() in taken:
            numbers[wanted] += 1
            new = old.with_name(f"{masked}-{numbers[wanted] + 1}{suffix}")
        taken.add(str(new).casefold())
        (folder / old).rename(folder / new)
        renamed += 1
    return renamed


@contextmanager
def _filled_at_once(folder: Path, *, private: bool) -> Iterator[Path]:
    """Give a draft folder, whose entries move to `folder` if nothing fails. Only its owner reads `private` ones."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with refusing_unwritable(folder, "Make room, or pass another --out"):
            folder.mkdir(parents=True, exist_ok=True)
            with scratch_folder(folder) as draft:  # inside, since the folder may be a mount
                yield draft
                with uninterruptible():
                    for entry in list(draft.iterdir()):
                        if private:  # what a model misses is as confidential as before
                            keep_to_owner(entry)
                        shutil.move(entry, folder / entry.name)
    except BaseException:
        with suppress(OSError):
            for path in made:
                path.rmdir()
        raise


class _Tally:
    """Counts what was masked, and the rows in which a table's other columns had something masked."""

    def __init__(self) -> None:
        self.texts, self.masked, self.columns = 0, Counter[str](), dict[str, int]()
        self.emptied: set[str] = set()

    def add(self, record: Record, masked: Masked) -> None:
        """Count one text."""
        self.texts += 1
        self.masked.update(place.type for place in masked.places)
        for column, cell in record.others.items():
            if cell is EMPTIED:
                self.emptied.add(column)
            elif cell not in (None, "") and (column in self.columns or len(self.columns) < MAX_COLUMNS):
                self.columns[column] = self.columns.get(column, 0) + (str(record.edit(cell)) != str(cell))

    def warn_of_columns(self) -> None:
        """Say which columns were emptied, and which the model did not read."""
        if self.emptied:
            log.warning(f"The lists under {listed(sorted(self.emptied))} are emptied, since they may repeat the text.")
        if self.columns:
            names = [
                printable(name) + (f" (changed in {counted(rows, 'row')})" if rows else "")
                for name, rows in sorted(self.columns.items(), key=lambda column: -column[1])
            ]
            log.warning(
                "The model reads only the column of texts. In these, only terms and the names from the row's text are "
                f"masked: {listed(names)}. Drop any that holds other names, or mask it in another run, with "
                "--text_column_name."
            )


def _mask_files(
    targets: dict[Path, Path],
    open_file: Opener,
    redactor: Redactor,
    folder: Path,
    tally: _Tally,
    path_masker: PathMasker,
) -> None:
    """Mask the files as one stream, so that short ones share the model's batches, and write each to its target."""

    def read() -> Iterator[tuple[int, Rewriter, Record | None]]:
        """Yield each file's records. None comes first, so that a table without rows is written too."""
        for number, path in enumerate(targets):
            yield number, (file := open_file(path)), None
            yield from ((number, file, record) for record in file.records())

    def size_of(item: tuple[int, Rewriter, Record | None]) -> int:
        record = item[2]
        return len(record.text) + size_of_fields(record.others) if record else FILE_OVERHEAD

    def masked(advance: Callable[[int, int], None]) -> Iterator[tuple[Rewriter, Record | None]]:
        for batch in in_batches(read(), size_of):
            results = iter(redactor([record.text for *_, record in batch if record]))
            for _, file, record in batch:
                if record:
                    path_masker.note(record.text, (result := next(results)).places)
                    record = record._replace(text=result.text, edit=partial(redactor.mask_cell, result.names))
                    tally.add(record, result)
                yield file, record
            advance(sum(record is not None for *_, record in batch), batch[-1][0])

    with showing_progress(len(targets)) as advance:
        for file, items in groupby(masked(advance), key=itemgetter(0)):
            (target := folder / targets[file.file.path]).parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as stream:
                file.write(stream, (record for _, record in items if record))


def _write_key(path: Path, targets: dict[Path, Path]) -> None:
    """Write which file got which number, as JSON Lines that only their owner can read."""
    lines = (
        json_line({"masked": str(target), "file": escape_surrogates(str(file))}) for file, target in targets.items()
    )
    with whole_or_absent(path, private=True) as draft, draft.open("w", encoding="utf-8") as stream:
        stream.writelines(f"{line}\n" for line in lines)


def _log_expected_leaks(predictor: Predictor, types: Collection[str] | None) -> None:
    """Say that some names stay visible, and how many did in the model's validation data."""
    fit = RecallFit.from_settings(predictor.settings, predictor.name)
    if fit and (best := fit.points(types)[0]).found < best.mentions:
        log.info(
            f"In the validation data, the model's entities left {best.mentions - best.found:,} of "
            f"{counted(best.mentions, 'mention')} visible, in whole or in part. --min_recall and --terms mask more."
        )
    else:
        log.info("What the model misses stays visible. `ner-trainer evaluate` measures that on labelled text.")

import csv
import gzip
import io
import json
import random
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from ner_trainer import InputError
from ner_trainer.commands.check import write_converted
from ner_trainer.data.records import ReadOptions

PLAIN = ["Ada", "left", "Oslo", "NA", "null", "007", "1.50", "Málaga", "#", "#tag", '"', "'", ",", ";", "|", "北", "😀"]
PLAIN += ["O", "I", "[", "]", "{", "\\", "=", "text", "-", "0"]
AWKWARD = [*PLAIN, "'s", "5\u00a0000", '""', "a,b", "B-52", "```"]  # raw text would not be cut into these
TYPES = ["PER", "LOC", "creative-work", "Ort_Ü"]


def some_corpus(rng, vocabulary):
    corpus = [(["Acme", "Works", "then", "grew", "fast"], [(0, 2, "ORG")])]  # so that there is a scheme to tell
    for _ in range(rng.randint(0, 5)):
        words, spans, at = rng.choices(vocabulary, k=rng.randint(1, 7)), [], 0
        while (at := at + rng.randint(0, 3)) < len(words):
            end = min(at + rng.randint(1, 3), len(words))
            spans.append((at, end, rng.choice(TYPES)))
            at = end
        corpus.append((words, spans))
    rng.shuffle(corpus)
    return corpus


def tagged(words, spans, scheme):
    letters, spelling = SCHEMES[scheme]
    tags = ["o" if scheme == "lower" else "O"] * len(words)
    for start, end, name in spans:
        prefixes = letters[3] if end - start == 1 else letters[0] + letters[1] * (end - start - 2) + letters[2]
        if scheme == "IOB1" and any((other[1], other[2]) == (start, name) for other in spans):
            prefixes = "B" + prefixes[1:]
        tags[start:end] = [spelling.format(prefix, name) for prefix in prefixes]
    return tags


# The prefixes of an entity's first, middle, last and only word, and how a tag is spelt.
SCHEMES = {
    "IOB1": ("IIII", "{}-{}"),
    "IOB2": ("BIIB", "{}-{}"),
    "BIOES": ("BIES", "{}-{}"),
    "BILOU": ("BILU", "{}-{}"),
    "BMES": ("BMES", "{}-{}"),
    "lower": ("biib", "{}-{}"),
    "underscore": ("BIIB", "{}_{}"),
    "suffixed": ("BIIB", "{1}-{0}"),
    "bare": ("IIII", "{1}"),
}


def conll(rows, line="{1} {2}\n", comment=""):
    return "\n".join(
        comment + "".join(line.format(number, *pair) for number, pair in enumerate(zip(*row, strict=True), 1))
        for row in rows
    )


def as_csv(cells, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(cells)
    return text.getvalue()


def sentence_rows(rows, show=" ".join):
    return [("text", "labels"), *((show(words), show(tags)) for words, tags in rows)]


def word_rows(rows):
    cells = [(number, *pair) for number, row in enumerate(rows) for pair in zip(*row, strict=True)]
    return [("sentence_id", "word", "tag"), *cells]


def workbook(cells):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in cells:
        book.active.append(row)
    for row in book.active:
        for cell in row:
            cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    book.save(file)
    return file.getvalue()


def objects(rows):
    return [{"tokens": words, "ner_tags": tags} for words, tags in rows]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(objects(rows)), file)
    return file.getvalue()


TAG_FORMATS = {
    "conll": conll,
    "conll with tabs": partial(conll, line="{1}\t{2}\r\n"),
    "conll 2003": partial(conll, line="{1} NN B-NP {2}\n"),
    "conll with comments": partial(conll, line="{0}\t{1}\t{2}\t-\n", comment="# sent_id = 1\n"),
    "csv": lambda rows: as_csv(sentence_rows(rows)),
    "csv without a header": lambda rows: as_csv(sentence_rows(rows)[1:]),
    "csv with semicolons in utf-16": lambda rows: as_csv(sentence_rows(rows), delimiter=";").encode("utf-16"),
    "csv of printed lists": lambda rows: as_csv(sentence_rows(rows, repr)),
    "csv of words": lambda rows: as_csv(word_rows(rows)),
    "tsv": lambda rows: as_csv(sentence_rows(rows), delimiter="\t"),
    "tsv without quoting": lambda rows: "".join("\t".join(cells) + "\n" for cells in sentence_rows(rows)),
    "tsv of words": lambda rows: as_csv(word_rows(rows), delimiter="\t"),
    "xlsx": lambda rows: workbook(sentence_rows(rows)),
    "xlsx of words": lambda rows: workbook(word_rows(rows)),
    "json": lambda rows: json.dumps(objects(rows), indent=1),
    "jsonl": lambda rows: json_lines(objects(rows)),
    "jsonl in gzip": lambda rows: gzip.compress(json_lines(objects(rows)).encode()),
    "parquet": parquet,
}


def marked(words, spans, length=len):
    starts = [0, *accumulate(length(word) + 1 for word in words)]
    return [
        {"start": starts[start], "end": starts[end] - 1, "label": name, "text": " ".join(words[start:end])}
        for start, end, name in spans
    ]


def triples(words, spans):
    return [[span["start"], span["end"], span["label"]] for span in marked(words, spans)]


def in_utf16(words, spans):
    return marked(words, spans, lambda word: len(word.encode("utf-16-le")) // 2)


def label_studio(words, spans):
    results = [{"type": "labels", "value": span | {"labels": [span.pop("label")]}} for span in in_utf16(words, spans)]
    return {"data": {"text": " ".join(words)}, "annotations": [{"result": results}]}


def brat(corpus):
    files = {}
    for number, (words, spans) in enumerate(corpus):
        files[f"{number}.txt"] = " ".join(words)
        files[f"{number}.ann"] = "".join(
            "T1\t{label} {start} {end}\t{text}\n".format(**m) for m in marked(words, spans)
        )
    return files


def azure(corpus):
    files, documents = {}, []
    for number, (words, spans) in enumerate(corpus):
        files[f"{number}.txt"] = " ".join(words)
        labels = [
            {"category": span["label"], "offset": span["start"], "length": span["end"] - span["start"]}
            for span in in_utf16(words, spans)
        ]
        documents.append({"location": f"{number}.txt", "entities": [{"labels": labels}]})
    return files | {"labels.json": json.dumps({"stringIndexType": "Utf16CodeUnit", "assets": {"documents": documents}})}


SPAN_FORMATS = {
    "doccano": lambda corpus: json_lines({"text": " ".join(w), "label": triples(w, s)} for w, s in corpus),
    "prodigy": lambda corpus: json_lines(
        {"text": " ".join(w), "spans": marked(w, s), "answer": "accept"} for w, s in corpus
    ),
    "spacy": lambda corpus: json.dumps([[" ".join(w), {"entities": triples(w, s)}] for w, s in corpus]),
    "csv": lambda corpus: as_csv([("text", "label"), *((" ".join(w), triples(w, s)) for w, s in corpus)]),
    "label studio": lambda corpus: json.dumps([label_studio(*row) for row in corpus]),
    "brat": brat,
    "azure": azure,
}


def over_seeds(quick, total):
    """Parametrize a test by `seeds`: the first few, and the rest as an exhaustive case."""
    rest = pytest.param(range(quick, total), id="more seeds", marks=pytest.mark.exhaustive)
    return pytest.mark.parametrize("seeds", [pytest.param(range(quick), id="first seeds"), rest])


def saved(folder, content):
    folder.mkdir()
    for name, data in (content if isinstance(content, dict) else {"data": content}).items():
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder


@pytest.mark.parametrize("name", TAG_FORMATS)
@over_seeds(3, 8)
def test_entities_survive_every_scheme_and_format(read_path, tmp_path, name, seeds):
    for seed in seeds[:1] if "xlsx" in name else seeds:
        for scheme in SCHEMES:
            corpus = some_corpus(random.Random(f"{name} {scheme} {seed}"), AWKWARD)
            if scheme == "bare":  # which cannot part neighbours of one type
                corpus = [(words, spans[::2]) for words, spans in corpus]
            content = TAG_FORMATS[name]([(words, tagged(words, spans, scheme)) for words, spans in corpus])
            assert read_path(saved(tmp_path / f"{scheme}{seed}", content)).entities == corpus, content


@pytest.mark.parametrize("name", SPAN_FORMATS)
@over_seeds(15, 40)
def test_entities_survive_every_span_format(read_path, tmp_path, name, seeds):
    for seed in seeds:
        corpus = some_corpus(random.Random(f"{name} {seed}"), PLAIN)
        content = SPAN_FORMATS[name](corpus)
        assert read_path(saved(tmp_path / str(seed), content)).entities == corpus, content


@pytest.mark.parametrize("suffix", [".conll", ".jsonl"])
@over_seeds(30, 100)
def test_what_convert_writes_reads_back(read_path, tmp_path, suffix, seeds):
    for seed in seeds:
        corpus = some_corpus(random.Random(seed), [*AWKWARD, "New York", "# x", "a\u2028b"])
        rows = [(words, tagged(words, spans, "BIOES")) for words, spans in corpus]
        write_converted(
            str(saved(tmp_path / str(seed), json_lines(objects(rows)))), tmp_path / f"out{suffix}", ReadOptions()
        )
        assert read_path(tmp_path / f"out{suffix}").entities == corpus


def damaged(rng, data):
    pieces = [b'"', b",", b"\t", b"\n", b" ", b"[", b"]", b"{", b"}", b"\\", b"\0", b"\xff", b"-1", b"#", b"\\ud83d"]
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([0, 0, 1, 3, 40])] = rng.choice([*pieces, b"", rng.randbytes(2)])
    return bytes(data)


def with_wrong_types(rng, value):
    if rng.random() < 0.06:
        return rng.choice([None, True, -1, 3, 1e400, "", "x", [], [[]], [None], {}, {"a": 1}, [{}], [1, "a"]])
    if isinstance(value, dict):
        return {key: with_wrong_types(rng, item) for key, item in value.items()}
    return [with_wrong_types(rng, item) for item in value] if isinstance(value, list) else value


def hostile_files(rng):
    corpus = some_corpus(rng, PLAIN)
    rows = [(words, tagged(words, spans, "IOB2")) for words, spans in corpus]
    contents = [write(rows) for write in TAG_FORMATS.values()] + [write(corpus) for write in SPAN_FORMATS.values()]
    contents += [
        path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("cases/*/input.*")) if path.is_file()
    ]
    for content in contents:
        files = content if isinstance(content, dict) else {"data": content}
        name = rng.choice(list(files)[-2:])
        data = files[name] if isinstance(files[name], bytes) else files[name].encode()
        yield files | {name: damaged(rng, data)}
        with suppress(ValueError):
            records = [json.loads(line) for line in data.splitlines()]
            yield from (files | {name: json_lines(with_wrong_types(rng, r) for r in records)} for _ in range(3))
    for start in (b"", b"\xff\xfe", b"\x1f\x8b", b"PK\x03\x04", b"PAR1\x15", b"\xff\xff\xff\xff", b'{"a":'):
        yield start + rng.randbytes(rng.randint(0, 100))


# Any seed may be the only one to reach some error path, so CI runs them all.
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_any_bytes_give_a_corpus_or_our_own_error(read_path, tmp_path, seed):
    rng, outcomes = random.Random(seed), set()
    for number, content in enumerate(hostile_files(rng)):
        try:
            found = read_path(saved(tmp_path / str(number), content), on_bad_rows=rng.choice(["error", "skip"]))
        except InputError as error:
            outcomes.add("refused")
            str(error).encode()
        else:
            outcomes.add("read")
            assert found.sentences
            assert all(len(row.tokens) == len(row.ner_tags) and all(row.tokens) for row in found.sentences)
            json_lines(found.sentences).encode()
    assert outcomes == {"read", "refused"}

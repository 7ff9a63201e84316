"""Words and types that nobody labelled, as tags and records state them."""

import json

import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, Features, Sequence, Value

from ner_trainer import TrainConfig, check, convert, read_corpus
from ner_trainer.data.corpus import content_hash, load_corpus
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.splits import load_splits, write_split
from ner_trainer.errors import InputError

WORDS = ["Ada", "Quill", "left", "Oslo", "?"]
NAMES = "O,B-PER,I-PER"
CONLLU = [f"{number}\t{word}\t_\tX\t_\t_\t0\t_\t_" for number, word in enumerate(WORDS, start=1)]
SPACY_TOKENS = [{"orth": word, "ner": tag} for word, tag in zip(WORDS, ["B-PER", "L-PER", "O", "-", None], strict=True)]
SHOWN = "[Ada Quill](PER) left Oslo ?"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def conll(tags, words=WORDS, between=" "):
    return "".join(f"{word}{between}{tag}\n" for word, tag in zip(words, tags.split(), strict=False)) + "\n"


def unknown(found):
    """Show each sentence's unknown words."""
    return [[" ".join(it.tokens[start:end]) for start, end in it.unlabelled or ()] for it in found.sentences]


def table(tags):
    return f'tokens,ner_tags\n"{WORDS}","{tags}"\n'


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (conll("B-PER I-PER O ? ?"), {}),
        (conll("B-PER I-PER O -100 ?", between="\t"), {}),
        (conll("B-PER I-PER O ? ?", between=" NNP B-NP "), {}),
        (conll("B-PER E-PER O ? ?"), {}),
        (conll("PER PER O ? ?"), {}),
        (conll("1 2 0 -100 -100"), {"label_names": NAMES}),
        (conll("1 2 0 ? ?"), {"label_names": NAMES}),
        ("word,tag\n" + conll("1.0 2.0 0.0 -100.0 -100.0", between=","), {"label_names": NAMES}),
        ("Wort,Klasse\n" + conll("B-PER I-PER O ? ?", between=","), {}),
        ("text,labels\nAda Quill left Oslo ?,B-PER I-PER O ? ?\n", {}),
        (table("['B-PER', 'I-PER', 'O', None, nan]"), {}),
        (table("['B-PER' 'I-PER' 'O' None '?']"), {}),
        (table("[ 1.  2.  0. nan nan]"), {"label_names": NAMES}),
        (lines({"tokens": WORDS, "ner_tags": ["B-PER", "I-PER", "O", None, float("nan")]}), {}),
        (lines({"tokens": WORDS, "tags": [1, 2, 0, None, -100]}), {"label_names": NAMES}),
        (lines({"tokens": WORDS, "ner_tags": ["B-PER", "I-PER", "O", -100, -100.0]}), {}),
        (lines({"tokens": WORDS, "ner_tags": ["B-PER", "I-PER", "O", "O", "?"], "unlabelled": [[3, 4]]}), {}),
        (lines({"tokens": WORDS, "spans": [[0, 2, "PER"]], "unlabelled": [[3, 5], [0, 1]]}), {}),
        (lines({"tokenized_text": WORDS, "ner": [[0, 1, "PER"]], "unlabelled": [[3, 4]]}), {}),
        (lines({"text": " ".join(WORDS), "entities": [[0, 9, "PER"]], "unlabelled": [[17, 21]]}), {}),
        ('text,entities,unlabelled\nAda Quill left Oslo ?,"[[0, 9, \'PER\']]","[[15, 21]]"\n', {}),
        (lines({"paragraphs": [{"sentences": [{"tokens": SPACY_TOKENS}]}]}), {}),
        (lines([" ".join(WORDS), {"entities": [[0, 9, "PER"]], "unlabelled": [[15, 21]]}]), {}),
        (repr([list(zip(WORDS, ["B-PER", "I-PER", "O", None, "?"], strict=True))]), {}),
        (conll("NE=B-PER NE=I-PER _ NE=? NE=?", CONLLU, "\t"), {}),
    ],
)  # fmt: skip
def test_every_way_of_marking_unknown_words_is_read(read, content, settings):
    found = read(content, **settings)
    assert (str(found), found.sentences[0].unlabelled) == (SHOWN, [(3, 5)])
    assert found.sentences[0].ner_tags == ["B-PER", "I-PER", "O", "O", "O"]


def test_data_sets_and_frames_have_unknown_words(tmp_path):
    rows = {"tokens": [WORDS], "ner_tags": [[1, 2, 0, None, -100]]}
    features = Features(tokens=Sequence(Value("string")), ner_tags=Sequence(ClassLabel(names=NAMES.split(","))))
    data = Dataset.from_dict(rows).cast(features)
    data.to_parquet(tmp_path / "data.parquet")
    for given, names in ((data, None), (tmp_path / "data.parquet", None), (data.to_pandas(), NAMES)):
        assert read_corpus(given, label_names=names)[0]["unlabelled"] == [[3, 5]]


@pytest.mark.parametrize("between", [" ", "\t", ",", " NN ", "\t.\t"])
@pytest.mark.parametrize(
    ("gap", "tags", "names"),
    [("?", "B-PER I-PER ? ? ?", None), ("?", "PER PER ? ? ?", None), ("-100", "1 2 -100 -100 -100", NAMES)],
)
@pytest.mark.parametrize("before", [3, 400])
def test_columns_and_schemes_are_found_where_most_tags_are_unknown(read, between, gap, tags, names, before):
    found = read(conll(f"{gap} " * 5, between=between) * before + conll(tags, between=between), label_names=names)
    assert str(found).endswith(SHOWN)
    assert unknown(found) == [[" ".join(WORDS)]] * before + [["left Oslo ?"]]


def test_question_marks_that_are_words_are_no_tags(read):
    assert unknown(read(conll("O O O", ["Who", "?", "?"]) + conll("B-PER O", ["Ada", "?"]))) == [[], []]
    assert str(read(conll("1 0", ["Ada", "?"]) * 3, label_names=NAMES)).startswith("[Ada](PER) ?")
    with pytest.raises(InputError, match="raw text"):
        read("Where did Ada go ?\nWho is that over there ?\nWhy is it so ?\n")


def test_a_column_of_question_marks_yields_to_integer_tags(read):
    assert unknown(read(conll("1 2 0 0 0", between=" ? "), label_names=NAMES)) == [[]]


@pytest.mark.parametrize("settings", [{"label_map": "?=O"}, {"as_released": True}])
def test_the_mark_is_no_entity_by_the_label_map_and_for_a_run_of_an_earlier_release(read, settings):
    found = read(conll("B-PER I-PER ? ? ?"), **settings)
    assert (str(found), unknown(found)) == (SHOWN, [[]])


def test_a_hash_sign_with_an_unknown_tag_is_a_word(read):
    assert unknown(read(conll("B-PER O") * 2000 + conll("? O", ["#", "one"])))[-1] == ["#"]


@pytest.mark.parametrize("content", [conll("B-PER O O _ O"), "word,tag\nAda,B-PER\nleft,O\nOslo,\n"])
def test_a_missing_tag_stays_a_fault_whose_advice_names_the_mark(read, content):
    with pytest.raises(InputError, match=r"\? if nobody has labelled"):
        read(content)


def test_a_null_among_words_stays_a_fault(read):
    with pytest.raises(InputError, match="other than words"):
        read(lines({"tokens": ["Ada", None], "ner_tags": ["B-PER", "O"]}))


@pytest.mark.parametrize(
    ("usual", "tags", "shown", "words"),
    [
        ("B-PER I-PER O", "? I-PER O", "Ada Quill left", ["Ada Quill"]),
        ("B-PER I-PER O", "B-PER ? O", "[Ada](PER) Quill left", ["Quill"]),
        ("B-PER I-PER O", "B-PER ? I-PER", "Ada Quill left", ["Ada Quill left"]),
        ("B-PER I-PER O", "B-PER ? B-PER", "[Ada](PER) Quill [left](PER)", ["Quill"]),
        ("B-PER E-PER O", "B-PER ? O", "Ada Quill left", ["Ada Quill"]),
        ("B-PER E-PER O", "S-PER ? O", "[Ada](PER) Quill left", ["Quill"]),
        ("O I-PER O", "? I-PER O", "Ada [Quill](PER) left", ["Ada"]),
        ("PER PER O", "? PER ?", "Ada [Quill](PER) left", ["Ada", "left"]),
    ],
)
def test_an_entity_that_runs_into_unknown_words_is_unknown(read, usual, tags, shown, words):
    found = read(conll(usual) + conll(tags))
    assert (str(found).partition(" / ")[2], unknown(found)[1]) == (shown, words)
    assert any("read as unknown" in kind for kind in found.repairs) == ("[" not in shown)


def test_in_predictions_unknown_is_no_entity(read):
    record = {"tokens": WORDS, "ner_tags": ["?", "I-PER", "O", None, "O"], "unlabelled_types": ["LOC"]}
    [sentence] = read(lines(record), role="predicted").sentences
    assert (sentence.ner_tags[:2], sentence.unlabelled, sentence.unlabelled_types) == (["O", "B-PER"], None, None)


def test_a_word_that_is_unknown_in_one_layer_is_unknown_outside_entities(read):
    content = "word\ttag\ttag_nested\nAda\tB-PER\t?\nleft\tO\t?\nfor\tO\tO\nOslo\t?\tB-LOC\nnow\t?\tO\n"
    found = read(content, on_overlap="keep")
    assert (str(found), unknown(found)) == ("[Ada](PER) left for [Oslo](LOC) now", [["left", "now"]])


def test_ranges_move_with_blank_words(read):
    found = read(lines({"tokens": ["Ada", " ", "left", " ", "Oslo"], "tags": ["B-PER", "?", "?", "O", "?"]}))
    assert found.sentences[0].unlabelled == [(1, 3)]


def test_ranges_count_as_their_records_spans_do(read):
    text = "😀😀😀 Ada left it"
    for record, settings in (
        ({"label": [[7, 10, "PER"]]}, {"format": "doccano"}),
        ({"entities": [{"start": 7, "end": 10, "label": "PER", "text": "Ada"}]}, {}),
    ):
        assert unknown(read(lines({"text": text, "unlabelled": [[16, 18]]} | record), **settings)) == [["it"]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"unlabelled": [[3, 15]]}, "beyond the 5 words"),
        ({"unlabelled": [3, 5]}, "no list of ranges"),
        ({"unlabelled": [[5, 3]]}, "no list of ranges"),
        ({"unlabelled_types": "LOC"}, "no list of types"),
        ({"unlabelled_types": [1]}, "no list of types"),
    ],
)
def test_faulty_keys_are_refused(read, keys, message):
    with pytest.raises(InputError, match=message):
        read(lines({"tokens": WORDS, "ner_tags": ["B-PER", *"OOOO"]} | keys))


def test_a_range_beyond_the_text_is_refused(read):
    with pytest.raises(InputError, match="beyond the 8 characters"):
        read(lines({"text": "Ada left", "entities": [[0, 3, "PER"]], "unlabelled": [[4, 9]]}))


def test_keys_that_first_appear_late_are_read_and_types_are_mapped(read):
    plain = {"tokens": WORDS, "ner_tags": ["B-PER", *"OOOO"]}
    late = plain | {"unlabelled": [[3, 4]], "unlabelled_types": ["PER", "MISC", "GPE"]}
    found = read(lines(*[plain] * 600, late, plain), label_map="GPE=LOC,MISC=O")
    assert [(it.unlabelled, it.unlabelled_types, len(it.entities)) for it in found.sentences[-3:]] == [
        (None, None, 1), ([(3, 4)], ["LOC", "PER"], 1), (None, None, 1)
    ]  # fmt: skip
    assert not found.warnings


def test_an_earlier_releases_run_still_ignores_the_keys(read):
    record = {"tokens": WORDS, "ner_tags": ["B-PER", *"OOOO"], "unlabelled": "no"}
    assert read(lines(record), as_released=True).sentences[0].unlabelled is None


LONG = "Ada left Oslo early. " * 40 + "\nIt rained."
CORPORA = {
    "words": [
        {"tokens": WORDS, "ner_tags": ["B-PER", *"OOOO"]},
        {"tokens": WORDS, "ner_tags": ["?", "B-PER", "?", "O", "?"], "unlabelled_types": ["LOC", "ORG"]},
    ],
    "text": [
        {"text": "Ada left", "entities": [[0, 3, "PER"]]},
        {"text": " 😀 Ada  left it ", "entities": [[3, 6, "PER"]], "unlabelled": [[0, 2], [13, 15]]},
        {"text": LONG, "entities": [[0, 3, "PER"], [42, 45, "PER"]], "unlabelled": [[10, 21], [30, 790]]},
        {"text": LONG + "!", "entities": [[0, 3, "PER"]], "unlabelled_types": ["LOC"]},
    ],
}


@pytest.fixture(params=[(name, overlap) for name in CORPORA for overlap in ("error", "keep")], ids=str)
def incomplete(request, tmp_path):
    """Return a file with incomplete labels, the corpus in it, and a function that hashes any other data."""
    name, on_overlap = request.param
    (path := tmp_path / "given.jsonl").write_text(lines(*CORPORA[name]))
    options = ReadOptions(on_overlap=on_overlap)
    return path, options, lambda data: content_hash(load_corpus(data, options))


def test_a_held_out_split_keeps_what_is_unknown(incomplete, tmp_path):
    path, options, hash_of = incomplete
    write_split(load_corpus(path, options), tmp_path / "split.jsonl")
    assert hash_of(tmp_path / "split.jsonl") == hash_of(path)


def test_converted_json_lines_keep_what_is_unknown(incomplete, tmp_path):
    path, options, hash_of = incomplete
    convert(path, out := tmp_path / "out.jsonl", on_overlap=options.on_overlap)
    assert hash_of(out) == hash_of(path)
    assert all({"unlabelled", "unlabelled_types"} <= json.loads(line).keys() for line in out.read_text().splitlines())


def test_the_output_of_read_corpus_keeps_what_is_unknown(incomplete, tmp_path):
    path, options, hash_of = incomplete
    corpus = read_corpus(path, on_overlap=options.on_overlap)
    corpus.to_parquet(tmp_path / "out.parquet")
    corpus.to_csv(tmp_path / "out.csv")
    pd.DataFrame(corpus.to_list()).to_csv(tmp_path / "lists.csv", index=False)
    forms = (corpus, corpus.to_pandas(), *(tmp_path / name for name in ("out.parquet", "out.csv", "lists.csv")))
    assert [hash_of(form) for form in forms] == [hash_of(path)] * len(forms)


def test_conll_holds_unknown_words_and_refuses_unknown_types(tmp_path):
    (path := tmp_path / "given.txt").write_text(content := conll("? B-PER ? O ?", between="\t"))
    convert(path, tmp_path / "out.conll")
    assert (tmp_path / "out.conll").read_text() == content
    path.write_text(lines(*CORPORA["words"]))
    with pytest.raises(InputError, match=r"line 2: nobody labelled LOC, ORG.*\.jsonl"):
        convert(path, tmp_path / "out.conll")


def test_a_tokenizers_output_is_refused_since_its_entities_would_lose_their_ends():
    pieces = {"tokens": [["Ada", "left"], ["Qui", "##llon", "left"]], "ner_tags": [[1, 0], [1, -100, 0]]}
    with pytest.raises(InputError, match='"##llon" is a tokenizer\'s'):
        read_corpus(Dataset.from_dict(pieces), label_names="O,B-PER,I-PER")


def test_documents_with_a_short_labelled_part_are_held_out_whole(tmp_path):
    def document(number):
        labelled = (f"Ada\tB-PER\nsaw\tO\n{number}x{line}\tO\n\n" for line in range(4))
        return "-DOCSTART-\tO\n\n" + "".join([*labelled, *(f"Then\t?\n{number}y{line}\t?\n\n" for line in range(60))])

    (path := tmp_path / "a.conll").write_text("".join(map(document, range(20))))
    splits = load_splits(TrainConfig(train_file=path), {})
    assert set(splits["test"]["document"]).isdisjoint(splits["train"]["document"])
    assert check(path)["corpora"][0]["unlabelled_words"] == 2400

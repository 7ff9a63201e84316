"""Files are unpacked and decoded, or refused where they are damaged or beyond a limit."""

import gzip
import io
import re
import zipfile
from unittest.mock import Mock

import chardet
import pytest

from ner_trainer import InputError, TrainConfig
from ner_trainer.data.files import TextFile

TEXTS = {
    "cp1252": "Søren løb til Århus, og Zoë så på café\nÆrø’s bærbare kostede €5",
    "cp1250": "Łukasz mieszka w Łodzi i często jeździ do Gdańska.\nZażółć gęślą jaźń, proszę pięknie.",
    "cp1251": "Анна Петрова живёт в Москве и работает в большой компании.\nВчера она уехала в Казань.",
    "gb18030": "我在北京工作，他在上海的一家公司上班。\n今天的天气很好，我们一起去公园。",
    "cp932": "私は東京に住んでいます。\n山田さんは大阪の会社で働いています。",
    "mac_roman": "Café Brûlé left Málaga\nZoë était à Genève",
}


def read_lines(path, encoding=None):
    return TextFile(path, encoding).lines()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_unicode_is_read_without_a_warning(tmp_path, caplog, encoding, end):
    lines = ["Málaga is\u2028one\x85line", "", "😀 too"]
    (tmp_path / "a").write_bytes(gzip.compress(end.join(lines).encode(encoding)))
    assert (list(read_lines(tmp_path / "a")), caplog.text) == (lines, "")


@pytest.mark.parametrize("encoding", TEXTS)
@pytest.mark.parametrize("copies", [1, 100])
def test_a_code_page_is_detected_with_a_warning(tmp_path, caplog, encoding, copies):
    text = "plain\n" * 200_000 * (copies > 1) + f"{TEXTS[encoding]}\n" * copies
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert list(read_lines(tmp_path / "a"))[-2:] == TEXTS[encoding].split("\n")
    assert f"read as {encoding}" in caplog.text


@pytest.mark.parametrize("size", range(1, 9))
@pytest.mark.parametrize("end", ["\r\n", "\r", "\r\r\n"])
def test_a_line_end_may_lie_across_two_chunks(tmp_path, monkeypatch, size, end):
    monkeypatch.setattr("ner_trainer.data.files.CHUNK_SIZE", size)
    (tmp_path / "a").write_bytes(end.join(lines := ["ab", "", "c", "def", "", "", "g"]).encode())
    assert list(read_lines(tmp_path / "a")) == lines


def test_the_warning_shows_a_whole_word(tmp_path, caplog):
    (tmp_path / "a").write_bytes(TEXTS["cp1252"].encode("cp1252"))
    list(read_lines(tmp_path / "a"))
    assert 'which gives "Søren"' in caplog.text


def test_curly_quotes_alone_are_read_as_cp1252(tmp_path):
    lines = ["’\tO", "“\tO", "…\tO", "—\tO"]
    (tmp_path / "a").write_bytes("\n".join(lines).encode("cp1252"))
    assert list(read_lines(tmp_path / "a")) == lines


@pytest.mark.parametrize("start", ["BMW", "MZ", "ID3", "GIF89a", "BMW’s", "\x1b[0m", "José\0", "é\x1a"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_word_or_a_stray_control_byte_does_not_make_a_file_binary(tmp_path, start, encoding):
    lines = [start, *TEXTS["cp1252"].split("\n") * (1 if encoding == "utf-8" or start.isprintable() else 2)]
    (tmp_path / "a").write_bytes("\n".join(lines).encode(encoding))
    assert list(read_lines(tmp_path / "a")) == lines


def test_a_code_page_with_many_control_bytes_is_refused_with_the_option_that_reads_it(tmp_path):
    (tmp_path / "a").write_bytes("José\x1a".encode("cp1252"))
    with pytest.raises(InputError, match=r"is not text.*--encoding"):
        list(read_lines(tmp_path / "a"))
    assert list(read_lines(tmp_path / "a", "cp1252")) == ["José\x1a"]


@pytest.mark.parametrize("first", ["plain", "a stray\0", "\x1b[0m"])
def test_utf8_is_read_where_its_first_accent_comes_megabytes_in(tmp_path, caplog, first):
    lines = [first, *["plain " * 100] * 5000, "Zoë"]
    (tmp_path / "a").write_text("\n".join(lines), encoding="utf-8")
    assert (list(read_lines(tmp_path / "a")), caplog.text) == (lines, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_detector_is_called_once_for_a_file(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(chardet, "detect", detect := Mock(wraps=chardet.detect))
    (tmp_path / "a").write_bytes((text := TEXTS["cp1252"] * 3 + "\x1a").encode(encoding))
    file = TextFile(tmp_path / "a", None)
    assert (file.is_binary, file.start, file.whole(), "\n".join(file.lines())) == (False, text, text, text)
    assert detect.call_count == 1


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xe9"), ("utf-16-le", b"\x00\xd8")])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_damaged_bytes_are_refused_at_their_line(tmp_path, encoding, damage, end):
    sound = f"Málaga \ufffd B-LOC{end}".encode(encoding) * 3000
    (tmp_path / "a").write_bytes(sound + damage + sound)
    with pytest.raises(InputError, match=f"a, line 3001: these bytes are not {encoding}.*--encoding"):
        list(read_lines(tmp_path / "a"))


@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_utf8_that_is_damaged_near_its_start_is_refused_at_its_line(read, encoding):
    content = "Málaga B-LOC\nZoë B-PER\n".encode() + b"caf\xe9 O\n"
    with pytest.raises(InputError, match="line 3: these bytes are not utf-8"):
        read(content, encoding=encoding)


@pytest.mark.parametrize("encoding", ["cp850", "iso-8859-2", "utf-8", "UTF-16"])
def test_a_stated_encoding_overrules_and_is_not_warned_of(read, encoding):
    found = read(
        ("\ufeff" * (encoding == "utf-8") + "text,labels\nZoë é,B-PER O\n").encode(encoding), encoding=encoding
    )
    assert (str(found), found.warnings) == ("[Zoë](PER) é", {})


def test_a_wrong_stated_encoding_is_refused_at_its_line(read):
    with pytest.raises(InputError, match="line 300001: these bytes are not ascii"):
        read("a O\n\n" * 150_000 + "é O\n" * 99_000, encoding="ascii")
    with pytest.raises(InputError, match="line 1: these bytes are not utf-16"):
        read("a O\n", encoding="utf-16")


@pytest.mark.parametrize("name", ["latin-99", "base64", "undefined"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(InputError, match=f"--encoding cannot be '{name}'"):
        TrainConfig(encoding=name)


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


REFUSED = {
    "damaged gzip file": gzip.compress(b"Oslo B-LOC\n" * 99)[:-12],
    "is a zip archive": zipped("a.csv", "text,labels"),
    "is a damaged workbook": zipped("xl/workbook.xml", "<"),
    "is a web page": b"\n<!DOCTYPE html><html>",
    "is not text": bytes(range(256)),
    "is not text.": bytes(4096),
    "nested too deeply": b'{"tokens":' + b"[" * 100_000,
    "line 2: over 2,000,000 characters": b"a O\n" + b"x" * 4_000_000,
    "a record of over 2,000,000 characters": b'[{"text": "' + b"x" * 9_000_000,
    "unpacks to over 200 times": gzip.compress(b"a O\n" * 3_000_000, 6),
    "unpacks to over 200 times its size": zipped("xl/workbook.xml", " " * 12_000_000),
    "line 1: a sentence of over 5,000 words": b"a O\n" * 6000,
}


@pytest.mark.parametrize("form", ["{}\n", "[{}]", '{{"text": "a", "label": []}}\n{}\n'])
def test_a_record_just_above_the_limit_is_refused(read, monkeypatch, form):
    monkeypatch.setattr("ner_trainer.data.files.MAX_LINE_LENGTH", 2_200_000)
    with pytest.raises(InputError, match="over 2,200,000 characters"):
        read(form.format('{"text": "' + "a" * 2_200_000 + '", "label": []}'))


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_damaged_or_beyond_a_limit_is_refused(read, monkeypatch, message):
    monkeypatch.setattr("ner_trainer.data.files.MAX_LINE_LENGTH", 2_000_000)
    monkeypatch.setattr("ner_trainer.data.files.UNPACKED_ALLOWANCE", 10_000_000)
    monkeypatch.setattr("ner_trainer.data.rows.MAX_SENTENCE_WORDS", 5000)
    with pytest.raises(InputError, match=re.escape(message)):
        read(REFUSED[message])


def test_a_document_above_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("ner_trainer.data.files.MAX_LINE_LENGTH", 100)
    (tmp_path / "a").write_text("a\n" * 51)
    with pytest.raises(InputError, match="more than 100 characters"):
        TextFile(tmp_path / "a", None).whole()


def test_a_gzip_bomb_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("ner_trainer.data.files.UNPACKED_ALLOWANCE", 8 * 2**20)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"a O\n\n" * 2**22))
    file, read = TextFile(tmp_path / "a.gz", "utf-8"), []
    with pytest.raises(InputError, match="unpacks to over 200 times"):
        read.extend(map(len, file.chunks()))
    assert not read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        pytest.param("a\0" * 200 + "plain words\n" * 3000 + "José Müller", "utf-8", id="NULs long before an accent"),
        pytest.param("สมชายอาศัยอยู่ที่กรุงเทพมหานคร และทำงานที่เชียงใหม่\n" * 20 + "จบ", "utf-16-le", id="Thai without a BOM"),
    ],
)
def test_control_bytes_do_not_hide_the_encoding(tmp_path, text, encoding):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert TextFile(tmp_path / "a", None).whole() == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_bom_is_no_part_of_the_text_under_a_stated_encoding(tmp_path, encoding):
    (tmp_path / "a").write_bytes("\ufeffAda".encode(encoding))
    assert TextFile(tmp_path / "a", encoding).whole() == "Ada"

"""Which encoding a file is in: its byte-order mark, else strict UTF-8, else a guess."""

import codecs
import re

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_LATIN = ["cp1252", "cp1250", "cp1254"]
_MAC_LETTERS = re.compile(rb"[\x81\x87-\x8a\x8d-\x90\x9a\x9f]")  # its commonest accents, which Windows hardly uses
_OTHERS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "koi8_r", "gb18030", "cp950", "cp932", "euc_jp", "cp949"]
_BYTES_TO_TELL_LANGUAGES = 2000


def evident_encoding(start: bytes) -> str | None:
    """From a byte-order mark, or from the zero bytes that UTF-16 puts beside every ASCII character."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 10 and min(even, odd) <= max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def guess_encoding(sample: bytes) -> str | None:
    """For bytes that are not UTF-8. None if they are no text, or UTF-8 with damage that a guess would spread."""
    from charset_normalizer import from_bytes

    as_utf8 = sample.decode(errors="replace")
    damaged = as_utf8.count("\ufffd")
    if len(re.findall(r"[^\x00-\x7f\ufffd]", as_utf8)) >= damaged:
        return None
    runs = re.findall(rb"[\x80-\xff]+", sample)
    in_long_runs = sum(len(run) for run in runs if len(run) > 2)
    if in_long_runs > sum(map(len, runs)) / 3 and (best := from_bytes(sample, cp_isolation=_OTHERS).best()):
        return best.encoding
    # Lone accents among ASCII. The Latin code pages are hard to tell apart, so the commonest wins unless beaten.
    latin = [*_LATIN, "mac_roman"] if len(_MAC_LETTERS.findall(sample)) > len(runs) / 4 else _LATIN
    matches = from_bytes(sample, cp_isolation=latin, threshold=1)
    western = next((match for match in matches if "cp1252" in match.could_be_from_charset), None)
    if (best := matches.best()) is None:
        return "latin-1"
    if western is None:
        return best.encoding
    tidier = best.chaos < western.chaos - 0.05
    more_like_a_language = len(sample) > _BYTES_TO_TELL_LANGUAGES and best.coherence > western.coherence + 0.02
    return best.encoding if tidier or more_like_a_language else "cp1252"

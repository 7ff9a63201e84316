"""Join the lines of a PDF into paragraphs. The file does not say which were wrapped, so their places must tell."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

MIN_WRAPPED_CHARACTERS = 20
MIN_CELL_GAP = 1.3  # in font sizes
MAX_LINE_PITCH = 2.5  # in font sizes, which allows for double spacing
MAX_RUNNING_LINES = 6  # between two pages. More that repeat are the rows of a form or a table
MIN_TEXT_WIDTH = 0.75  # the share of a page's width before its right margin

_LIST_MARKER = re.compile(r"(?:[-–*•·◦▪\ufffd]|\(?(?:\d{1,2}|[a-z]|[ivx]+)[.)])(?: |$)")
_PLAIN_WORD = re.compile(r"[^\W\d]+[,.;]?")  # and no address of a site or a mailbox
_BREAK = "\x02"  # stands for a hyphen at the end of a line
_LAST_HYPHEN = re.compile(r"(?<=\w)[-\xad\u2010]$")
_BROKEN_WORD = re.compile(rf"(?<!\S)([^\s{_BREAK}]+){_BREAK}\s([^\s{_BREAK}]+)")
# TeX draws an accent and then its letter.
_ACCENTS = {"¨": "\u0308", "´": "\u0301", "ˆ": "\u0302", "˜": "\u0303", "ˇ": "\u030c", "˚": "\u030a", "¸": "\u0327"}
_LOOSE_ACCENT = re.compile(r"([¨ˆ˜ˇ˚¸]|´(?=[aeiouyıAEIOU]))([A-Za-zı])")


@dataclass
class Line:
    """A line of a page, or of a table's cell. Its measures are in points, from the page's bottom left."""

    text: str
    page: int
    page_width: float
    left: float
    right: float
    baseline: float
    size: float  # of its font
    first_word_width: float
    reversed_from: int | None = None  # where in `text` a run of right-to-left words starts, if the line ends in one

    def is_beside(self, word: "Line", *, has_space: bool) -> bool:
        """Tell whether a word continues this line. A space that the file has written may be stretched to justify it."""
        gap = max(word.left - self.right, self.left - word.right) / self.size
        is_near = gap < MIN_CELL_GAP * (2 if has_space else 1) or bool(_LIST_MARKER.fullmatch(self.text))
        return is_near and abs(word.baseline - self.baseline) < 0.7 * max(word.size, self.size)

    def extend(self, word: "Line", *, touches: bool) -> None:
        """Add a word to the line."""
        if word.size > self.size and " " not in self.text:  # the line began with a bullet or a note's number
            self.size, self.baseline = word.size, word.baseline
        if not _is_right_to_left(word.text) or word.left < self.left:
            self.reversed_from = None
        elif self.reversed_from is None and not touches:
            last = self.text.rpartition(" ")[2]
            self.reversed_from = len(self.text) - len(last) if _is_right_to_left(last) else None
        if self.reversed_from is None or touches:
            self.text += word.text if touches else f" {word.text}"
        else:  # in a left-to-right line, the words of an Arabic or Hebrew name come as they stand, the last first
            self.text = f"{self.text[: self.reversed_from]}{word.text} {self.text[self.reversed_from :]}"
        self.left, self.right = min(self.left, word.left), max(self.right, word.right)


def _is_right_to_left(word: str) -> bool:
    return not word.isascii() and any(unicodedata.bidirectional(letter) in ("R", "AL") for letter in word)


def _take_out_running_lines(lines: list[Line]) -> tuple[list[Line], list[Line]]:
    """Return the lines without the running headers and footers that interrupt a sentence, and those."""
    pages = [list(page) for _, page in groupby(lines, key=lambda line: line.page)]
    places = {id(line): (re.sub(r"\d+", "0", line.text), round(line.baseline)) for line in lines}
    counts = Counter(places.values())
    bodies = [[line for line in page if counts[places[id(line)]] < max(2, len(pages) // 3)] for page in pages]
    running: list[Line] = []
    for (page, body), (next_page, next_body) in pairwise(zip(pages, bodies, strict=True)):
        if body and next_body and len(body[-1].text) >= MIN_WRAPPED_CHARACTERS and body[-1].text[-1] not in ".!?:":
            bottom, top = min(line.baseline for line in body), max(line.baseline for line in next_body)
            between = [it for it in page if it.baseline < bottom] + [it for it in next_page if it.baseline > top]
            running += between if len(between) <= MAX_RUNNING_LINES else []
    taken = set(map(id, running))
    return [line for line in lines if id(line) not in taken], running


def join_lines(lines: list[Line]) -> str:
    """Return the text with a line for each paragraph, list item and line of an address."""
    lines, running = _take_out_running_lines(lines)
    margins: dict[int, float] = {}
    for line in lines:
        line.text = _LAST_HYPHEN.sub(_BREAK, line.text)
        margins[line.page] = max(line.right, margins.get(line.page, MIN_TEXT_WIDTH * line.page_width))
    pieces = []
    for block, following in pairwise([*_blocks(lines), []]):
        # Only prose shows where its own column ends. The longest line of an address would pass for a full one.
        is_prose = any(_runs_on(*pair) for pair in pairwise(block))
        margin = max(line.right for line in block) if is_prose else margins[block[0].page]
        for line, below in pairwise(block):
            is_wide = is_prose or line.right - line.left > line.page_width / 2
            pieces += [line.text, " " if is_wide and _is_full(line, below, margin) else "\n"]
        # A sentence may go on at the top of the next column or page.
        last = block[-1]
        goes_on = following and following[0].baseline > last.baseline + last.size and last.text[-1] not in ".!?:"
        pieces += [last.text, " " if goes_on and is_prose and _is_full(last, following[0], margin) else "\n\n"]
    return _mend_words("".join([*pieces, *(f"{line.text}\n" for line in running)]))


def _blocks(lines: list[Line]) -> Iterator[list[Line]]:
    """Yield each run of lines that stand evenly below one another."""
    block = lines[:1]
    for line, below in pairwise(lines):
        pitch = line.baseline - below.baseline
        usual = block[-2].baseline - line.baseline if len(block) > 1 else pitch
        is_below = 0 < pitch < MAX_LINE_PITCH * line.size and below.left < line.right and line.left < below.right
        if not is_below or pitch > usual + line.size / 4:
            yield block
            block = []
        elif pitch < usual - line.size / 4:  # the wider gap above was between paragraphs
            yield block[:-1]
            block = [line]
        block.append(below)
    yield from filter(None, [block])


def _runs_on(line: Line, below: Line) -> bool:
    """Tell whether a long line ends inside a sentence: on a word such as "of", or before one in lower case."""
    if len(line.text) < MIN_WRAPPED_CHARACTERS or _LIST_MARKER.match(below.text):
        return False
    last, first = line.text.split()[-1], below.text.split()[0]
    return (len(last) <= 3 and last.isalpha() and last.islower()) or (
        first.islower() and bool(_PLAIN_WORD.fullmatch(first))
    )


def _is_full(line: Line, following: Line, margin: float) -> bool:
    """Tell whether a line ends only because the next word would not have fitted."""
    is_alike = abs(line.size - following.size) < line.size / 8 and not _LIST_MARKER.match(following.text)
    return is_alike and line.right + 0.6 * line.size + following.first_word_width > margin  # with the widest space


def _mend_words(text: str) -> str:
    """Put loose accents on their letters, and join the words that a hyphen at the end of a line has broken."""
    text = _LOOSE_ACCENT.sub(lambda it: unicodedata.normalize("NFC", it[2].replace("ı", "i") + _ACCENTS[it[1]]), text)
    words = set(re.findall(r"\w+(?:-\w+)*", text.lower())) if _BREAK in text else set()

    def join(broken: re.Match[str]) -> str:
        """Spell a word as it is elsewhere, or else keep the hyphen unless plain lower-case letters follow it."""
        head, tail = (part.strip(".,;:!?()[]'\"‘’“”").removesuffix("’s") for part in broken.groups())
        is_syllable = (head + tail).isalpha() and tail.islower() and f"{head}-{tail}".lower() not in words
        return ("" if is_syllable or (head + tail).lower() in words else "-").join(broken.groups())

    return _BROKEN_WORD.sub(join, text).replace(f"{_BREAK} ", "-").replace(_BREAK, "-")

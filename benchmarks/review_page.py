"""How long Chromium takes to open a review page and to answer a key. With --screenshots, also the manual's pictures.

The texts are passages of a labelled corpus, repeated with a number until there are enough.
"""

import argparse
import statistics
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ner_trainer import review
from ner_trainer.commands.review import MAX_CHARACTERS_OF_A_TEXT, MAX_TEXTS
from ner_trainer.data.corpus import load_corpus, texts_in
from ner_trainer.data.records import ReadOptions
from tests.support.browser import open_chromium

PAINTED = "requestAnimationFrame(() => setTimeout(() => arguments[0](performance.now())))"
PRESS = """
const [count, done] = arguments, started = performance.now();
const enter = () => new KeyboardEvent("keydown", {key: "Enter", bubbles: true});
for (let at = 0; at < count; at++) document.body.dispatchEvent(enter());
requestAnimationFrame(() => setTimeout(() => done(performance.now() - started)));
"""
HEADER = "| Texts | Characters each | MB | Opening, s | x the first | A key, ms | Opening when all are reviewed, s |"
LETTER = (
    "Dear Ms Varga,\n\nOn 3 March 2021 Mateo Elsworthy signed the lease for Marlin Engines in Thornwick. "
    "The Bank of Lorvaine holds the deposit until Jordan has seen the keys."
)
LABELS = {"Varga": "PER", "3 March 2021": "DATE", "Mateo Elsworthy": "PER", "Bank of Lorvaine": "ORG"}


def joined(texts, characters):
    """Join a corpus's texts into records of about this many characters, without end."""
    text, entities = "", []
    for number, part in enumerate(cycle(texts)):
        if text and len(text) + len(part.text) > characters:
            yield {"text": f"{text}({number})", "entities": entities}
            text, entities = "", []
        entities += [list(span.shifted(len(text))) for span in part.entities]
        text += part.text + "\n"


def measure(browser, page, rounds):
    """Return the median seconds to open a page, to accept a text, and to open the page when all are accepted."""

    def open_page():
        browser.get("about:blank")
        started = time.perf_counter()
        browser.get(page["output"].as_uri())
        browser.execute_async_script(PAINTED)
        return time.perf_counter() - started

    opening = statistics.median(open_page() for _ in range(rounds))
    key = statistics.median(browser.execute_async_script(PRESS, 1) / 1000 for _ in range(rounds))
    for _ in range(0, page["texts"], 100):
        browser.execute_async_script(PRESS, 100)
    assert browser.find_element("id", "count").text.startswith(f"{page['texts']:,} of")
    return opening, key, statistics.median(open_page() for _ in range(rounds))


def take_screenshots(browser, folder, work):
    """Save an audit of an invented letter, light and dark."""

    def entities(labels):
        return [[LETTER.index(name), LETTER.index(name) + len(name), kind] for name, kind in labels.items()]

    gold = entities(LABELS | {"Marlin": "ORG", "Jordan": "LOC"})
    predicted = entities(LABELS | {"Marlin Engines": "ORG", "Thornwick": "LOC", "Jordan": "PER"})
    entry = {"file": "data/leases.jsonl", "line": 212, "text_start": 0, "gold": gold, "predicted": predicted}
    review(
        [entry | {"text": LETTER + "." * (at - 37 if at >= 37 else at + 120)} for at in range(120)], work / "audit.html"
    )
    browser.get((work / "audit.html").as_uri())
    browser.execute_async_script(PRESS, 37)
    browser.refresh()
    size = {"width": 1100, "height": 730, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    for scheme in ("light", "dark"):
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        browser.save_screenshot(folder / f"review-{scheme}.png")


def take_report_screenshot(browser, folder, report):
    """Save a report's scores and errors, without the sections between them."""
    browser.get(report.resolve().as_uri())
    browser.execute_script("document.querySelectorAll('#confidence, #leaks, #disputes').forEach(it => it.remove())")
    size = {"width": 1100, "height": 1180, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.save_screenshot(folder / "report.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="Labelled data.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--screenshots", type=Path, metavar="DIR")
    parser.add_argument("--report", type=Path, metavar="PAGE", help="A report, of which --screenshots gets a picture.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, open_chromium(work := Path(scratch)) as browser:
        if options.screenshots and options.report:
            take_report_screenshot(browser, options.screenshots, options.report)
        if options.screenshots:
            take_screenshots(browser, options.screenshots, work)
        if not options.file:
            return
        texts = list(texts_in(load_corpus(options.file, ReadOptions())))
        print(HEADER)
        first = None
        for count, characters in ((50, 600), (5000, 600), (MAX_TEXTS, 600), (50, MAX_CHARACTERS_OF_A_TEXT - 100)):
            path = work / f"{count}-{characters}.html"
            page = review(islice(joined(texts, characters), count), path) | {"output": path}
            opening, key, reopening = measure(browser, page, options.rounds)
            first = first or opening
            figures = f"{opening:.2f} | {opening / first:.1f} | {key * 1000:.0f} | {reopening:.2f}"
            print(f"| {count:,} | {characters:,} | {path.stat().st_size / 1e6:.1f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

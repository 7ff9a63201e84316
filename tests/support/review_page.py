"""The review page as a person uses it: with real keys, a real mouse, and the browser's own download."""

import json
from pathlib import Path

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import WebDriverWait

# Where a piece of the text starts and ends on the screen, found without any of the page's own code.
EDGES = """
const [piece] = arguments, box = document.getElementById("text"), start = box.textContent.indexOf(piece);
function edge(from, to, isEnd) {
  const walker = document.createTreeWalker(box, NodeFilter.SHOW_TEXT), range = new Range();
  while (walker.nextNode() && from >= walker.currentNode.length) {
    from -= walker.currentNode.length;
    to -= walker.currentNode.length;
  }
  range.setStart(walker.currentNode, from);
  range.setEnd(walker.currentNode, to);
  const { left, right, top, bottom } = range.getBoundingClientRect();
  const isRightToLeft = /[\\u0590-\\u08ff]/.test(range.toString());
  return [Math.round(isEnd === isRightToLeft ? left + 1 : right - 1), Math.round((top + bottom) / 2)];
}
const characters = [...new Intl.Segmenter().segment(piece)].map((it) => it.segment.length), end = start + piece.length;
return [edge(start, start + characters[0], false), edge(end - characters.at(-1), end, true)];
"""


class ReviewPage:
    def __init__(self, browser, path, downloads):
        self.browser, self.downloads = browser, Path(downloads)
        browser.get(Path(path).resolve().as_uri())

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def press(self, *keys, holding=()):
        actions = ActionChains(self.browser)
        for modifier in holding:
            actions.key_down(modifier)
        actions.send_keys(*keys)
        for modifier in holding:
            actions.key_up(modifier)
        actions.perform()

    def edges_of(self, piece):
        return self.browser.execute_script(EDGES, piece)

    def select(self, piece):
        """Drag the mouse over the first occurrence of a piece of the text."""
        self.press(Keys.ESCAPE)  # a drag that starts inside a selection would move it
        start, end = self.edges_of(piece)
        actions = ActionChains(self.browser, duration=0)
        actions.w3c_actions.pointer_action.move_to_location(*start).pointer_down().move_to_location(*end).pointer_up()
        actions.perform()

    def marks(self, selector="#text mark"):
        """The text and the type of each entity on show."""
        describe = "(it) => [it.textContent, it.querySelector(':scope > .tag')?.dataset.type]"
        script = f"return [...document.querySelectorAll(arguments[0])].map({describe})"
        return list(map(tuple, self.browser.execute_script(script, selector)))

    @property
    def text(self):
        return self.find("#text").get_property("textContent")

    @property
    def warns_on_closing(self):
        """Whether the page asks the browser to warn. The driver itself would dismiss that dialog unseen."""
        return not self.browser.execute_script("return dispatchEvent(new Event('beforeunload', {cancelable: true}))")

    def save(self):
        """Press S, and return the downloaded file and its records."""
        before = set(self.downloads.glob("*.jsonl"))
        self.press("s")
        [file] = WebDriverWait(self.browser, 20, 0.05).until(
            lambda _: {it for it in self.downloads.glob("*.jsonl") if it.stat().st_size} - before
        )
        assert [entry for entry in self.browser.get_log("browser") if entry["level"] == "SEVERE"] == []
        return file, list(map(json.loads, file.read_bytes().splitlines()))

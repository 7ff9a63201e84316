"""Users' text stays text, and the filter works in a real browser."""

import re

import pytest

from ner_trainer.report import scores_report

SCRIPT = "<script>document.title='ran'</script>"
ODD_TYPE = "\"'><img/src=x/onerror=document.title='ran'>"


@pytest.fixture(scope="module")
def page(analysis_of, score_tags):
    words = [[SCRIPT, "left"], ["Ada", "Quill"], ["Oslo", SCRIPT], ["Bo", "ran"], ["Cy", "sang"]]
    gold = [["B-PER", "O"], ["B-PER", "I-PER"], [f"B-{ODD_TYPE}", "O"], ["O", "O"], ["B-LOC", "O"]]
    predicted = [["O", "O"], ["B-PER", "O"], ["B-PER", "O"], ["B-PER", "O"], ["O", "O"]]
    return scores_report(SCRIPT, SCRIPT, score_tags(gold, predicted), analysis_of(gold, predicted, words=words))


def test_users_text_is_escaped(page, rows_of):
    assert (page.count("<script"), page.count("<img")) == (1, 0)
    assert rows_of(page, "examples")[2][1:3] == [f"Oslo {SCRIPT}", f"Oslo {ODD_TYPE}"]


@pytest.mark.slow
def test_the_filter_works_and_a_script_token_is_inert(page, browser, tmp_path):
    from selenium.webdriver.support.ui import Select, WebDriverWait

    def find(selector):
        return browser.find_element("css selector", selector)

    def expect(*marked):
        def shown(_):
            marks = browser.find_elements("css selector", "#examples mark")
            return tuple(mark.text for mark in marks if mark.is_displayed()) == marked

        WebDriverWait(browser, 10, 0.05).until(shown, f"expected {marked}")
        assert find("[role=status]").text == f"{len(marked)} of 5"

    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    browser.get((tmp_path / "report.html").as_uri())
    expect(SCRIPT, "Ada Quill", "Oslo", "Bo", "Cy")
    Select(find("[name=kind]")).select_by_visible_text("missed")
    expect(SCRIPT, "Cy")
    Select(find("[name=gold]")).select_by_visible_text("LOC")
    expect("Cy")
    find("[type=reset]").click()
    expect(SCRIPT, "Ada Quill", "Oslo", "Bo", "Cy")
    find("[name=text]").send_keys("<SCRIPT\n")
    expect(SCRIPT, "Oslo")
    for link, marked in [("#confusion [data-kind='wrong type']", "Oslo"), ("#kinds [data-kind=spurious]", "Bo")]:
        browser.execute_script("scrollTo(0, 0)")  # the driver would scroll the link under the sticky menu
        find(link).click()
        expect(marked)
    assert browser.title == f"{SCRIPT}: evaluation report"
    assert browser.get_log("browser") == []  # so the policy has refused none of our own style and script

    # Were the escaping ever to fail, the policy would still hold.
    (tmp_path / "unescaped.html").write_text(page.replace("<main>", f"<main>{SCRIPT}"), encoding="utf-8")
    browser.get((tmp_path / "unescaped.html").as_uri())
    assert browser.title != "ran"
    assert "Content Security Policy" in browser.get_log("browser")[0]["message"]


@pytest.mark.slow
def test_a_line_number_is_never_broken(page, browser, tmp_path):
    """The file's name grows a letter at a time, so that the cell's edge falls at each place in the number."""
    (tmp_path / "report.html").write_text(re.sub(r":\d+(?=(</span>)?</td></tr>)", ":1234", page), encoding="utf-8")
    browser.get((tmp_path / "report.html").as_uri())
    lines = browser.execute_script("""
        const cell = document.querySelector("#examples tbody td:last-child"), found = [];
        const number = cell.lastChild.firstChild ?? cell.lastChild, range = document.createRange();
        for (let letters = 0; letters < 40; letters++) {
          cell.prepend("x");
          range.setStart(number, number.length - ":1234".length);
          range.setEnd(number, number.length);
          found.push([range.toString(), range.getClientRects().length]);
        }
        return found;
    """)
    assert lines == [[":1234", 1]] * 40

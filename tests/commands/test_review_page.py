"""The review page in Chromium."""

import json
import re
import shlex
from contextlib import redirect_stdout

import pytest

from ner_trainer import audit, read_corpus, review, sample
from ner_trainer.cli import main
from ner_trainer.data.corpus import count_entities, load_corpus, texts_in
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.spans import to_spans
from tests.support.commands import ROOT
from tests.support.sample import planted_records, sample_rows, write_csv, write_json_lines

pytestmark = pytest.mark.slow
Keys = pytest.importorskip("selenium.webdriver").Keys

SCRIPT = "</script><script>document.title='ran'</script><!--"
ODD_TYPE = "\"'><img/src=x/onerror=document.title='ran'>"


@pytest.fixture
def open_page(browser, tmp_path):
    from tests.support.review_page import ReviewPage

    def open_page(records, types=("PER", "LOC", "ORG")):
        records = [record_of(it) if isinstance(it, str) else it for it in records]
        review(records, tmp_path / "page.html", types=types)
        return ReviewPage(browser, tmp_path / "page.html", tmp_path / "downloads")

    return open_page


def record_of(text, *entities):
    return {"text": text, "entities": [span_of(text, *entity) for entity in entities]}


def span_of(text, piece, name):
    return [text.index(piece), text.index(piece) + len(piece), name]


def test_saved_offsets_count_code_points_in_any_script(open_page):
    cases = [  # a text, what the mouse covers, and the entity that this snaps to
        ("🎉👩‍👩‍👧 Party with 𝓐da Quill 🎉 today", "da Qui", "𝓐da Quill"),
        ("Cafe\u0301 of Zoe\u0308 Mu\u0308ller, open.", "oe\u0308 Mu\u0308", "Zoe\u0308 Mu\u0308ller"),
        ("Dear all,\r\n\r\n  ask\rBo\r\nLind about it.\r\n", "o\r\nLi", "Bo\r\nLind"),
        ("😀 سافر محمد علي إلى القاهرة", "حمد عل", "محمد علي"),
        ("שלום, דָּוִד לוי גר בחיפה", "וִד לו", "דָּוִד לוי"),
        ("𠮷田先生と山田太郎が来た。", "山田太郎", "山田太郎"),
        ("कल नरेन्द्र शर्मा आए", "नरेन्द्र शर्मा", "नरेन्द्र शर्मा"),
    ]
    page = open_page([text for text, _, _ in cases])
    for _, covered, entity in cases:
        page.select(covered.replace("\r", " "))  # as the page shows it
        page.press("1")
        assert page.marks() == [(entity.replace("\r", " "), "PER")]
        page.press(Keys.ENTER)
    file, saved = page.save()
    expected = [record_of(text, (entity, "PER")) for text, _, entity in cases]
    assert [{key: record[key] for key in ("text", "entities")} for record in saved] == expected
    read_back = texts_in(load_corpus(file, ReadOptions(role="gold")))
    assert [{"text": it.text, "entities": list(map(list, it.entities))} for it in read_back] == expected
    assert "by_model" not in read_corpus(file).column_names


def test_label_correct_undo_reload_and_save(open_page, browser):
    first, second = "🎉 Ada Quill left Oslo.", "Bo sang in Bergen."
    page = open_page([record_of(first, ("Ada", "PER"), ("Oslo", "ORG"), ("left", "LOC")), second, "Never seen."])
    assert not page.warns_on_closing
    page.select("Ada Quill")
    page.press("1")  # the longer name replaces the shorter
    page.find("#text mark:has([data-type=ORG])").click()
    page.press("2")
    page.select("ef")
    page.press(Keys.BACKSPACE)
    corrected = [("Ada Quill", "PER"), ("Oslo", "LOC")]
    assert page.marks() == corrected
    page.press("zzz")
    assert page.marks() == [("Ada", "PER"), ("left", "LOC"), ("Oslo", "ORG")]
    assert not page.warns_on_closing
    page.press("yyy", Keys.ENTER)
    assert page.text == second
    page.press("z", holding=[Keys.CONTROL])  # which takes back the Enter
    assert (page.text, page.marks(), page.find("#reviewed").is_selected()) == (first, corrected, False)
    page.press(Keys.ENTER)
    page.select("Bo")
    page.press("1")

    browser.refresh()
    assert (page.text, page.marks(), page.find("#count").text) == (
        second,
        [("Bo", "PER")],
        "1 of 3 reviewed, 1 unsaved",
    )
    assert "Bo" not in browser.execute_script("return JSON.stringify(Object.values(localStorage))")
    [record] = page.save()[1]
    assert record["entities"] == [span_of(first, *entity) for entity in corrected]
    assert "not saved: 1 text, the first being text 2" in page.find("#status").text
    assert page.warns_on_closing
    page.press(Keys.ENTER)
    assert [record["text"] for record in page.save()[1]] == [first, second]
    assert not page.warns_on_closing
    page.press("b", Keys.TAB, Keys.DELETE)
    assert page.warns_on_closing


def test_everything_works_from_the_keyboard(open_page):
    texts = ["The Bank of England\nmet Bo in Norwegian", "سافر محمد علي إلى القاهرة", "김철수는 왔다"]
    page = open_page(texts)
    page.press(Keys.RIGHT * 2)
    page.press(Keys.RIGHT * 2, holding=[Keys.SHIFT])
    page.press("3", Keys.RIGHT, Keys.LEFT, "2")
    assert page.marks() == [("England", "LOC")]
    assert "replaced “Bank of England”" in page.find("#status").text
    page.press("zx", Keys.TAB, Keys.RIGHT, Keys.LEFT, "2")  # and now it nests
    page.press(Keys.HOME, Keys.DOWN, Keys.RIGHT, "3", "1")  # a second key retypes
    page.press(Keys.END)
    page.press(Keys.RIGHT, holding=[Keys.ALT])
    page.press(Keys.RIGHT * 3, holding=[Keys.ALT, Keys.SHIFT])
    page.press("2")
    assert page.marks() == [("Bank of England", "ORG"), ("England", "LOC"), ("Bo", "PER"), ("Norw", "LOC")]
    page.press(Keys.TAB, holding=[Keys.SHIFT])
    page.press(Keys.BACKSPACE, Keys.ENTER)
    page.press(Keys.LEFT * 2)  # which is forwards, from right to left
    page.press(Keys.LEFT, holding=[Keys.SHIFT])
    page.press("1", Keys.ENTER)
    page.select("김철수")
    page.press("1", holding=[Keys.SHIFT])
    page.press(Keys.ENTER)
    assert [[(it["text"][start:end], name) for start, end, name in it["entities"]] for it in page.save()[1]] == [
        [("Bank of England", "ORG"), ("England", "LOC"), ("Norw", "LOC")],
        [("محمد علي", "PER")],
        [("김철수", "PER")],
    ]


def test_keys_go_by_their_place_on_other_layouts_and_a_held_key_accepts_one_text(open_page, browser):
    def hit(key, code, **more):
        browser.execute_cdp_cmd("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": key, "code": code, **more})

    page = open_page(["Анна ушла.", "Второй.", "Третий."])
    page.press(Keys.RIGHT)
    hit("&", "Digit1")  # French
    assert page.marks() == [("Анна", "PER")]
    hit("я", "KeyZ")  # Russian
    assert page.marks() == []
    hit("Enter", "Enter")
    hit("Enter", "Enter", autoRepeat=True)
    assert page.find("#count").text.startswith("1 of 3")


def test_entities_may_nest_in_their_own_type_and_crossing_ones_survive(open_page):
    text = "Her old friend Bo Lind Ltd"
    given = record_of(text, ("Her old friend", "PER"), ("Her", "PER"), ("Bo Lind", "PER"), ("Lind Ltd", "ORG"))
    page = open_page([given])
    page.select("old")
    page.press("1", Keys.ENTER)
    assert page.text == text
    assert sorted(page.save()[1][0]["entities"]) == sorted([*given["entities"], span_of(text, "old", "PER")])


def test_markup_stays_text(open_page, browser):
    text = f"{SCRIPT} &amp; <b>{{{{ 7 }}}}</b> \u2028 Ada"
    page = open_page([record_of(text, (SCRIPT, ODD_TYPE)) | {"id": 2**63 + 1, "file": SCRIPT}], types=["<i>X"])
    page.press(Keys.END, "1", Keys.ENTER)
    assert (page.text, page.marks()) == (text, [(SCRIPT, ODD_TYPE), ("Ada", "<i>X")])
    assert browser.find_elements("css selector", "img, b, i") == []
    assert [it.text for it in browser.find_elements("css selector", "#types bdi")] == ["<i>X", ODD_TYPE]
    assert browser.title == "page: review"
    [record] = page.save()[1]
    assert (record["text"], record["id"], record["reviewed_types"]) == (text, 2**63 + 1, ["<i>X", ODD_TYPE])


def test_a_type_that_is_added_later_is_unknown_in_what_was_reviewed_before(open_page):
    page = open_page(["Ada left Oslo.", "Bo left Bergen."], types=["PER"])
    page.press(Keys.RIGHT, "1", Keys.ENTER)
    page = open_page(["Ada left Oslo.", "Bo left Bergen."], types=["LOC", "PER"])
    page.press(Keys.RIGHT, "2", Keys.RIGHT * 2, "1", Keys.ENTER)
    assert (page.text, page.find("#count").text) == ("Ada left Oslo.", "1 of 2 reviewed, 2 unsaved")
    assert "reviewed without LOC" in page.find("#note").text
    file, saved = page.save()
    corpus = read_corpus(file)
    assert list(corpus["ner_tags"]) == [["B-PER", "O", "O", "O"], ["B-PER", "O", "B-LOC", "O"]]
    assert list(corpus["unlabelled_types"]) == [["LOC"], None]

    page = open_page(saved, types=None)
    assert (page.text, page.find("#count").text, page.warns_on_closing) == ("Ada left Oslo.", "1 of 2 reviewed", False)
    page.press(Keys.RIGHT * 3, "1", Keys.ENTER)
    corpus = read_corpus(page.save()[0])
    assert list(corpus["ner_tags"]) == [["B-PER", "O", "B-LOC", "O"]] * 2
    assert "unlabelled_types" not in corpus.column_names


def test_work_survives_a_larger_sample_and_storage_that_other_pages_have_filled(open_page, browser):
    page = open_page(["Ada left.", "Bo came."])
    fill = """
    for (let at = 0, size = 2 ** 20; size; at++) {
      try { localStorage[`ner_trainer.old.${at}`] = `{"saved":true}${" ".repeat(size)}`; } catch { size >>= 1; }
    }"""
    browser.execute_script("localStorage['ner_trainer.old.unsaved'] = '{}';" + fill)
    page.press(Keys.RIGHT, "1", Keys.ENTER)
    page = open_page(["Cy sang.", "Ada left.", "Bo came."])
    assert (page.text, page.find("#no-storage").is_displayed()) == ("Bo came.", False)
    assert [record["entities"] for record in page.save()[1]] == [[[0, 3, "PER"]]]
    assert browser.execute_script("return localStorage['ner_trainer.old.unsaved']") == "{}"


def test_keep_mine_keeps_edits_and_the_page_tells_of_other_copies(open_page):
    entry = {"text": "Jordan met Ann", "text_start": 0, "gold": [[0, 6, "LOC"]]}
    entry["predicted"] = [[0, 6, "PER"], [11, 14, "PER"]]
    page = open_page([entry, entry | {"gold": entry["predicted"]}])
    assert "other labels (copies: 1)" in page.find("#note").text
    page.press(Keys.TAB, "1")
    page.find("#model mark.disputed").click()
    page.press("k")
    assert page.save()[1][0]["entities"] == entry["predicted"]


def test_a_triple_click_takes_one_line_and_a_number_leads_to_a_text(open_page, browser):
    page = open_page(["First.", "V. Berg\r\nP. Lind\r\nRegistrar\r\nPresident"])
    page.find("#position").send_keys(Keys.BACKSPACE, "2", Keys.ENTER)
    (x, y), _ = page.edges_of("Lind")
    for kind in ("mousePressed", "mouseReleased"):
        click = {"type": kind, "x": x, "y": y, "button": "left", "clickCount": 3}
        browser.execute_cdp_cmd("Input.dispatchMouseEvent", click)
    page.press("1")
    assert page.marks() == [("P. Lind", "PER")]


def test_one_key_corrects_an_audited_label_and_the_next_audit_is_rid_of_it(open_page, trained_model, tmp_path):
    records, wrong = planted_records()
    data = write_json_lines(tmp_path / "planted.jsonl", records)
    findings = audit(trained_model, data, use_cpu=True)
    page = open_page(findings, types=None)
    assert page.marks("#model mark") == [(it["text"], it["label"]) for it in findings[0]["predicted"]]
    assert page.marks("#model mark.disputed")[0][0] in page.find("#changes").text
    page.press("mbk", "m" * (len(wrong) - 1))  # the first is taken back, and so confirmed as it was
    file, saved = page.save()
    assert {record["id"] for record in saved} == wrong
    assert not wrong & {it["id"] for it in audit(trained_model, data, corrections=file, use_cpu=True)}
    before, after = read_corpus(data), read_corpus(data, corrections=file)
    changed = {old["id"] for old, new in zip(before, after, strict=True) if old != new}
    assert changed == wrong - {findings[0]["id"]}


def test_a_sample_of_long_documents_keeps_its_documents(open_page, tmp_path):
    for name in "ab":
        lines = (f"Report {name} {number} says that Ada {'really ' * 45}left." for number in range(4))
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
    page = open_page(sample(tmp_path, count=8))
    page.press(*[Keys.RIGHT * 6, "1", Keys.ENTER] * 8)
    corpus = read_corpus(page.save()[0])
    assert len(set(zip(corpus["document"], (words[1] for words in corpus["tokens"]), strict=True))) == 2
    assert {words[tags.index("B-PER")] for words, tags in zip(corpus["tokens"], corpus["ner_tags"], strict=True)} == {
        "Ada"
    }


def test_the_manual_leads_from_raw_text_to_a_corrected_model(browser, tiny_model, tmp_path, monkeypatch):
    from tests.support.review_page import ReviewPage

    def blocks_of(guide):
        return re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "guides" / guide).read_text(), re.DOTALL)

    blocks = [*blocks_of("no-labels.md")[:2], *blocks_of("label-and-correct.md")[2:4]]
    quick = ["--model_name_or_path", str(tiny_model()), "--learning_rate", "1e-2", "--max_train_steps", "10"]

    def run_next_block():
        for line in blocks.pop(0).splitlines():
            command, _, output = line.partition(" > ")
            with (tmp_path / (output or "printed")).open("w") as file, redirect_stdout(file):
                assert main(shlex.split(command)[1:] + quick * ("--train_file" in command)) == 0

    monkeypatch.chdir(tmp_path)
    (tmp_path / "documents").mkdir()
    tags_of = {" ".join(words): tags for words, tags in sample_rows("train")[:40]}
    for number, text in enumerate(tags_of):
        (tmp_path / "documents" / f"{number}.txt").write_text(text)
    run_next_block()
    page = ReviewPage(browser, "first.html", tmp_path / "downloads")
    for _ in tags_of:
        for start, end, name in to_spans(tags_of[page.text]):
            page.select(" ".join(page.text.split()[start:end]))
            page.press(str(["PER", "ORG", "LOC"].index(name) + 1))
        page.press(Keys.ENTER)
    file, _ = page.save()
    assert count_entities(read_corpus(file)).total() == sum(len(to_spans(tags)) for tags in tags_of.values())
    file = file.rename(file.name)
    run_next_block()
    assert json.loads((tmp_path / "first" / "metrics.json").read_text())["test"]["support"] > 0
    (tmp_path / "first").rename("out")  # the next guide starts from this run and a test file
    write_csv(tmp_path / "test.csv", sample_rows("test")[:5])

    (tmp_path / "data").mkdir()
    file.rename("data/labels.jsonl")
    run_next_block()
    page = ReviewPage(browser, "audit.html", tmp_path / "downloads")
    page.press("k")
    file, _ = page.save()
    file.rename(file.name)
    run_next_block()
    assert (tmp_path / "corrected" / "model").is_dir()
    assert not blocks

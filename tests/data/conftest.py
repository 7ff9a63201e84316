import pytest

from ner_trainer.data.discovery import choose_split, find_files
from ner_trainer.data.read import read_records
from ner_trainer.data.records import Findings, ReadOptions


class Read:
    """A file read without Arrow, which keeps thousands of them quick."""

    def __init__(self, path, **settings):
        options, self.findings = ReadOptions(**settings), Findings()
        files = choose_split(path, find_files(path, options, self.findings))
        self.sentences = list(read_records(files, str(path), options, self.findings))
        self.findings.raise_or_log(options.on_bad_rows)
        self.entities = [(sentence.tokens, sentence.entities) for sentence in self.sentences]
        self.repairs = {finding.kind: finding.count for finding in self.findings.of("repair")}
        self.warnings = {finding.kind: finding.count for finding in self.findings.of("warning")}

    def __str__(self):
        """Show the entities as in "[Ada Quill](PER) left / It rained"."""
        lines = []
        for words, spans in self.entities:
            shown = [word.replace(" ", "_") for word in words]
            for start, end, name in spans:
                shown[start] = "[" + shown[start]
                shown[end - 1] += f"]({name})"
            lines.append(" ".join(shown))
        return " / ".join(lines)


@pytest.fixture(scope="session")
def read_path():
    return Read


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="data.txt", **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Read(tmp_path / name, **settings)

    return read_content

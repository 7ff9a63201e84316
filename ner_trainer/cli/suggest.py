import sys
from argparse import Namespace

from ner_trainer.cli.parsing import Parser, config_from
from ner_trainer.cli.predictions import print_json_lines
from ner_trainer.data.unlabelled import FORMATS
from ner_trainer.keywords import RUNNING_OPTIONS
from ner_trainer.storage import json_line
from ner_trainer.suggesting import choose
from ner_trainer.suggesting.outputs import FROM_NAME, TO_NAME


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained or exported model's folder, or a model's name on the hub.")
    parser.add_argument("file", nargs="?", help="Unlabelled texts, as for `predict`. Default: standard input.")
    parser.add_argument("--count", type=int, required=True, metavar="N", help="How many texts to pick.")
    parser.add_argument(
        "--exclude",
        action="append",
        metavar="FILE",
        help="A file or folder, labelled or not, whose texts and their near-copies are not picked. May be repeated.",
    )
    parser.add_flag("label_studio", "Print Label Studio's tasks. Default: JSON Lines, which doccano imports.")
    parser.add_argument("--from_name", default=FROM_NAME, metavar="NAME", help="Its <Labels> tag. Default: label.")
    parser.add_argument("--to_name", default=TO_NAME, metavar="NAME", help="Its <Text> tag. Default: text.")
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="lines: a text a line; document: a text a file. Default: a table or JSON if it is, else lines.",
    )
    parser.add_argument("--text_column_name", metavar="TEXT", help="The column or key of the texts. Default: found.")
    parser.add_options(["encoding", "on_bad_rows", *RUNNING_OPTIONS])


def run(arguments: Namespace) -> None:
    file = None if arguments.file == "-" else arguments.file
    form = arguments.label_studio, arguments.from_name, arguments.to_name
    chosen = choose(arguments.model, file, config_from(arguments), arguments.count, arguments.exclude, *form)
    if arguments.label_studio:  # it imports one list, and no JSON Lines
        tasks = ",\n".join(map(json_line, chosen))
        sys.stdout.buffer.write(f"[\n{tasks}\n]\n".encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    else:
        print_json_lines(chosen)

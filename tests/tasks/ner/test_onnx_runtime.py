"""An exported folder runs without torch, and is read as transformers would read it."""

import json
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES

from ner_trainer import InputError, Tagger
from ner_trainer.runtime.batching import MicroBatch
from ner_trainer.runtime.pretrained import load_config, load_tokenizer
from ner_trainer.tasks import read_config
from ner_trainer.tasks.ner.onnx import OnnxRuntime
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.splitting import Passage
from ner_trainer.tasks.ner.windows import Window, Windower, collate_windows
from tests.support.commands import ROOT
from tests.support.models import FAMILIES

# The first release's export of tests/formats/1/tagger, less its cards and the stack traces in its graph.
RELEASED = Path(__file__).with_name("released_export")
EXPECTED = json.loads((ROOT / "tests/formats/1/expected.json").read_text())
HEAVY = ["accelerate", "datasets", "huggingface_hub", "pandas", "pyarrow", "scipy", "torch", "transformers"]
PASSAGES = [
    Passage.of_words(["Mara", "left", "\u200b", "[SEP]", "</s>", "<|endoftext|>", "王", "Quenby" * 9, "."]),
    Passage.of_words(["So", "did", "I"], follows=True),
]


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def test_the_tagger_and_predict_import_nothing_heavy():
    code = f"""
import sys, ner_trainer.cli.commands, ner_trainer.cli.printing, ner_trainer.commands.predict
from ner_trainer import Tagger
from ner_trainer.tasks import package_of, task_of
package_of(task_of(sys.argv[1]))
print([name for name in {HEAVY} if name in sys.modules])"""
    done = run_python(code, RELEASED)
    assert done.stdout == "[]\n", done.stderr


def run_without_heavy_packages(*arguments):
    code = f"import sys; sys.modules |= dict.fromkeys({HEAVY}); import ner_trainer.cli as cli; sys.exit(cli.main())"
    return run_python(code, *arguments)


@pytest.mark.slow
def test_a_released_export_predicts_where_torch_is_absent(tmp_path):
    (file := tmp_path / "texts.csv").write_text(f'id,text\n7,"{EXPECTED["text"]}"\n')
    done = run_without_heavy_packages("predict", RELEASED, file)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)["entities"]
    assert all(0 < entity.pop("probability") < 1 for entity in found)
    assert found == [pytest.approx(entity, abs=1e-3) for entity in EXPECTED["entities"]]


def test_a_pytorch_model_is_refused_where_torch_is_absent():
    done = run_without_heavy_packages("predict", ROOT / "tests/formats/1/tagger", "--text", "a")
    assert done.returncode == 2
    assert "any other model needs torch and transformers" in done.stderr


def test_evaluate_gives_the_install_command_where_torch_is_absent():
    done = run_without_heavy_packages("evaluate", RELEASED, ROOT / "ner_trainer/sample/test.csv")
    assert done.returncode == 2
    assert "which is not installed. In your clone of ner_trainer, run: pip install ." in done.stderr


@pytest.mark.floors
@pytest.mark.parametrize(
    ("family", "settings"), [*((family, {}) for family in FAMILIES), ("roberta", {"add_prefix_space": True})]
)
def test_windows_are_those_of_transformers_whatever_tokenizer_json_asks(tiny_model, tmp_path, family, settings):
    source = AutoTokenizer.from_pretrained(tiny_model(family), model_max_length=100, **settings)
    source.save_pretrained(tmp_path)
    saved = Tokenizer.from_file(file := str(tmp_path / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=200, pad_token=source.pad_token or source.eos_token)
    saved.save(file)

    exported = OnnxRuntime.load_tokenizer(str(tmp_path))
    for name in ("pad_token_id", "unk_token_id", "model_max_length"):
        assert getattr(exported, name) == getattr(source, name)
    found, expected = (Windower(tokenizer, 24, context=6)(PASSAGES) for tokenizer in (exported, source))
    assert list(found) == list(expected)


@pytest.mark.floors
def test_special_tokens_stay_text_in_a_pickled_copy(tiny_model):
    windower = Windower(load_tokenizer(tiny_model()), 64)
    assert list(pickle.loads(pickle.dumps(windower))(PASSAGES)) == list(windower(PASSAGES))


@pytest.mark.floors
def test_every_family_keeps_its_limit_under_a_known_name():
    """`read_config` knows these two."""
    kinds = (CONFIG_MAPPING[name] for name in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES)
    assert {kind.attribute_map.get("max_position_embeddings") for kind in kinds} == {None, "n_positions"}


@pytest.mark.floors
@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_the_limit_of_an_export_is_read_without_transformers(tiny_model, tmp_path, family):
    config = load_config(tiny_model(family))
    config.ner_trainer = {"onnx": "fp32"}
    config.save_pretrained(tmp_path)
    assert read_config(str(tmp_path)).max_position_embeddings == config.max_position_embeddings


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")], ids=["absent", "cut"])
def test_a_damaged_tokenizer_is_named(tmp_path, file, damage):
    damage(shutil.copytree(RELEASED, tmp_path / "out") / file)
    with pytest.raises(InputError, match=f"Cannot load .*{file}.*export it again"):
        Tagger.from_pretrained(tmp_path / "out")


@pytest.mark.slow
def test_the_products_of_a_released_int8_export_do_not_saturate(tmp_path):
    """Only a processor with AVX2 and without VNNI can fail this."""
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        products (int64[1, 2] input_ids, int64[1, 2] attention_mask) => (float[1, 2, 2] logits)
        <int8[2, 4] weights = {127, 0, 127, 0, 127, 0, 127, 0}, int8 zero = {0}, int64[3] shape = {1, 2, 2}> {
            bytes = Cast <to = 2> (input_ids)
            sums = MatMulInteger (bytes, weights, , zero)
            floats = Cast <to = 1> (sums)
            logits = Reshape (floats, shape)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    (config := read_config(str(RELEASED))).ner_trainer["onnx"] = "int8"
    runtime = OnnxRuntime(str(tmp_path), config, "cpu", "no")
    scores = runtime(collate_windows([Window([255, 255], 0, [0], [])], MicroBatch([[0]], 2), 0))
    assert scores.tolist() == [[2 * 255 * 127, 0]]


@pytest.mark.slow
def test_a_released_export_masks_where_torch_is_absent(tmp_path):
    (file := tmp_path / "letter.md").write_text(EXPECTED["text"])
    done = run_without_heavy_packages("redact", RELEASED, file, "--out", tmp_path / "masked")
    assert done.returncode == 0, done.stderr
    masked = (tmp_path / "masked/letter.txt").read_text()
    assert all(f"[{it['label']}]" in masked and it["text"] not in masked for it in EXPECTED["entities"])


@pytest.mark.slow
def test_a_stored_export_with_ranges_by_row_gives_its_entities_in_batches():
    saved = ROOT / "tests/formats/export-3"
    expected, tagger = json.loads((saved / "expected.json").read_text()), Tagger.from_pretrained(saved / "int8")
    assert tagger._predictor.runtime.max_tokens > 1
    assert tagger([expected["text"]] * 2) == [[pytest.approx(entity, abs=0.02) for entity in expected["entities"]]] * 2


@pytest.mark.slow
def test_an_abandoned_stream_leaves_no_thread_running(monkeypatch):
    monkeypatch.setattr("ner_trainer.tasks.ner.predictor.SUBWORDS_AT_ONCE", 2000)
    before, stream = threading.active_count(), Predictor(str(RELEASED)).read(PASSAGES * 2000)
    next(stream)
    assert threading.active_count() > before
    del stream
    assert threading.active_count() == before


@pytest.mark.slow
def test_a_released_int8_export_keeps_the_kernels_that_it_ran_on():
    (config := read_config(str(RELEASED))).ner_trainer["onnx"] = "int8"
    runtime = OnnxRuntime(str(RELEASED), config, "cpu", "no")
    import onnxruntime

    inputs = collate_windows([Window(list(range(5, 45)), 0, list(range(40)), [])], MicroBatch([[0]], 40), 0)
    feed = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    [[expected]] = onnxruntime.InferenceSession(RELEASED / "model.onnx").run(None, feed)
    assert runtime.max_tokens == 1
    assert runtime(inputs).tolist() == expected.tolist()

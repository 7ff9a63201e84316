import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from ner_trainer import InputError, TrainConfig, read_corpus
from ner_trainer.cli import main
from ner_trainer.commands.plan import planned_task
from ner_trainer.engine import run as engine_run
from ner_trainer.engine.memory_estimate import Forecaster, Hardware
from tests.support.commands import ROOT, flags, require
from tests.support.models import FAMILIES, download
from tests.support.ranks import Ranks, outcomes_on, train_on, train_with
from tests.support.sample import SAMPLE
from tests.support.tensor_memory import measured_peak
from tests.support.weights import PLAIN_SGD, assert_same_training, reference_weights


def forecast_for(options, memory=2**40, **hardware):
    config = TrainConfig(**options)
    with planned_task(config, 1) as build_task:
        return Forecaster(build_task(None), config, Hardware("cpu", memory, config.mixed_precision, **hardware)).best()


@pytest.mark.parametrize("max_tokens", [pytest.param(256, marks=pytest.mark.slow), 2048])
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("bert", {}),
        pytest.param("gpt2", {}, marks=pytest.mark.slow),
        pytest.param("t5", {}, marks=pytest.mark.slow),
        pytest.param("bert", {"mixed_precision": "bf16"}, marks=pytest.mark.slow),
        pytest.param("bert", {"gradient_checkpointing": True, "lora_rank": 4}, marks=pytest.mark.slow),
    ],
)
def test_the_forecast_is_within_a_tenth_of_the_measured_peak(options, tiny_model, family, change, max_tokens):
    options |= {"model_name_or_path": tiny_model(family), "train_file": SAMPLE / "train.csv", "dropout": 0.1}
    options |= change | {"batch_size": 128, "max_train_steps": 3, "max_tokens": max_tokens}
    breakdown = forecast_for(options).breakdown
    [measured] = outcomes_on(1, measured_peak, options)
    assert breakdown.total - breakdown.runtime == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("max_tokens", [pytest.param(256, marks=pytest.mark.exhaustive), 1024])
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("distilbert/distilgpt2", marks=pytest.mark.exhaustive),
        pytest.param("google-t5/t5-small", marks=pytest.mark.exhaustive),
    ],
)
def test_the_forecast_for_a_pretrained_model_is_within_a_tenth_of_the_measured_peak(options, name, max_tokens):
    options |= {"model_name_or_path": download(name), "train_file": SAMPLE / "train.csv", "dropout": 0.1}
    options |= {"batch_size": 96, "max_train_steps": 1, "max_tokens": max_tokens}
    breakdown = forecast_for(options).breakdown
    [measured] = outcomes_on(1, measured_peak, options)
    print(f"forecast {(breakdown.total - breakdown.runtime) / 2**20:.0f} MiB, measured {measured / 2**20:.0f} MiB")
    assert breakdown.total - breakdown.runtime == pytest.approx(measured, rel=0.1)


@pytest.fixture
def plan(capfd):
    def run(*arguments):
        assert main(["plan", *map(str, arguments), "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return run


@pytest.mark.floors
def test_bert_base_fits_four_m60s_unless_padded_to_512(plan, tmp_path):
    transformers.BertConfig(vocab_size=28996).save_pretrained(tmp_path)
    job = ["--model_name_or_path", tmp_path, "--vm_size", "standard_nv48s_v3", "--train_file", SAMPLE / "train.csv"]
    padded = plan(*job, "--pad_to_max_length", "--per_device_train_batch_size", 32)
    assert (padded["fits"], padded["mixed_precision"], padded["max_tokens"]) == (False, "no", 32 * 512)
    assert padded["peak_bytes"] == sum(padded["breakdown"].values()) > 8 * 2**30
    assert padded["change"] == {"pad_to_max_length": False}
    assert plan(*job, "--per_device_train_batch_size", 32)["fits"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "change"), [("Standard_NC64as_T4_v3", {"sharding": "fsdp"}), ("Standard_ND96asr_v4", {})]
)
def test_a_setting_is_found_for_gpt_neo_1_3b(plan, tmp_path, size, change):
    transformers.GPTNeoConfig().save_pretrained(tmp_path)  # the defaults are this model's
    job = ["--model_name_or_path", tmp_path, "--vm_size", size]
    assert plan(*job)["change"] == change
    found = plan(*job, *flags(change))
    assert found["fits"]
    assert found["breakdown"]["weights"] == pytest.approx(4 * 1.316e9 / (4 if change else 1), rel=0.01)


@pytest.mark.parametrize("options", [{}, {"task": "pairs", "score_range": "1,5"}], ids=["ner", "pairs"])
@pytest.mark.parametrize("family", FAMILIES)
def test_with_a_config_alone_every_example_is_of_full_length(tiny_model, tmp_path, family, options):
    shutil.copy(f"{tiny_model(family)}/config.json", tmp_path)
    with planned_task(TrainConfig(model_name_or_path=tmp_path, max_length=24, **options), 1) as build_task:
        sizes = build_task(24).splits["train"].sizes
    assert len(sizes) >= 32
    assert set(sizes) == {48 if options else 24}


def test_without_a_tokenizer_a_word_counts_as_two_subwords(tmp_path, caplog):
    transformers.BertConfig().save_pretrained(tmp_path)
    config = TrainConfig(model_name_or_path=tmp_path, train_file=SAMPLE / "train.csv", holdout_fraction=0)
    with planned_task(config, 1) as build_task:
        sizes = build_task(None).splits["train"].sizes
    assert sizes.tolist() == [2 * len(words) for words in read_corpus(config.train_file)["tokens"]]
    assert "estimated from the counts of words" in caplog.text


@pytest.mark.slow
def test_a_poor_speedup_is_warned_of_and_the_advised_batch_size_raises_it(plan, tmp_path, capfd):
    transformers.BertConfig(vocab_size=28996).save_pretrained(tmp_path)
    header, *rows = (SAMPLE / "train.csv").read_text().splitlines(keepends=True)
    (tmp_path / "more.csv").write_text("".join([header, *rows * 4]))
    job = ["--model_name_or_path", tmp_path, "--train_file", tmp_path / "more.csv", "--vm_size"]
    assert plan(*job, "Standard_NC4as_T4_v3")["estimated_speedup"] is None
    job.append("Standard_NC64as_T4_v3")

    def speedup_and_advice(*more):
        assert main(["plan", *map(str, [*job, *more]), "--json"]) == 0
        out, err = capfd.readouterr()
        return json.loads(out)["estimated_speedup"], re.findall(r"By an estimate.* or --batch_size (\d+)", err)

    usual, [better] = speedup_and_advice()
    assert speedup_and_advice("--instance_count", 2)[0] < usual < 1
    assert speedup_and_advice("--ddp_comm_hook", "fp16")[0] > usual
    speedup, advice = speedup_and_advice("--batch_size", better)
    assert 2.5 <= speedup < 4
    assert not advice
    job[job.index("--train_file") + 1] = SAMPLE / "train.csv"  # no batch is larger than its data
    assert speedup_and_advice("--batch_size", 400) == (speedup_and_advice("--batch_size", 4096)[0], [])


def test_without_data_the_estimate_is_called_a_best_case(tiny_model, capfd):
    assert main(["plan", "--model_name_or_path", str(tiny_model()), "--gpus", "2", "--gpu_memory", "16"]) == 0
    assert "Estimated speed: at most" in capfd.readouterr().out


def test_a_plan_refuses_the_compression_that_training_would(tiny_model, capfd):
    job = ["--model_name_or_path", str(tiny_model()), "--gpus", "2", "--gpu_memory", "16", "--sharding", "fsdp"]
    assert main(["plan", *job, "--ddp_comm_hook", "fp16"]) == 2
    assert "Drop one" in capfd.readouterr().err


def test_a_model_that_cannot_be_packed_is_forecast_as_padded(options, tiny_model, caplog):
    options |= {"model_name_or_path": tiny_model("deberta-v2")}
    assert forecast_for(options) == forecast_for(options | {"packing": False})
    assert "rough" not in caplog.text


def test_a_run_that_fits_with_no_setting_is_told_to_use_larger_gpus(plan, tiny_model):
    found = plan("--model_name_or_path", tiny_model(), "--gpu_memory", 0.1)
    assert (found["fits"], found["change"]) == (False, {})
    assert "larger GPUs" in found["advice"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "--vm_size SIZE"), (["--vm_size", "Standard_NC64as_T4"], "Did you mean Standard_NC64as_T4_v3?")],
)
def test_unknown_hardware_is_refused(capfd, arguments, message):
    assert main(["plan", *arguments]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.slow
def test_train_takes_its_budget_from_the_free_memory(options, monkeypatch, caplog):
    caplog.set_level("INFO", "ner_trainer")
    options |= PLAIN_SGD
    roomy = forecast_for(options).breakdown
    monkeypatch.setattr(engine_run, "free_memory", lambda *_: roomy.total - roomy.activations // 2)
    result = train_on(1, options)
    budget = int(caplog.text.split("up to ")[1].split()[0])
    assert 50 < budget < forecast_for(options).heaviest.slots * 0.6
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


def test_train_refuses_a_model_whose_fixed_part_cannot_fit(options, monkeypatch):
    monkeypatch.setattr(engine_run, "free_memory", lambda *_: 100_000)
    monkeypatch.delattr("ner_trainer.tasks.ner.tag_model.load_weights")
    with pytest.raises(InputError, match="before it sees any data"):
        train_on(1, options)


@pytest.mark.slow
def test_the_gpu_forecast_is_within_a_tenth_of_fake_cuda_tensors():
    require(shutil.which("c++"), "a C++ compiler")
    if torch.version.cuda:
        pytest.skip("needs a CPU build of torch")
    command = [sys.executable, ROOT / "benchmarks" / "gpu_memory.py", "--json", "--precisions", "fp16"]
    rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert len(rows) == 8
    for family, [cell] in rows.items():
        assert cell["forecast"] == pytest.approx(cell["reference"], rel=0.1), family


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_dry_run_for_a_gpu_also_with_checkpointing(plan, tiny_model, family):
    job = ["--model_name_or_path", tiny_model(family), "--gpu_memory", 16]
    plain, checkpointed = (plan(*job, "--gradient_checkpointing", on)["breakdown"] for on in (False, True))
    assert plain["activations"] / 4 < checkpointed["activations"] < plain["activations"]


@pytest.mark.slow
def test_zero3_must_hold_the_whole_model_for_a_moment(plan, tmp_path):
    shape = {"num_hidden_layers": 16, "hidden_size": 1872, "intermediate_size": 7488, "vocab_size": 16_000}
    transformers.BertConfig(**shape).save_pretrained(tmp_path)  # 704 million weights: 1.3 GiB in fp16
    job = ["--model_name_or_path", tmp_path, "--max_length", 8, "--sharding", "zero3", "--gpus", 64]
    found = plan(*job, "--gpu_memory", 4)
    assert found["fits"]
    assert found["peak_bytes"] - found["breakdown"]["runtime"] == pytest.approx(2 * 704e6, rel=0.01)
    assert found["breakdown"]["loading"] > 0
    config = TrainConfig(model_name_or_path=tmp_path, max_length=8)
    small = Hardware("cuda", int(1.2e9), "fp16", 64, "zero3", started=True)  # enough for the steps
    with planned_task(config, 64) as build_task:
        assert not Forecaster(build_task(8), config, small).best().fits


@pytest.mark.slow
def test_only_autocast_keeps_a_second_copy_of_the_weights(plan, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)  # 85 million weights in its layers
    job = ["--model_name_or_path", tmp_path, "--max_length", 8, "--gpus", 32, "--gpu_memory", 16]
    cast, half = (plan(*job, "--sharding", mode)["breakdown"]["activations"] for mode in ("fsdp", "zero2"))
    assert half < 2 * 85e6 < cast


def move_a_private_module():
    assert "ner_trainer.engine.fake_tensors" not in sys.modules
    del torch.utils._python_dispatch.TorchDispatchMode


def test_a_failed_dry_run_gives_one_warning_and_training_goes_on(options):
    options |= PLAIN_SGD
    with Ranks(1, train_with, options, move_a_private_module) as ranks:
        [result] = ranks.outcomes()
        assert ranks.log().count("WARNING: The dry run failed (cannot import name") == 1
    assert_same_training(result.model_dir, reference_weights(options), options["model_name_or_path"])


PLAN_AND_FORK = """
import multiprocessing, sys, torch
from ner_trainer.cli import main

assert main(sys.argv[1:]) == 0
child = multiprocessing.get_context("fork").Process(target=lambda: torch.ones((), requires_grad=True).backward())
child.start()
child.join()
sys.exit(child.exitcode)
"""


@pytest.mark.skipif(not torch.version.cuda or torch.cuda.device_count() > 0, reason="needs a CUDA build and no GPU")
def test_a_process_that_has_planned_can_still_fork_one_that_trains(tiny_model):
    arguments = ["plan", "--model_name_or_path", tiny_model(), "--gpu_memory", "16"]
    subprocess.run([sys.executable, "-c", PLAN_AND_FORK, *arguments], check=True)


@pytest.mark.parametrize(("rows", "scratch"), [(1000, 0), (1431, 8 * 1431 * 1024), (100_000, 132 * 2**20)])
def test_a_gpu_needs_scratch_memory_to_sum_many_rows(rows, scratch):
    """An H100 took 11.5 MiB to sum 1,431 rows of 1,024."""
    from ner_trainer.engine.fake_tensors import LiveBytes  # another test needs this module to start without it

    gradient = torch.empty(rows, 1024, dtype=torch.bfloat16, device="meta")
    with LiveBytes([gradient], on_gpu=True) as live:
        total = gradient.sum([0])
    assert live.peak == total.nbytes + scratch

"""What torch and NCCL have kernels for. The lists of architectures are those of real wheels."""

import mmap
import re
import struct
from pathlib import Path

import pytest
import torch
from torch.backends import cuda

from ner_trainer import InputError, Tagger
from ner_trainer.engine import distributed
from ner_trainer.engine.distributed import choose_backend
from ner_trainer.runtime import devices
from ner_trainer.runtime.devices import without_cudnn_attention
from ner_trainer.runtime.platform import build_for, has_kernels, nccl_has_kernels
from ner_trainer.tasks.ner import model
from tests.support.ranks import outcomes_on, own_rank, train_on, train_with

CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("architectures", "served", "unserved"),
    [
        (CUDA_12, [5.2, 6.1, 7.5, 8.9, 9.0], [3.7, 10.0, 12.0]),
        (CUDA_13, [7.5, 8.9, 10.3, 12.1, 13.0], [5.2, 7.0]),
        (["sm_90a", "sm_100a"], [9.0, 10.0], [10.3]),
    ],
)
def test_code_serves_its_own_generation_and_ptx_all_later_ones(architectures, served, unserved):
    assert [capability for capability in served + unserved if has_kernels(architectures, capability)] == served


@pytest.fixture
def m60(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    answers = {"is_available": True, "current_device": 0, "set_device": None, "get_arch_list": CUDA_13}
    for name, answer in (answers | {"get_device_capability": (5, 2), "get_device_name": "Tesla M60"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def test_a_torch_without_kernels_is_refused_with_the_build_that_has_them(options, m60):
    with pytest.raises(InputError, match=r"no kernels for the Tesla M60.*pip install .*cu126 torch==2\.7\.0\+cu126"):
        train_on(1, options)


@pytest.mark.parametrize(("version", "serves"), [((2, 26, 2), True), ((2, 27, 7), True), ((2, 28, 3), False)])
def test_nccl_serves_an_m60_only_before_2_28(m60, monkeypatch, version, serves):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: version)
    assert (devices.nccl_obstacle(GPU) is None) == serves
    assert nccl_has_kernels(version, 6.0)


def test_one_rank_without_nccl_takes_all_to_gloo(caplog):
    assert choose_backend("auto", [None, None], on_gpu=True) == "nccl"
    assert choose_backend("gloo", [None, None], on_gpu=True) == "gloo"
    assert not caplog.text
    assert choose_backend("auto", [None, "no kernels"], on_gpu=True) == "gloo"
    assert "NCCL cannot serve rank 1: no kernels" in caplog.text
    with pytest.raises(InputError, match="Drop --ddp_backend"):
        choose_backend("nccl", [None, "no kernels"], on_gpu=True)


def backend_if_only_rank_0_could_use_nccl(options):
    distributed.nccl_obstacle = lambda device: "no kernels" if own_rank() else None
    train_with(options)
    return torch.distributed.get_backend()


@pytest.mark.distributed
def test_real_ranks_all_use_gloo_if_one_lacks_nccl(options):
    assert outcomes_on(2, backend_if_only_rank_0_could_use_nccl, options) == ["gloo", "gloo"]


@pytest.mark.parametrize("callers", [True, False])
def test_training_and_tagging_run_without_cudnn_attention_and_leave_the_setting(options, monkeypatch, callers):
    seen, read_slots = set(), model.read_slots

    def watched(network, inputs, slots):
        if type(inputs["input_ids"]) is torch.Tensor:  # not the forecast
            seen.add(cuda.cudnn_sdp_enabled())
        return read_slots(network, inputs, slots)

    monkeypatch.setattr(model, "read_slots", watched)
    with torch.nn.attention.sdpa_kernel([torch.nn.attention.SDPBackend.MATH]):
        cuda.enable_cudnn_sdp(callers)
        Tagger.from_pretrained(train_on(1, options | {"max_train_steps": 1}).model_dir)("Ada left.")
        assert (seen, cuda.cudnn_sdp_enabled()) == ({False}, callers)


@pytest.mark.floors
def test_the_last_thread_to_leave_restores_cudnn_attention():
    first, second = without_cudnn_attention(), without_cudnn_attention()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not cuda.cudnn_sdp_enabled()
    second.__exit__(None, None, None)
    assert cuda.cudnn_sdp_enabled()


def machine_code(library):
    """The architectures in a library's fat binaries: each entry has its size, and its architecture at byte 28."""
    found = set()
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for header in re.finditer(rb"\x50\xed\x55\xba\x01\x00\x10\x00", data):
            at = header.start() + 16
            end = at + struct.unpack_from("<Q", data, at - 8)[0]
            while at < end:
                kind, _, header_size, size, architecture = struct.unpack_from("<HHIQ12xI", data, at)
                found.add(f"{'sm' if kind == 2 else 'compute'}_{architecture}")
                at += header_size + size
    return sorted(found)


@pytest.mark.floors
@pytest.mark.skipif(torch.__version__ != "{0.version}+{0.cuda}".format(build_for(5.2)), reason="needs the M60's torch")
@pytest.mark.parametrize("library", ["torch/lib/libtorch_cuda.so", "nvidia/nccl/lib/libnccl.so.2"])
def test_the_wheels_of_an_m60_job_have_code_for_it(library):
    architectures = machine_code(Path(torch.__file__).parents[1] / library)
    assert has_kernels(architectures, 5.2)
    assert not has_kernels(architectures, 3.7)

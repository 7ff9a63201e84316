"""Let a CPU build of torch run forward and backward on fake CUDA tensors, under CUDA's own autocast and dropout.

This changes the whole process, and needs Linux and a C++ compiler.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

LIBRARY = "fake_cuda.so"
# A device that does nothing, and enough of an accelerator for autograd.
SOURCE = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>)
namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}
"""
kernels = torch.library.Library("aten", "IMPL")


def pretend_to_have_a_gpu():
    """The library must be loaded before torch, so this runs the script again under it."""
    if LIBRARY not in os.environ.get("LD_PRELOAD", ""):
        home = Path(torch.__file__).parent
        with tempfile.TemporaryDirectory() as folder:
            compiler = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", "-o", f"{folder}/{LIBRARY}"]
            linker = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*compiler, "-x", "c++", "-", *linker], input=SOURCE, text=True, check=True)
            sys.exit(
                subprocess.call([sys.executable, *sys.argv], env=os.environ | {"LD_PRELOAD": f"{folder}/{LIBRARY}"})
            )
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.cuda.is_bf16_supported = lambda: True
    torch.cuda._lazy_init = lambda: None
    torch.autograd.set_multithreading_enabled(False)
    kernels.impl("scaled_dot_product_attention", attention, "AutogradCUDA")


def attention(query, key, value, mask=None, dropout=0.0, is_causal=False, *, scale=None, **_):
    """A CPU build cannot choose among CUDA's kernels. With a mask, these two are all that it could choose."""
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))
        if mask.stride(-1) != 1:
            with torch.autocast("cuda", enabled=False):
                return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, scale=scale)[
                    0
                ]
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(query, key, value, mask, True, dropout, is_causal, scale=scale)[0]

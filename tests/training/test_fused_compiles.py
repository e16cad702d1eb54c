"""Triton's interpreter runs code that its compiler refuses, and the compiler needs no GPU.

A process has only one of the two, so the test runs this file as a program.
"""

import json
import os
import subprocess
import sys

import pytest

triton = pytest.importorskip("triton")

CAPABILITY = 80
"""The oldest with bfloat16."""
SHARED_MEMORY = 48 * 1024
"""What every card gives a block."""
ARGUMENTS = ["*i64", "i32", "*bf16", "*fp32", "*bf16", "*fp32", "*fp32", "*fp32"]


def distinct_launches():
    import torch

    from archferry.networks.fused.run import _Program
    from archferry.networks.fused.steps import Wanted
    from archferry.spaces.architecture import Architecture

    architecture = Architecture.parse("darts-v2")
    backbone = architecture.backbone(architecture.size("cifar", 3, 64), 3)
    x, wanted = torch.empty(2, 3, 8, 8), Wanted(input=False, gates=False, weights=True)
    program = _Program(backbone, x, None, False, wanted, torch.bfloat16)
    launches = program.forward + program.backward
    return {(launch.kernel, json.dumps(launch.options)) for launch in launches}


def shared_memory(name, options):
    from triton.backends.compiler import GPUTarget

    from archferry.networks.fused import kernels

    kernel, constants = getattr(kernels, name), json.loads(options)
    options = {key: constants.pop(key) for key in ("num_warps", "num_stages")}
    types = dict(zip(kernel.arg_names, ARGUMENTS + ["constexpr"] * len(constants), strict=True))
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(ARGUMENTS) if "*" in kind}
    source = triton.compiler.ASTSource(kernel, types, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", CAPABILITY, 32), options).metadata.shared


def test_every_kernel_compiles_and_fits_any_card(tmp_path):
    from archferry.networks.fused.launches import TILINGS

    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, __file__], env=environment)
    names, sizes = zip(*json.loads(printed), strict=True)
    assert set(names) == set(TILINGS)
    assert max(sizes) <= SHARED_MEMORY


if __name__ == "__main__":
    print(json.dumps([(launch[0], shared_memory(*launch)) for launch in distinct_launches()]))

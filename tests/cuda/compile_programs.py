"""Compiles the Triton programs to machine code for a capability, with no GPU, and prints the shared memory of each."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ragcache.fusion.cuda import programs
from ragcache.fusion.cuda.kernels import tiling

TYPES = {"positions": "*i64", "log_totals": "*fp32", "received": "*fp32", "scale": "fp32"}
TYPES |= dict.fromkeys(["queries", "keys", "values", "output"], "*bf16")

major, minor = map(int, sys.argv[1:])
constants = {"GROUP": 4, "DIM": 128, **tiling(torch.bfloat16, (major, minor))}
options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
for program in (programs.attend, programs.receive):
    names = program.arg_names
    signature = {name: "constexpr" if name in constants else TYPES.get(name, "i32") for name in names}
    varying = {"positions", "rows", "length", "scale", *constants}
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(names) if name not in varying}
    source = ASTSource(program, signature, constants, aligned)
    print(triton.compile(source, GPUTarget("cuda", 10 * major + minor, 32), options).metadata.shared)

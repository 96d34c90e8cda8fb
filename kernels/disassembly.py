"""Build a kernel for a GPU that need not be present, and read what the compiler made of it.

The tests and the benchmarks use this. It lies outside the package, and so outside the wheel.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sphere_knn.triton_launch import Variant

_QUERY_TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
_POINTER_TYPES = {"halves": "*fp16", "references": "*fp16", "ks": "*i64", "found_indices": "*i32"}
# The sm_80 build must also fit the consumer cards of its family.
_SHARED_BYTES = {90: 227 * 1024, 100: 227 * 1024}
_SMALLEST_SHARED_BYTES = 99 * 1024


@dataclass(frozen=True)
class Binary:
    name: str
    capability: int
    sass: str
    registers: int
    stack_bytes: int
    shared_bytes: int

    @property
    def faults(self) -> list[str]:
        """Why this binary must not ship; empty if it may."""
        limit = _SHARED_BYTES.get(self.capability, _SMALLEST_SHARED_BYTES)
        checks = {
            "the product is gone or of the wrong kind": not self._has_product(),
            "registers spill": self.stack_bytes > 0 or re.search(r"\b(STL|LDL)\b", self.sass),
            "shared memory exceeds the card's": self.shared_bytes > limit,
        }
        return [fault for fault, found in checks.items() if found]

    def _has_product(self) -> bool:
        if self.name == "prepare_kernel":  # true float32, so no tensor cores
            return "FFMA" in self.sass and not re.search(r"HG?MMA", self.sass)
        if self.capability == 90:  # where ptxas drops a dot, it leaves dummies that read URZ
            return bool(re.search(r"HGMMA\S*\.F32", self.sass)) and "gdesc[URZ]" not in self.sass
        return ("UTCHMMA" if self.capability // 10 == 10 else "HMMA") in self.sass


def build(variant: Variant, capability: int) -> Any:
    """Compile for a compute capability, with the types and alignments of a real launch."""
    signature, aligned = {}, {}
    for position, parameter in enumerate(variant.kernel.params):
        name = parameter.name
        if parameter.is_constexpr:
            signature[name] = "constexpr"
            continue
        if parameter.do_not_specialize or name == "dim":
            signature[name] = "i32"
        elif name == "queries":
            signature[name] = _QUERY_TYPES[variant.dtype]
        else:
            signature[name] = _POINTER_TYPES.get(name, "*fp32")
        if not parameter.do_not_specialize:
            aligned[(position,)] = [["tt.divisibility", 16]]
    return triton.compile(
        ASTSource(variant.kernel, signature, variant.constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options=variant.options,
    )


def disassemble(compiled: Any) -> Binary:
    """Read a kernel that `build` or a launch has compiled."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    metadata = compiled.metadata
    return Binary(
        metadata.name, metadata.target.arch, listing, int(registers), int(stack), metadata.shared
    )

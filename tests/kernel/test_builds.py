"""Ahead-of-time builds: what the interpreter cannot see, checked without a GPU."""

from dataclasses import replace

import pytest

pytest.importorskip("triton")

from disassembly import Binary, build, disassemble
from sphere_knn.triton_launch import shipped_variants


@pytest.mark.parametrize(
    ("capability", "variant"),
    [
        pytest.param(capability, variant, id=f"sm_{capability}-{variant.kind}-{variant.dtype}")
        for capability in (80, 90, 100)
        for variant in shipped_variants(capability)
    ],
)
def test_shipped_binary_keeps_its_product_and_does_not_spill(capability, variant):
    binary = disassemble(build(variant, capability))
    assert binary.faults == []
    assert "LDGSTS" in binary.sass  # loads are asynchronous, so the alignment was understood


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"sass": "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ"}, "the product is gone"),
        ({"capability": 80}, "the product is gone"),
        ({"stack_bytes": 8}, "registers spill"),
        ({"shared_bytes": 2**18}, "shared memory exceeds the card's"),
    ],
)
def test_faults_are_recognised(change, fault):
    sound = Binary("score_kernel", 90, "HGMMA.64x128x16.F32 R24, gdesc[UR4], R24", 100, 0, 2**16)
    assert sound.faults == []
    assert [fault in found for found in replace(sound, **change).faults] == [True]

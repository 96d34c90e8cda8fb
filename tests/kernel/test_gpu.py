"""What only a real GPU can show."""

import pytest
import torch

from sphere_knn import DensityIndex, reference

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:The Triton kernel"),
]


def test_launched_binaries_are_sound(clusters, monkeypatch):
    from disassembly import disassemble
    from sphere_knn.triton_launch import TILES, Variant

    launched, launch = {}, Variant.launch

    def record(variant, *arguments):
        launched.setdefault(variant, set()).add(launch(variant, *arguments))

    monkeypatch.setattr(Variant, "launch", record)
    for count, k, dim in [(1, 1, 768), (300, 30, 100)]:
        queries, references = clusters(count, [50, 128, 500], dim)
        DensityIndex(references, k).to("cuda").score(queries.cuda())
    assert {variant.kind for variant in launched} == set(TILES)
    for (compiled,) in launched.values():  # one binary each: the one that the self-check ran
        assert disassemble(compiled).faults == []


def test_dense_input_past_two_to_the_31_elements_in_bounded_memory(clusters):
    queries, references = clusters(1000, [128] * 4, 768)
    queries = queries.half()
    many, index = queries.cuda().repeat(2900, 1), DensityIndex(references).to("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    scores = index.score(many).view(-1, 1000, 4)
    assert torch.cuda.max_memory_allocated() - before < 2**29
    assert (scores == scores[0]).all()
    case = (queries, references, 10, "tangent", "slof", reference.SQUARED_ERROR["accurate"])
    assert reference.admits(scores[-1].cpu(), *case).all()


@pytest.mark.parametrize("mode", ["accurate", "fast"])
def test_large_group_under_inductor(clusters, mode):
    queries, (group,) = clusters(64, [100_000], 128)
    index = DensityIndex([group.cuda()], 10)
    score = torch.compile(lambda rows: index.score(rows, "knn", mode=mode) ** 2, fullgraph=True)
    expected = reference.distances(queries, group).kthvalue(10).values ** 2
    found = score(queries.cuda())[:, 0].cpu()
    assert (found - expected).abs().max() < reference.SQUARED_ERROR[mode]

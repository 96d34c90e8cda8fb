"""The examples of docs/python.md, on the tiny models."""

import re
from pathlib import Path

import pytest
import torch

from lightning_clip import ClipEncoder


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_examples_of_the_python_page(tiny_clip, tiny_blip, capsys):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text("utf-8")
    Path("demo.yaml").write_text(
        f"extends: demo.yaml\nmodel: {{name: '{tiny_clip}'}}\ndata: {{max_per_group: 8}}"
    )
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    code = code.replace('"ViT-B-32"', repr(tiny_clip))
    made = {}
    exec(code.replace("from_pretrained()", f"from_pretrained({tiny_blip!r})"), made)

    assert made["mine"].classes == made["data"].classes == ["circle", "triangle"]
    assert made["data"].table["key"].tolist() == made["table"]["key"].tolist()
    torch.testing.assert_close(made["vectors"], made["embeddings"], atol=0.02, rtol=0)
    assert 0 <= made["figures"]["worst_group"] <= made["figures"]["mean"]
    trained, loaded = made["encoder"], ClipEncoder.from_pretrained(tiny_clip)
    assert not any(map(torch.equal, trained.parameters(), loaded.parameters()))
    assert [type(caption) for caption in made["captions"]] == [str] * 4
    assert made["scores"].shape == (len(made["table"]), 2)

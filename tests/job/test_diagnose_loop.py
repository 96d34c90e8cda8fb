"""From diagnose to the config that it writes, with real images and a tiny model."""

import html
import json
import re
import shlex
from pathlib import Path

from lightning_clip.report import canvas, tracking
from lightning_clip.studies.diagnose import command


def test_the_shown_command_repeats_the_trial_from_another_folder(cli, pets, tmp_path, monkeypatch):
    sent, trials, write = [], [], command.write_files
    monkeypatch.setattr(tracking, "send", lambda config, *entries: sent.extend(entries))
    monkeypatch.setattr(command, "write_files", lambda *a: trials.append(a[0]) or write(*a))
    monkeypatch.setitem(canvas.STYLE, "savefig.dpi", 30)
    output = "it's $(a) <b>"
    words = ("--config", "pets.yaml", "--output_dir", output, "--diagnose.method", "dat")
    done = cli("diagnose", *words, "--task.phrases", "{cat: 'null', dog: 'a: #b'}")
    assert done.error is None
    page = Path(output, "diagnose/diagnose.html").read_text(encoding="utf-8")
    assert "image/jpeg" in page
    assert "(a) <b>" not in page
    (entry,) = sent
    shared = [*entry.plots.values(), *entry.artifacts["diagnose"]]
    assert {path.suffix for path in shared} == {".png", ".json"}
    assert not any(re.search(rb"test\.\d+\.png", path.read_bytes()) for path in shared)

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    (line,) = set(re.findall('<pre class="command">python -m lightning_clip (.*)</pre>', page))
    line = html.unescape(line)
    assert cli(*shlex.split(line)).error is None
    methods = json.loads(Path("runs/fix/metrics.json").read_text())["methods"]
    assert list(methods) == ["dat", "label_free", "balanced"]
    for name, result in methods.items():
        assert result["confusion"] == trials[0].metrics["methods"][name]["confusion"]

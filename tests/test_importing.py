"""In a process of its own, since the other tests import the extras for real."""

import subprocess
import sys

SCRIPT = """
import builtins, sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
import lightning_clip
from lightning_clip.utils.importing import EXTRAS, import_quickly

real_import = builtins.__import__
with ThreadPoolExecutor(2) as threads:  # as a server's first two requests would
    assert all(threads.map(partial(getattr, lightning_clip), ["predict", "classify"]))
open_clip = import_quickly("open_clip")
import lightning, torch

class Doubler(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(2.0))
    def forward(self, x):
        return self.factor * x
    def test_step(self, x):
        self.log("mean", self(x).mean())

trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
assert trainer.predict(Doubler(), [[torch.ones(1)]]) == [2]
assert not set().union(*EXTRAS.values()) & set(sys.modules), "an extra was imported"
assert builtins.__import__ is real_import
assert torch.compiler.disable.__module__ == "torch.compiler"

# What was postponed still works: timm towers, logging, and Lightning's test for compiled modules.
tower = open_clip.timm_model.TimmModel("test_vit", embed_dim=8, image_size=160, proj="mlp")
assert tower.eval()(torch.ones(1, 3, 160, 160)).shape == (1, 8)
compiled = torch.compile(Doubler(), backend="eager")
assert trainer.test(compiled, [[torch.ones(1)]], verbose=False) == [{"mean": 2}]
"""


def test_extras_load_on_first_use_and_not_before():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

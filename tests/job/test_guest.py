"""A library call does not depend on the state of the caller's process, and does not change it."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import torch

import lightning_clip
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.utils.guest import as_guest

SNAPSHOTS = """
import atexit, builtins, gc, logging, multiprocessing, os, random, signal, sys, threading, warnings
from pathlib import Path
import matplotlib, numpy as np, torch, tqdm
unused = random.getstate()
from lightning_clip import Classifier, ClipEncoder, Predictor, ShardDataModule, UserError
from lightning_clip import classify, classify_embeddings, embed, fit, predict
from lightning_clip.utils.guest import as_guest

assert random.getstate() == unused, "the first use of a call drew a random number"
import open_clip  # through timm it imports wandb, which wraps the streams as it loads
logging.basicConfig(level=logging.INFO)  # which turns the progress bars on
loggers = [logging.root, *map(logging.getLogger, ["lightning_clip", "lightning.pytorch", "wandb"])]

def snapshot():
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    products = [torch.backends.cuda.matmul, cudnn, cudnn.conv, mkldnn.matmul, mkldnn.conv]
    return {
        "torch's RNG": torch.get_rng_state().tolist(),
        "NumPy's RNG": (np.random.get_state()[1].tolist(), np.random.get_state()[2:]),
        "Python's RNG": random.getstate(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "hooks": (sys.exit, sys.excepthook, sys.unraisablehook, builtins.__import__),
        "streams": [(stream, stream.write) for stream in (sys.stdout, sys.stderr)],
        "threads": threading.enumerate(),
        "children": "".join(f.read_text() for f in Path("/proc/self/task").glob("*/children")),
        "environment": dict(os.environ),
        "folders": (os.getcwd(), list(sys.path)),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "logging": [(one.level, list(one.handlers), one.propagate) for one in loggers],
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "products": [product.fp32_precision for product in products],
        "torch": (
            torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads(),
            torch.is_grad_enabled(), torch.get_float32_matmul_precision(), cudnn.benchmark,
            torch.are_deterministic_algorithms_enabled(),
        ),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
    }

def unchanged(call, *arguments, **options):
    before, result = snapshot(), call(*arguments, **options)
    changed = {k: (before[k], now) for k, now in snapshot().items() if now != before[k]}
    assert not changed, f"{call.__name__} changed {list(changed)}: {changed!s:.3000}"
    return result

@as_guest()
def show_a_librarys_bar():
    list(tqdm.tqdm(range(2)))

def fail():
    try:
        embed("pets.yaml", model=model)
    except UserError:
        return True

torch.set_float32_matmul_precision("medium")
torch.set_default_dtype(torch.float64)
model = {"name": sys.argv[1]}
results = unchanged(predict, "pets.yaml", wandb={"mode": "offline"}, data={"num_workers": 1})
assert len(list(Path("out/wandb").glob("offline-run-*"))) == 1
_, embeddings = unchanged(embed, "pets", model=model, cache_dir="other")
fitted = unchanged(fit, "balanced", embeddings, np.arange(48) % 2, config="pets.yaml")
unchanged(fitted.save, "saved")
unchanged(classify_embeddings, unchanged(Classifier.load, "saved"), embeddings)
unchanged(classify, fitted, "pets")
unchanged(unchanged(Predictor.load, "saved").__call__, ["pets/test.0.png"] * 3)
unchanged(ClipEncoder.from_pretrained, sys.argv[1])
unchanged(ShardDataModule, "pets", np.array, cache_dir="third")
unchanged(show_a_librarys_bar)
assert unchanged(fail)
"""


def test_every_public_call_leaves_the_process_as_it_was(pets, tiny_clip, start):
    # Lightning draws from this seed again whenever a Trainer starts.
    script = start("-c", SNAPSHOTS, tiny_clip, PL_GLOBAL_SEED="1")
    output, _ = script.communicate(timeout=300)
    assert script.returncode == 0, output


@contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


CALLERS = {
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "float64": partial(setting, torch.set_default_dtype, torch.float64, torch.float32),
    "default device": partial(setting, torch.set_default_device, "meta", None),
    "inference mode": torch.inference_mode,
}


def test_the_callers_torch_settings_reach_neither_results_nor_the_cache(pets, tiny_clip):
    def results(cache_dir):
        options = {"cache_dir": cache_dir, "trainer": {"precision": "32-true"}}
        _, embeddings = lightning_clip.embed("pets", model={"name": tiny_clip}, **options)
        found = [embeddings]
        for method in ("balanced", "linear_probe"):
            labels = np.arange(48) % 2
            fitted = lightning_clip.fit(method, embeddings, labels, config="pets.yaml", **options)
            found.append(lightning_clip.classify_embeddings(fitted, embeddings).iloc[:, 1:])
        found.append(lightning_clip.classify(fitted, "pets", **options).iloc[:, 2:])
        return [np.asarray(part) for part in found]

    expected = results("plain")
    for name, caller in CALLERS.items():
        with caller():
            inside = results(name)
        for found in (inside, results(name)) if name == "autocast" else (inside,):
            for one, other in zip(found, expected, strict=True):
                np.testing.assert_array_equal(one, other, err_msg=name, strict=True)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_model_runs_without_tf32_or_bf16_products(pets, tiny_clip, monkeypatch, precision):
    backends, forward, seen = torch.backends, ClipEncoder.forward, set()
    products = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)

    def spy(self, pixels):
        seen.update([torch.get_float32_matmul_precision(), *(p.fp32_precision for p in products)])
        return forward(self, pixels)

    monkeypatch.setattr(ClipEncoder, "forward", spy)
    with setting(torch.set_float32_matmul_precision, precision, "highest"):
        lightning_clip.embed("pets/test.0.png", model={"name": tiny_clip})
        assert torch.get_float32_matmul_precision() == precision
    assert seen == {"highest", "ieee"}


def test_a_users_method_can_read_cudnns_older_switch():
    with as_guest():
        assert torch.backends.cudnn.allow_tf32  # torch.export reads it too


def test_calls_that_overlap_in_threads_restore_the_state_once():
    first_in, second_in, first_out = Event(), Event(), Event()

    def first():
        with as_guest():
            first_in.set()
            second_in.wait(10)
        first_out.set()

    def second():
        first_in.wait(10)
        with as_guest():
            second_in.set()
            first_out.wait(10)
            return torch.get_default_dtype()

    with CALLERS["float64"](), ThreadPoolExecutor(2) as threads:
        threads.submit(first)
        assert threads.submit(second).result() == torch.float32
        assert torch.get_default_dtype() == torch.float64


def test_the_callers_sigterm_handler_keeps_the_say(pets, monkeypatch):
    heard, forward = [], ClipEncoder.forward
    monkeypatch.setattr(
        ClipEncoder, "forward", lambda *a: signal.raise_signal(signal.SIGTERM) or forward(*a)
    )
    usual = signal.getsignal(signal.SIGTERM)
    with setting(partial(signal.signal, signal.SIGTERM), lambda *_: heard.append(1), usual):
        lightning_clip.predict("pets.yaml")
    assert len(heard) == 3  # batches
    assert Path("out/metrics.json").exists()

"""What gets imported, and when. In a process of its own, since other tests import everything."""

import subprocess
import sys

import pytest

from lightning_clip.utils.errors import UserError
from lightning_clip.utils.importing import optional

SCRIPT = """
import builtins, gc, logging, sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
import lightning_clip
from lightning_clip.cli.main import main
from lightning_clip.utils.console import quiet_lightning

with suppress(SystemExit):
    main(["predict", "--help"])
assert not {"torch", "pandas"} & set(sys.modules)

importers, real_import = set(), builtins.__import__
sys.addaudithook(lambda event, _: event == "import" and importers.add(builtins.__import__))
with quiet_lightning():
    with ThreadPoolExecutor(2) as threads:  # as a server's first two requests would
        assert all(threads.map(partial(getattr, lightning_clip), ["predict", "ClipEncoder"]))
    assert not logging.getLogger("lightning.pytorch.utilities.rank_zero").isEnabledFor(logging.INFO)
assert importers == {real_import}
assert gc.isenabled()
needless = {"open_clip", "timm", "sklearn", "wandb", "transformers.modeling_utils"}
assert not needless & set(sys.modules), needless & set(sys.modules)
gc.freeze()  # for a quick exit
"""


def test_libraries_are_imported_plainly_and_only_when_needed():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


MISTYPED = """
import sys
from lightning_clip.cli.main import main

try:
    main(["predict", "--data.root", ".", "--settings.dat.kk", "1"])
finally:
    print("lightning" in sys.modules)
"""


def test_a_mistyped_setting_is_refused_before_lightning_is_imported():
    done = subprocess.run([sys.executable, "-c", MISTYPED], capture_output=True, text=True)
    assert (done.stdout.strip(), "Did you mean 'k'?" in done.stderr) == ("False", True)


def test_a_missing_optional_library_is_one_line_with_the_install_command():
    assert optional("sys", "Anything", "nothing") is sys
    with pytest.raises(UserError, match=r"^Reading X needs .* Run: pip install x-reader$"):
        optional("no_such_x_reader", "Reading X", "x-reader")

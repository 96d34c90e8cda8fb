"""Which methods a run gets, and with which settings."""

import pytest


@pytest.mark.parametrize("command", ["predict", "diagnose", "download"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods", "[dta]"], "Did you mean 'dat'"),
        (["--settings.dat.lambda", "1"], "Did you mean 'lambda_'"),
        (["--settings.dat.k", "0"], "settings.dat.k"),
        (["--settings.blip_clip_image.vote", "loud"], "settings.blip_clip_image.vote"),
    ],
)
def test_a_mistake_is_one_line_before_any_model_loads(cli, command, flags, message):
    done = cli(command, "--data.root", ".", "--model.name", "no-such-model", *flags)
    assert message in done.error
    assert "\n" not in done.error

"""The weights that come with the package, and their cards."""

import json
import re

import pytest

import scatterzoo
from scatterzoo.core import weights
from scatterzoo.core.places import shipped_models
from tests.support import metrics_of

NAMES = ["energy-qm7", "inflection-english", "keyframes", "stn-mnist-rts"]


def test_the_set_and_its_size(command):
    assert list(shipped_models()) == NAMES
    assert sum(path.stat().st_size for path in shipped_models().values()) <= 8_000_000
    assert all(f"  {name} " in command("list") for name in NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_it_loads_by_name_and_holds_no_local_path(name):
    assert not scatterzoo.load(name).training
    assert not re.search(r'"/\w+/', json.dumps(weights.read(name).description))


@pytest.mark.parametrize("name", NAMES)
def test_evaluate_gives_the_cards_score(name, command, data_dir, tmp_path):
    card = shipped_models()[name].with_suffix(".md").read_text("utf-8")
    key, whole, decimals = re.search(r"^Score: `(\S+)` = (\d+)\.(\d+)", card, re.MULTILINE).groups()
    command("evaluate", f"weights={name}", f"data_dir={data_dir}", f"run_dir={tmp_path}")
    # Rounding differs between processors, which can move an example or two.
    slack = 2 * 10 ** -len(decimals)
    assert metrics_of(tmp_path)[key] == pytest.approx(
        float(f"{whole}.{decimals}"), abs=slack, rel=2e-3
    )

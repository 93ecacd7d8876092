import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from flowmodel.cli.claims import claims as command
from flowmodel.errors import InputError
from flowmodel.studies.claims import claims, recompute
from flowmodel.studies.claims.claim import gain, near

PAGE = (Path(__file__).parents[2] / "docs/accuracy.md").read_text(encoding="utf-8")
EXCEPTIONS = re.findall(r"^\| `([\w-]+)` \|.* \| ([\d.]+)% \|$", PAGE, re.MULTILINE)


@pytest.mark.parametrize("claim", claims(), ids=lambda claim: claim.id)
def test_each_figure_agrees_unless_the_manual_lists_it(claim):
    rows = recompute(claim)
    assert rows
    listed = [
        pytest.approx(float(figure), abs=0.05, rel=0.01) for name, figure in EXCEPTIONS if name == claim.id
    ]
    others = [row for row in rows if not row["agrees"]]
    assert [row["computed"] for row in others] == listed
    assert all(row["verdict"] == "same direction" and row["note"] for row in others)


@pytest.mark.parametrize(
    ("computed", "verdict"), [(45, "agrees"), (115, "same direction"), (5, "same direction"), (-5, "misses")]
)
def test_a_gain_agrees_only_near_the_published_one(computed, verdict):
    assert gain("", "up to 40", 40, 40, computed).verdict == verdict


def test_tolerances():
    assert near("", 100, 102, share=0.02).agrees
    assert not near("", 100, 102.1, share=0.02).agrees
    assert not near("", 38, 39.1, points=1).agrees
    assert not near("", 1024, 1025).agrees
    assert not near("", 1, float("nan"), share=1).agrees


def test_the_command_shows_published_beside_computed():
    (row,) = json.loads(CliRunner().invoke(command, ["nvl72", "--json"]).output)
    assert (row["published"], row["computed"], row["agrees"]) == ("130", pytest.approx(129.6), True)
    assert "| 130 | 129.6 |" in CliRunner().invoke(command, ["nvl72", "--markdown"]).output
    with pytest.raises(InputError, match="Did you mean hpn-pod"):
        claims(["hpn-pods"])

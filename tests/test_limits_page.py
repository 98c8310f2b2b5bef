"""docs/limits.md lists every limit, with the figures that the code has."""

import re

import pytest

from tests import limits

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")  # from its import

PAGE = limits.PAGE.read_text()


def test_the_page_is_up_to_date():
    assert limits.generated(PAGE) == PAGE, "run: python -m tests.limits"


def test_each_limit_in_the_code_has_a_row():
    assert limits.missing_from(PAGE) == set(), "CONTRIBUTING.md says how to add a limit"


def test_no_limit_on_the_page_is_typed_by_hand():
    cells = re.findall(r"^\| .+? \| (.+?) \|", PAGE, re.MULTILINE)
    assert cells
    assert [cell for cell in cells if re.search(r"\d", limits.FIGURE.sub("", cell))] == []


def test_a_changed_limit_and_a_lost_row_are_noticed(monkeypatch):
    monkeypatch.setattr("paceline.server.http.body.MAX_BODY_BYTES", 3 * 2**10)
    for figure in ("", "4 MiB"):
        row = limits.generated(f"| Size | {figure}<!--MAX_BODY_BYTES--> | 413 |")
        assert row == "| Size | 3 KiB<!--MAX_BODY_BYTES--> | 413 |"
    without = PAGE.replace("<!--MAX_BODY_BYTES-->", "")
    lost = limits.missing_from(without) - limits.missing_from(PAGE)
    assert lost == {"paceline.server.http.body.MAX_BODY_BYTES"}

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from paceline.cli.main import main

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    out: str
    error: str | None

    def line(self, start):
        """The words after `start` on the one line that begins with it."""
        [found] = [line for line in self.out.splitlines() if line.startswith(start + " ")]
        return " ".join(found.removeprefix(start).split())


@pytest.fixture
def paceline(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder that has the examples, on an uncalibrated machine."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PACELINE_CACHE_DIR", str(tmp_path / "cache"))

    def run(command):
        monkeypatch.setattr(sys, "argv", ["paceline", *shlex.split(command)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Outcome(capsys.readouterr().out, ending.value.code or None)

    return run


@pytest.fixture
def simulated(paceline):
    """Runs `paceline simulate`, and gives its run file and what it printed."""

    def run(arguments):
        outcome = paceline(f"simulate {arguments} -o run.json")
        assert outcome.error is None
        return json.loads(Path("run.json").read_text()), outcome

    return run

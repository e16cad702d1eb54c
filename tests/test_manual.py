"""The quick examples of the manual run as they are written."""

import re
import shlex
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["searching", "transfer", "images", "results", "extending"])
def test_the_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / f"{page}.md").read_text(), re.S | re.M)
    names = {"__name__": "example"}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if not language else ():
            result = cli(*shlex.split(line)[1:])
            assert result.code == 0, result.err
    assert any(tmp_path.rglob("trials.parquet"))

"""Holds the list in docs/limits.md to what cpu_census.py finds."""

import fnmatch
import pathlib
import re
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.subprocess, pytest.mark.sweep]

SCRIPT = pathlib.Path(__file__).with_name("cpu_census.py")


def listed():
    """The names and patterns in the first column of the section's table."""
    page = (SCRIPT.parents[3] / "docs" / "limits.md").read_text()
    section = page.split("## Operators that run on the CPU\n")[1].split("\n## ")[0]
    return re.findall("`(.*?)`", " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE)))


@pytest.mark.timeout(1200)
def test_the_docs_list_the_operators_that_run_on_the_cpu():
    process = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    lines = process.stdout.splitlines()
    found = {name for line in lines for name in line.split()[1:]}
    matches = {pattern: fnmatch.filter(found, pattern) for pattern in listed()}
    assert found == {name for names in matches.values() for name in names}
    assert [pattern for pattern, names in matches.items() if not names] == []
    assert len(lines) <= 50

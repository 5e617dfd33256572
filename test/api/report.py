"""Lets one slow process run many checks, each of which a test then reports."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

FOLDER = Path(__file__).parent


def run_checks(checks, name, **facts):
    """In the program: writes each check's traceback, or None, to the report `name`."""
    for check in checks:
        print(check.__name__, flush=True)  # Shows where a program hung or died.
        try:
            facts[check.__name__] = check()
        except Exception:
            facts[check.__name__] = traceback.format_exc()
            traceback.print_exc()
    Path(os.environ["REPORTS"], f"{name}.report").write_text(json.dumps(facts))


def reports_of(program, folder, launcher=(), **variables):
    """In a test: runs the program, on the same back end, and returns all that it reported."""
    path = os.pathsep.join(filter(None, [str(FOLDER.parent), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, *launcher, str(FOLDER / program)],
        env={**os.environ, "PYTHONPATH": path, "REPORTS": str(folder), **variables},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return [json.loads(file.read_text()) for file in sorted(folder.glob("*.report"))]

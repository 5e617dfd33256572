"""scripts/sanitize-gpu, with a stand-in for compute-sanitizer."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "sanitize-gpu"
CLEAN, FINDING, CRASH = 0, 1, 139


@pytest.mark.parametrize(
    "outcomes", [[CLEAN], [FINDING], [CRASH, CRASH, CLEAN], [CRASH, FINDING], [CRASH] * 8]
)
def test_only_a_crash_is_repeated(outcomes, tmp_path):
    pending = tmp_path / "pending"
    pending.write_text("".join(f"{status}\n" for status in outcomes))
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(
        '#!/bin/sh\nread -r status < "$PENDING"; sed -i 1d "$PENDING"; exit "$status"\n'
    )
    tool.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PENDING": str(pending)}
    assert subprocess.run([SCRIPT], env=environment, check=False).returncode == outcomes[-1]
    assert pending.read_text() == ""

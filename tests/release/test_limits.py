"""The limits that docs/limits.md states."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_input_beyond_a_limit_is_refused_under_caps_on_memory_and_time(tmp_path):
    # Each thread reserves address space, which counts against the cap.
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"], "1")
    run = subprocess.run(
        [sys.executable, "-m", "release.oversized", tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | threads | {"ARROW_DEFAULT_MEMORY_POOL": "system"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert found["refusals"]
    assert {what: said for what, (said, wanted) in found["refusals"].items() if wanted not in said} == {}
    assert found["rows"] == 1_000_000

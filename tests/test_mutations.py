import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="caps its memory as Linux does")
@pytest.mark.thorough
def test_a_damaged_model_runs_or_raises_our_error():
    command = [sys.executable, "-m", "tests.mutations", "0", "400"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert printed == "0 of 400 mutants failed\n"

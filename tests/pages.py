"""Runs the examples of the manual, and the notebooks."""

import json
import os
import re
import shutil
from pathlib import Path

from helpers import run_python

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def assert_notebook_runs(path, folder):
    def kinds_of_output(path):
        cells = json.loads(path.read_text())["cells"]
        return [[output["output_type"] for output in cell.get("outputs", [])] for cell in cells]

    copy = Path(shutil.copy(path, folder))
    run_python(path.with_name("run.py"), copy, env={**os.environ, "QUICK": "1"})
    assert kinds_of_output(copy) == kinds_of_output(path)
    assert "image/png" in path.read_text()

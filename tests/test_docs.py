"""Every `python` block of the README and the manual runs: each page from the top, on its own.

`python -m tests.test_docs docs/noise.md` runs one page, and shows what it prints.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CACHE_RACE_FILTER = "ignore:Error reading persistent compilation cache"
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run(page):
    text, variables = page.read_text(encoding="utf-8"), {"__name__": "__page__"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block in BLOCK.finditer(text):
            above = "\n" * text.count("\n", 0, block.start(1))  # so tracebacks name the page's line
            exec(compile(above + block[1], str(page), "exec"), variables)


def main(pages):
    failures = 0
    for page in pages:
        try:
            run(page)
        except Exception:
            traceback.print_exc()
            failures += 1
    return failures


def test_every_block_runs():
    # One process, so that the pages share compilations.
    environment = {"MPLBACKEND": "agg", "PYTHONUTF8": "1"}
    done = subprocess.run(
        [sys.executable, "-W", "error", "-W", CACHE_RACE_FILTER, "-m", "tests.test_docs"],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\((docs/[\w-]+\.md)\)", PAGES[0].read_text(encoding="utf-8"))
    assert {ROOT / path for path in linked} == set(PAGES[1:])


if __name__ == "__main__":
    sys.exit(main([Path(name).resolve() for name in sys.argv[1:]] or PAGES))

"""Rewrite every table in docs/benchmarks: python -m benchmarks [speed|accuracy] [TOPIC...]"""

import re
import subprocess
import sys

from benchmarks.harness import ROOT

kinds = {"speed", "accuracy"} & set(sys.argv[1:]) or {"speed", "accuracy"}
topics = set(sys.argv[1:]) - kinds
failed = []
# The gaps follow from the other pages, so they come last, and always.
pages = sorted((ROOT / "docs" / "benchmarks").glob("*.md"), key=lambda page: (page.stem == "gaps", page))
for page in pages:
    for section in re.findall(r"<!-- (?!end)(\w+) -->", page.read_text(encoding="utf-8")):
        if (
            page.stem in (topics or {page.stem}) | {"gaps"}
            and ("speed" if section.startswith("speed") else "accuracy") in kinds
        ):
            print(f"\n{page.stem}: {section}", flush=True)
            if subprocess.call(
                [sys.executable, "-m", f"benchmarks.{page.stem}", section, "--publish"], cwd=ROOT
            ):
                failed.append(f"{page.stem} {section}")
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)

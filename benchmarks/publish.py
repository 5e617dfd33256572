"""Rewrites the tables of the README and the docs from what `python -m benchmarks --json` wrote."""

import argparse
import json
import re
import sys
from pathlib import Path

from benchmarks import correctness, report
from benchmarks.correctness import Figures

PAGES = ("README.md", "docs/performance.md")
_BLOCK = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def rewritten(page: str, figures: Figures) -> str:
    """A table that lacks a figure stays as it is, so that no table mixes two runs."""
    tables = report.tables(figures)

    def replace(block: re.Match[str]) -> str:
        table = tables[block[2]]
        if table.missing:
            print(f"Kept the old table of {block[2]}: {table.missing[0]} is not in the figures.")
            return block[0]
        return f"{block[1]}\n{table.markdown()}\n\n{block[3]}"

    return _BLOCK.sub(replace, page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("json", type=Path, nargs="+", help="the parts of a run, on one kind of GPU")
    figures = report.merged([json.loads(file.read_text()) for file in parser.parse_args().json])
    if failed := correctness.failures(figures).keys() - correctness.EXPECTED_FAILURES.keys():
        sys.exit(f"Nothing is published, since these have failed: {', '.join(sorted(failed))}")
    for name in PAGES:
        page = Path(__file__).parent.parent / name
        page.write_text(rewritten(page.read_text(), figures))


if __name__ == "__main__":
    main()

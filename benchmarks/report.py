"""Runs the benchmarks, and writes their tables and chart into the docs.

Each part runs in a process of its own: first those that time nothing, two at once, and then the
others alone. Results stay in build/bench, so that `--only` can measure some parts again.
"""

from __future__ import annotations

import argparse
import importlib
import json
import re
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

from results import HEADER, Result, Table, markdown
from summary import summary

ROOT = Path(__file__).parent.parent
KEPT = ROOT / "build" / "bench"

SPEED = (
    "attention",
    "packing",
    "speech",
    "recurrent",
    "streaming",
    "torch_tagger",
    "training",
    "ctc_crf",
    "movement",
)
ON_TEXTS = ("embedding", "serving", "soak")
UNTIMED = ("encoder_accuracy", "soak", "encoder_memory", "accuracy", "training_memory")
TWO_AT_ONCE = ("packed_files", "architectures_packed", *UNTIMED)
TIMED = (
    "embedding",
    "serving",
    "instruction_sets",
    "fine_tuning",
    "scoring",
    "saved_models",
    "large_model",
    "modern_encoders",
    "long_input",
)
OTHER = (*UNTIMED, *TIMED)
PARTS = (*TWO_AT_ONCE, "encoders", *SPEED, *TIMED)
TAKE_TEXT = (*ON_TEXTS, "encoders", "modern_encoders", "encoder_accuracy", "packing", "accuracy")
TAKE_TEXT += ("fine_tuning", "instruction_sets")


def run_part(name: str, text: str | None) -> None:
    from workload import machine

    part = importlib.import_module(name)
    found = part.measure(text) if name in TAKE_TEXT else part.measure()
    KEPT.mkdir(parents=True, exist_ok=True)
    (KEPT / f"{name}.json").write_text(json.dumps({"machine": machine(), "found": list(found)}))


def filled_columns(results: list[Result]) -> Table:
    columns = zip(HEADER, *(result.row() for result in results), strict=True)
    header, *rows = zip(*(column for column in columns if any(column[1:])), strict=True)
    return header, rows


def losses(results: list[Result]) -> str:
    behind = defaultdict(list)
    for result in results:
        for peer in result.seconds.keys() - {"native", "portable", "peak", "two callers"}:
            if (ratio := round(result.speed_up(peer), 2)) < 1:
                behind[peer].append(f"{result.case} ({ratio:.2f}x)")
    return "".join(
        f"\n\nBehind {peer}: {'; '.join(cases)}." for peer, cases in sorted(behind.items())
    )


def fill(page: Path, parts: dict[str, str]) -> None:
    """Replaces what lies between `<!-- name -->` and `<!-- end -->`."""
    text = page.read_text()
    for name, content in parts.items():
        before, after = re.split(rf"<!-- {name} -->\n.*?<!-- end -->", text, flags=re.S)
        text = f"{before}<!-- {name} -->\n{content}\n<!-- end -->{after}"
    page.write_text(text)


def with_machines(tables: dict[str, str], kept: dict[str, dict]) -> dict[str, str]:
    """A whole run names its machine once. Otherwise each new table does."""
    machines = {entry["machine"] for entry in kept.values()}
    if len(machines) == 1 and kept.keys() >= set(PARTS):
        return tables | {"machine": f"The figures are from {machines.pop()}."}
    return {name: f"{table}\n\nOn {kept[name]['machine']}." for name, table in tables.items()}


def write_docs() -> None:
    """A table whose part has not run stays as it is."""
    import encoders
    from chart import draw

    kept = {path.stem: json.loads(path.read_text()) for path in KEPT.glob("*.json")}
    found = {name: entry["found"] for name, entry in kept.items()}
    tables = {name: markdown(*found[name]) for name in OTHER if name in found}
    for name in found.keys() & SPEED:
        results = [Result(*entry) for entry in found[name]]
        tables[name] = markdown(*filled_columns(results)) + losses(results)
    if "encoders" in found:
        timed = [encoders.Timed(*entry) for entry in found["encoders"]]
        tables["encoders"] = encoders.table(timed)
        draw([entry for entry in timed if "sentences" in entry.case], ROOT / "docs" / "speed.svg")
    fill(page := ROOT / "docs" / "performance.md", with_machines(tables, kept))
    fill(page, {"summary": summary(page.read_text())})
    if "architectures_packed" in found:
        fill(
            ROOT / "docs" / "packing.md",
            {"architectures_packed": markdown(*found["architectures_packed"])},
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", help="tagged sentences: a word, a tab and a tag to a line"
    )
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--in-process", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_process:
        return run_part(options.in_process, options.text)
    command = [sys.executable, __file__, *filter(None, [options.text]), "--in-process"]

    def fails(name: str) -> bool:
        print(f"{time.strftime('%H:%M:%S')} measuring {name}", flush=True)
        return subprocess.run([*command, name]).returncode != 0

    shared = [name for name in options.only if name in TWO_AT_ONCE]
    with ThreadPoolExecutor(2) as pool:
        failed = list(compress(shared, pool.map(fails, shared)))
    failed += [name for name in options.only if name not in shared and fails(name)]
    write_docs()
    return sys.exit(f"these parts failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()

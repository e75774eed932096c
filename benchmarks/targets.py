"""Benchmarks made of parts, each of which measures figures against their targets."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    measured: str
    target: str
    met: bool


def megabytes(name: str, size: int, limit: int) -> Row:
    return Row(name, f"{size / 1e6:.2f} MB", f"{limit} MB", size <= limit * 1e6)


def print_rows(rows: Iterable[Row]) -> int:
    """Returns the exit status."""
    print("| | Measured | Target | |\n|---|--:|--:|---|")
    met = True
    for row in rows:
        verdict = "met" if row.met else "MISSED"
        print(f"| {row.name} | {row.measured} | {row.target} | {verdict} |", flush=True)
        met &= row.met
    return 0 if met else 1


def run_parts(description: str, parts: Sequence[Callable[[], Iterable[Row]]]) -> int:
    """Runs those that the command line names."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(named)}")
    names = parser.parse_args().parts or list(named)
    if unknown := set(names) - set(named):
        parser.error(f"there is no part {unknown.pop()}")
    return print_rows(row for name in names for row in named[name]())

"""Times rockrun beside its peers. `benches/run` builds rockrun and starts this."""

import argparse
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import first_use
import history
import moving
import pages
import running
import scale
import sharing
import userland
from measure import scratch

ALONE: list[Callable[[], None]] = [
    running.runner,
    sharing.sharing,
    running.pins,
    running.policy,
    running.imports,
    running.records,
    running.store,
    pages.pages,
    scale.suites,
    scale.trouble,
    scale.artifacts,
    moving.files,
    userland.userland,
]
OF_NIGHTS: list[Callable[[Path, Path], None]] = [
    moving.first_night,
    moving.second_night,
    first_use.first_use,
    history.two_nights,
    history.many_nights,
    moving.casync,
    moving.patch_from,
]


def main() -> None:
    known = [bench.__name__ for bench in [*ALONE, *OF_NIGHTS]]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)} (default: all that can run)"
    )
    parser.add_argument("--nights", nargs=2, type=Path, metavar="DIR", help="two builds, for the last seven")
    arguments = parser.parse_args()
    nights = [night.resolve() for night in arguments.nights or []]
    possible = known if nights else known[: len(ALONE)]
    if not shutil.which("nvcc"):
        possible = [name for name in possible if name != "sharing"]
    if refused := set(arguments.names) - set(possible):
        parser.error(f"unknown, or in need of --nights or nvcc: {', '.join(sorted(refused))}")
    os.environ.pop("ROCKRUN_REGISTRY", None)
    benches: list[Callable[..., None]] = [*ALONE, *OF_NIGHTS]
    for bench in benches:
        if bench.__name__ in (arguments.names or possible):
            print(f"\n| {bench.__name__} | rockrun | memory | peers (their time over ours) |\n|---|---|---|---|")
            with scratch():
                bench(*([] if bench in ALONE else nights))


if __name__ == "__main__":
    main()

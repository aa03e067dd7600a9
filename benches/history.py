"""What a registry takes for many nights, beside restic and casync."""

import os
import random
from pathlib import Path

from measure import Figure, row, shell, size, timed
from moving import describe, free_port, listening, nginx, slow_link


def largest_file(night: Path) -> Path:
    return max((path for path in night.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def insert_4_kb(path: Path, seed: int) -> None:
    """All that follows the insertion moves, as it does when a library is linked again."""
    rng, content = random.Random(seed), path.read_bytes()
    at = rng.randrange(len(content) // 4)
    path.write_bytes(content[:at] + rng.randbytes(4096) + content[at:])


def cold_pull(bundle: str, registry: str) -> Figure:
    return timed(f"ROCKRUN_HOME=host rockrun pull {bundle} --registry {registry}", 3, "rm -rf host")


def many_nights(first: Path, _second: Path) -> None:
    """Nights of the package that has the build's second largest file, which changes in each."""
    packages = sorted(
        (path for path in first.iterdir() if path.is_dir()), key=lambda path: -largest_file(path).stat().st_size
    )
    shell(f"cp -r '{packages[1]}' build")
    describe(Path("build"))
    changing = largest_file(Path("build"))
    os.environ["RESTIC_PASSWORD"] = "bench"
    shell("restic -q --no-cache -r restic init")
    bundles = []
    for night in range(30):
        insert_4_kb(changing, night)
        bundles.append(shell("rockrun pack --tag t"))
        shell("rockrun push t --registry registry")
        if night < 10:
            shell("restic -q --no-cache -r restic backup build; casync make --store=chunks night.caidx build")
        if night in (0, 9, 28, 29):
            before = size("registry")
            cleaning = timed("rockrun gc --keep 30 --registry registry")
            peers = f"; restic {size('restic')}, casync {size('chunks')}" if night < 10 else ""
            row(f"gc of {night + 1} nights of {size('build')}: from {before} to {size('registry')}{peers}", cleaning)
    with nginx() as port:
        link = f"{slow_link(port, 0.02)}/registry"
        for where, registry in [("a folder", "registry"), ("200 Mbit/s", link)]:
            newest = cold_pull(bundles[-1], registry)
            row(f"pull the oldest, from {where}", cold_pull(bundles[0], registry), {"the newest": newest})


def two_nights(first: Path, second: Path) -> None:
    port = free_port()
    os.environ["ROCKRUN_TOKEN"] = "bench"
    with listening(["rockrun", "serve", "registry", "--listen", f"127.0.0.1:{port}"], port):
        bundles = []
        for night in [first, second]:
            describe(night)
            bundles.append(shell("rockrun pack --tag t"))
            pushing = timed(f"rockrun push t --registry http://127.0.0.1:{port} 2> said")
            if night == first:
                shell("ROCKRUN_HOME=host rockrun pull t --registry registry")
            sent = Path("said").read_text().split(": ")[-1].split(" sent")[0]
            row(f"push to serve: {sent}, after which it holds {size('registry')}", pushing)
    cleaning = timed("rockrun gc --keep 2 --registry registry")
    row(f"gc, after which it holds {size('registry')}", cleaning)
    shell("rm -rf store")
    pulls = [("pull the archived night", "store", bundles[0]), ("pull the second, with the first", "host", bundles[1])]
    for work, home, bundle in pulls:
        pulling = timed(f"ROCKRUN_HOME={home} rockrun pull {bundle} --registry registry 2> said")
        row(f"{work}: {Path('said').read_text().split(': ')[-1].split(' read')[0]}", pulling)

"""Sharing a real GPU, beside the bare binary and ctest. It needs nvcc and an NVIDIA card."""

from pathlib import Path

from measure import ROOT, row, shell, timed
from running import FORGET, ctest, fixed_shards


def sharing() -> None:
    shell(f"mkdir dist; nvcc -O2 -arch=native '{ROOT}/benches/checked.cu' -o dist/checked -lgtest_main -lgtest")
    Path("rockrun.toml").write_text(
        "[[artifact]]\npath = 'dist'\n[[suite]]\nname = 's'\nkind = 'gtest'\ncommand = ['./checked']\ngpus = 1\n"
    )
    shell("rockrun pack --tag t; rockrun list t > listed")
    bare = f"{Path.cwd()}/dist/checked"
    peers = {"bare": timed(bare)}
    row("300 cases that the CPU checks, with no history", timed("rockrun t", before=FORGET), peers)
    for jobs in [4, 16]:
        peers[f"{jobs} fixed shards"] = timed(fixed_shards(bare, jobs))
        peers[f"ctest -j{jobs}"] = timed(ctest(bare, jobs))
    row("the same, with history", timed("rockrun t", 3), peers)

"""The default base, beside tar with zstd and beside the minimal base."""

import os
from pathlib import Path

from first_use import LATENCY, cold
from measure import row, shell, timed
from moving import nginx, slow_link
from running import pack


def userland() -> None:
    pack("20")
    shell("rockrun pack --base minimal --tag minimal; rockrun minimal")
    os.environ["ROCKRUN_BASE"] = "captured"
    shell("ROCKRUN_HOME=warming rockrun pack --tag t")
    tree = next(line for line in shell("ROCKRUN_HOME=warming rockrun show t").splitlines() if line.startswith("base:"))
    Path("files").write_text(shell(f"ROCKRUN_HOME=warming rockrun show {tree.split()[-1]} --files | cut -f3"))
    tar = timed("tar -c -C / --no-recursion --verbatim-files-from -T files | zstd -qf -3 -T0 -o base.tar.zst")
    shell("rm -r base.tar.zst warming")
    row(f"first pack of {tree.split(', tree')[0]}", timed("rockrun pack --tag t"), {"tar and zstd": tar})
    row("pack again", timed("rockrun pack --tag t", 5), {"minimal": timed("rockrun pack --base minimal", 5)})
    shell("rockrun t; rockrun push t --registry registry")
    row("warm start", timed("rockrun t", 11), {"minimal": timed("rockrun minimal", 11)})
    with nginx() as port:
        cold("run 20 cases on an empty store", f"rockrun t --registry {slow_link(port, LATENCY)}/registry", {})

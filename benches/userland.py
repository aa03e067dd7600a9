"""The default base, beside tar with zstd and beside the minimal base."""

import os

from first_use import LATENCY, cold
from measure import row, shell, size, timed
from moving import nginx, slow_link
from running import pack

LEFT_OUT = "usr/{local,src,lib/{firmware,modules},share/{bug,doc,gtk-doc,help,info,lintian,man}}"
TAR = f"tar -c -C / --ignore-failed-read --anchored --exclude={LEFT_OUT} usr"


def userland() -> None:
    pack("20")
    shell("rockrun pack --base minimal --tag minimal; rockrun minimal")
    os.environ["ROCKRUN_BASE"] = "captured"
    shell(f"{TAR} | wc -c")
    tar = timed(f"{TAR} | zstd -qf -3 -T0 -o base.tar.zst")
    first = timed("rockrun pack --tag t 2> said")
    row(f"first pack: {shell('grep captured said')}", first, {f"tar and zstd, {size('base.tar.zst')}": tar})
    row("pack again", timed("rockrun pack --tag t", 5), {"minimal": timed("rockrun pack --base minimal", 5)})
    shell("rockrun t; rockrun push t --registry registry")
    row("warm start", timed("rockrun t", 11), {"minimal": timed("rockrun minimal", 11)})
    with nginx() as port:
        cold("run 20 cases on an empty store", f"rockrun t --registry {slow_link(port, LATENCY)}/registry", {})

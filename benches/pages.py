"""The server's pages, over a year of nights."""

import statistics
import subprocess
import time
import urllib.request
from pathlib import Path

from measure import shell, size
from running import pack

NIGHTS = 365
LARGE_NIGHTS = 15
"""A page reads the cases of these newest nights. Of older ones it reads only a summary, whose size is the same."""

BROKEN = "[[suite]]\nname = 'broken'\nkind = 'command'\ncommand = ['false']\n"


def publish(nights: range, cases: int) -> list[str]:
    """One case fails on every night, and on the large ones another crashes."""
    pack(str(cases))
    with Path("rockrun.toml").open("a") as project:
        project.write(BROKEN)
    runs = []
    for night in nights:
        Path("dist/night").write_text(str(night))
        shell(f"rockrun pack --tag t --commit {night:040x}; rockrun push t --registry registry")
        printed = shell("rockrun t --publish --registry registry --env CRASH_EVERY=1900000 || test $? = 1")
        runs.append(printed.split()[-1])
    return runs


def seconds_for(url: str) -> float:
    began = time.perf_counter()
    with urllib.request.urlopen(url) as answer:
        answer.read()
    return time.perf_counter() - began


def pages() -> None:
    publish(range(NIGHTS - LARGE_NIGHTS), 1_000)
    runs = publish(range(NIGHTS - LARGE_NIGHTS, NIGHTS), 1_000_000)
    paths = {
        "the first page": "",
        "the tag's grid": "tag/t",
        "a case": f"case/{runs[-1]}?suite=broken&name=broken",
        "a run": f"run/{runs[-1]}",
        "what its search reads": f"cases/{runs[-1]}",
    }
    command = ["rockrun", "serve", "registry", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            address = server.stdout.readline().strip()
            print(f"| the grid, from a server that has prepared nothing | {seconds_for(address + '/tag/t'):.3f} s |")
            began = time.perf_counter()
            while len(list(Path("store/pages").glob("*.html"))) < LARGE_NIGHTS - 1:
                time.sleep(0.1)
            print(f"| preparing the pages of its runs, after that | {time.perf_counter() - began:.3f} s |")
            for name, path in paths.items():
                times = [seconds_for(f"{address}/{path}") for _ in range(21)]
                print(f"| {name} | {statistics.median(times):.3f} s, at worst {max(times):.3f} s |")
            comparison = f"{address}/compare/?from={runs[0]}&to={runs[-1]}"
            print(f"| any other comparison | {seconds_for(comparison):.3f} s, then {seconds_for(comparison):.3f} s |")
            peak = shell(f"grep VmHWM /proc/{server.pid}/status").split()[1]
            print(f"| the server's cache | {size('store/pages')} | {int(peak) / 1000:.0f} MB |")
        finally:
            server.terminate()

"""Runs and times commands in a scratch folder, and prints the figures as Markdown rows."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Figure:
    seconds: float
    megabytes: float
    """The largest resident set of any one process, mapped files included."""


def shell(script: str) -> str:
    """Runs a script that must succeed, and returns its output."""
    done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{script}\nended with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout.strip()


def timed(script: str, times: int = 1, before: str = "true") -> Figure:
    """The median of some runs. `before` is not timed, and nor is writing back what earlier commands left."""
    seconds, kilobytes = [], 0
    for _ in range(times):
        shell(f"{before}; sync -f .")
        with tempfile.TemporaryFile() as errors:
            began = time.perf_counter()
            command = ["bash", "-euo", "pipefail", "-c", script]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
            _, status, usage = os.wait4(process.pid, 0)
            seconds.append(time.perf_counter() - began)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                errors.seek(0)
                raise SystemExit(f"{script}\nended with {process.returncode}:\n{errors.read()[-2000:].decode()}")
        kilobytes = max(kilobytes, usage.ru_maxrss)
    return Figure(statistics.median(seconds), kilobytes / 1000)


def heap_while(script: str, process: str = "$!") -> Figure:
    """Times a script, and samples a process's memory without its mapped files. By default that is the script's own."""
    watch = f"while kill -0 $! 2> /dev/null; do grep -s RssAnon /proc/{process}/status || true; sleep 0.1; done > heap"
    seconds = timed(f"{script} & {watch}; wait $!").seconds
    return Figure(seconds, max(map(int, Path("heap").read_text().split()[1::3])) / 1000)


def row(work: str, ours: Figure, peers: dict[str, Figure] | None = None) -> None:
    beside = "; ".join(
        f"{name} {peer.seconds:.2f} s ({peer.seconds / ours.seconds:.2f}×)" for name, peer in (peers or {}).items()
    )
    print(f"| {work} | {ours.seconds:.3f} s | {ours.megabytes:.0f} MB | {beside} |", flush=True)


def size(path: str) -> str:
    return f"{int(shell(f'du -sb {path}').split()[0]) / 1e6:,.1f} MB"


@contextmanager
def scratch() -> Iterator[None]:
    """Works in a new folder, with a store of its own. Bundles get the minimal base, so that only their own files count."""
    with tempfile.TemporaryDirectory(prefix="rockrun-bench-") as folder:
        os.chdir(folder)
        os.environ["ROCKRUN_HOME"] = f"{folder}/store"
        os.environ["ROCKRUN_BASE"] = "minimal"
        try:
            yield
        finally:
            os.chdir(ROOT)
            shell(f"chmod -R u+rwX '{folder}'")

"""Running on a host with an empty store, beside tar with zstd and beside `pull`."""

import json
from pathlib import Path

from measure import Figure, row, shell, timed
from moving import CARRIED, nginx, slow_link

LATENCY = 0.02

TOOL = "triton/triton/backends/nvidia/bin/ptxas"

NUMPY_TESTS = """import numpy

def test_solves():
    matrix = numpy.random.rand(50, 50)
    assert numpy.allclose(matrix @ numpy.linalg.inv(matrix), numpy.eye(50))

def test_transforms():
    assert numpy.allclose(numpy.fft.ifft(numpy.fft.fft([1, 2, 3, 4])), [1, 2, 3, 4])
"""


def suite(name: str, kind: str, *command: str) -> str:
    return f"[[suite]]\nname = '{name}'\nkind = '{kind}'\ngpus = 0\ncommand = {json.dumps(command)}\n"


def cold(work: str, script: str, peers: dict[str, Figure]) -> Figure:
    """Times a script on an empty store, and counts its bytes."""
    before = CARRIED[0]
    figure = timed(f"export ROCKRUN_HOME=host; {script}", before="rm -rf host")
    row(f"{work}: {(CARRIED[0] - before) / 1e6:,.1f} MB", figure, peers)
    return figure


def first_use(night: Path, _second: Path) -> None:
    shell("/usr/bin/python3 -m venv venv; venv/bin/pip install --quiet --target python numpy pytest")
    Path("python/test_numpy.py").write_text(NUMPY_TESTS)
    Path("rockrun.toml").write_text(
        f"name = 'night'\n[[artifact]]\npath = '{night}'\n[[artifact]]\npath = 'python'\nat = 'python'\n"
        + suite("tool", "command", TOOL, "--version")
        + suite("failure", "command", TOOL, "absent.ptx")
        + suite("everything", "command", "sh", "-c", "find . -type f -exec cat {} + > /dev/null")
        + suite("numpy", "pytest", "python3", "-m", "pytest", "test_numpy.py")
        + "cwd = 'python'\n"
    )
    shell("rockrun pack --tag t; rockrun push t --registry registry")
    shell(f"tar -c python -C '{night}' . | zstd -qf -3 -T0 -o night.tar.zst")
    with nginx() as port:
        link = slow_link(port, LATENCY)
        run = f"rockrun t --registry {link}/registry"
        tar = {"tar and zstd": timed(f"mkdir out; curl -fsS {link}/night.tar.zst | zstd -dc | tar -C out -x")}
        shell("rm -r out")
        cold("run one tool", f"{run} --suite tool", tar)
        cold("run a pytest suite that imports NumPy", f"{run} --suite numpy", tar)
        failed = shell("rockrun t --suite numpy --suite failure --publish --registry registry || true").split()[-1]
        cold("the same, once a run is published", f"{run} --suite numpy", tar)
        cold("replay the tool's failure", f"rockrun replay {failed} --registry {link}/registry --expect identical", tar)
        pull = cold("pull", f"rockrun pull t --registry {link}/registry", tar)
        cold("run a suite that reads every file", f"{run} --suite everything", {"pull": pull})

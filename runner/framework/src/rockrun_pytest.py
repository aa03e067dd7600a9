"""The pytest plugin through which rockrun lists, selects and follows cases."""

from __future__ import annotations

import faulthandler
import functools
import json
import os
import random
import sys
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

FOLDER = Path(__file__).parent
MARK = b"\x1e\x1frockrun\x1f"

# A copy of stdout that tests cannot redirect, and the process that may write marks to it.
OUT = os.dup(1)
OWNER = os.getpid()

SELECTION = FOLDER / "selection"
WANTED: set[str] | None = set(json.loads(SELECTION.read_text())) if SELECTION.exists() else None
# An entry that runs whole has this in place of a selection.
EXCLUSION = FOLDER / "exclusion"
EXCLUDED: set[str] = set(json.loads(EXCLUSION.read_text())) if EXCLUSION.exists() else set()
IS_LISTING = WANTED is None and not EXCLUSION.exists()

FILES = {name.partition("::")[0] for name in WANTED or ()}
FILE_NAMES = {os.path.basename(path) for path in FILES}
REPORTS: list[pytest.TestReport] = []

# The folders, modules and classes that skipped themselves while they were collected, each with
# its reason.
SKIPPED: dict[str, str] = {}

# SIGSTKFLT, with which rockrun ends a process that hangs.
STACK_SIGNAL = 16

# The seed of a PyTorch generator that nobody has seeded and that is not random either.
TORCH_FIXED_SEED = 67280421310721

# It is not empty once the tests have chosen the state of Python's generator themselves.
SEEDED: list[bool] = []


def write(data: bytes) -> None:
    if os.getpid() == OWNER:
        with open(OUT, "wb", closefd=False) as out:
            out.write(data)


def mark(message: object) -> None:
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()
    write(MARK + json.dumps(message).encode() + b"\n")


def noting_seed(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def noted(*arguments: Any, **named: Any) -> None:
        SEEDED[:] = [True]
        function(*arguments, **named)

    return noted


SEED_PYTHON = random.seed
random.seed = noting_seed(random.seed)
random.setstate = noting_seed(random.setstate)


def load_numpy_random() -> None:
    """NumPy 2 loads this module at its first use, which would take draws from whichever case came first."""
    if "numpy.random" not in sys.modules:
        getattr(sys.modules.get("numpy"), "random", None)


def renew_default_seeds() -> None:
    """Seeds anew the global generators that seeded themselves when they were imported.

    A case's draws then follow its own key, and not the cases before it. A generator that the tests
    have seeded is left alone.
    """
    seed = int.from_bytes(os.urandom(8), "little") | 1 << 62
    if not SEEDED:
        SEED_PYTHON(seed)
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        generator = getattr(numpy_random.mtrand._rand, "_bit_generator", None)
        if type(generator) is numpy_random.MT19937 and getattr(generator, "_seed_seq", None):
            numpy_random.set_state(numpy_random.RandomState(numpy_random.MT19937(seed)).get_state())
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "default_generator"):
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            # People choose small seeds, and PyTorch draws large ones.
            if generator.initial_seed() >= 1 << 32 and generator.initial_seed() != TORCH_FIXED_SEED:
                generator.manual_seed(seed)


def name_of(node_id: str) -> str:
    return node_id.encode(errors="replace").decode()


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, None]:
    # rockrun spreads the cases itself, and must see each of them end.
    for option, value in (("numprocesses", 0), ("dist", "no"), ("maxfail", 0)):
        if hasattr(config.option, option):
            setattr(config.option, option, value)
    yield


@pytest.hookimpl(trylast=True)
def pytest_configure() -> None:
    """Sends Python's stacks at a crash or a hang to rockrun, and not into the case's output."""
    stacks = os.open(FOLDER / "python-stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(STACK_SIGNAL, stacks, chain=True)


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Saves importing modules that hold none of this batch's cases."""
    if WANTED is None or collection_path.suffix != ".py" or collection_path.name == "__init__.py":
        return None
    if config.rootpath in collection_path.parents:
        is_wanted = os.path.relpath(collection_path, config.rootpath) in FILES
    else:
        # The id of a module outside the root, as with --pyargs, has only the end of its path.
        is_wanted = collection_path.name in FILE_NAMES
    return None if is_wanted else True


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> Generator[None, object, None]:
    yield
    if WANTED is not None:
        items[:] = [item for item in items if name_of(item.nodeid) in WANTED]
    elif EXCLUDED:
        items[:] = [item for item in items if name_of(item.nodeid) not in EXCLUDED]


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str | None:
    return report.longrepr[2] if isinstance(report.longrepr, tuple) else None


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.skipped:
        SKIPPED[name_of(report.nodeid) or "."] = skip_reason(report) or report.longreprtext


def pytest_collection_finish(session: pytest.Session) -> None:
    if IS_LISTING:
        write_list(session)
    elif WANTED is None:
        report_skipped(set(SKIPPED))
    elif SKIPPED:
        report_skipped(WANTED - {name_of(item.nodeid) for item in session.items})


def write_list(session: pytest.Session) -> None:
    """As in pytest's own count, what skipped itself as a whole is one case."""
    with open(FOLDER / "list", "w") as out:
        for name in SKIPPED:
            print(json.dumps([name, []]), file=out)
        for item in session.items:
            markers = sorted({marker.name for marker in item.iter_markers()} - {"parametrize"})
            print(json.dumps([name_of(item.nodeid), markers]), file=out)


def report_skipped(absent: set[str]) -> None:
    """Reports those of the wanted cases that are, or lie in, something that skipped itself."""
    for name in sorted(absent):
        for skipped, reason in SKIPPED.items():
            if name == skipped or name.startswith((f"{skipped}::", f"{skipped}/")):
                mark({"start": name})
                write(f"{reason}\n".encode(errors="replace"))
                mark({"end": {"verdict": "skipped", "seconds": 0, "site": ""}})
                break


@pytest.hookimpl(hookwrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, None]:
    """Mutes the progress letters and percentages, which would land in each case's output."""
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None:
        yield
        return
    with open(os.devnull, "w") as nowhere:
        shown, terminal._tw._file = terminal._tw._file, nowhere
        yield
        terminal._tw._file = shown


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logstart(nodeid: str) -> None:
    if not REPORTS:
        load_numpy_random()
        mark({"start": name_of(nodeid)})
        renew_default_seeds()


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.outcome not in ("passed", "failed", "skipped"):
        # A plugin runs the case again, so what failed so far no longer counts.
        REPORTS[:] = [earlier for earlier in REPORTS if not earlier.failed]
    REPORTS.append(report)
    if report.failed or report.skipped:
        text = skip_reason(report) or getattr(report, "wasxfail", None) or report.longreprtext
        write(f"{text}\n".encode(errors="replace"))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol() -> Generator[None, pytest.Item, None]:
    outcome = yield
    if getattr(outcome, "excinfo", None) or not REPORTS:
        return
    failed = next((report for report in REPORTS if report.failed), None)
    passed = any(report.when == "call" and report.passed for report in REPORTS)
    crash = getattr(failed and failed.longrepr, "reprcrash", None)
    site = f"{os.path.relpath(crash.path, os.environ['ROCKRUN_ROOT'])}:{crash.lineno}" if crash else ""
    verdict = "failed" if failed else "passed" if passed else "skipped"
    mark({"end": {"verdict": verdict, "seconds": sum(report.duration for report in REPORTS), "site": site}})
    REPORTS.clear()


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish() -> None:
    if not IS_LISTING:
        mark("done")

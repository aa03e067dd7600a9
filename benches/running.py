"""Running, selecting and reporting cases, beside ctest, fixed shards and gtest's own filter."""

import json
from pathlib import Path

from measure import ROOT, row, shell, timed

FORGET = "rm -rf store/timings"
"""Makes each run a first run, with no history."""


def pack(arguments: str, rules: str = "") -> str:
    """Packs cases.cc under the tag `t`, and returns the bare command."""
    if not Path("dist").exists():
        shell(f"mkdir dist; c++ -O2 -s '{ROOT}/benches/cases.cc' -o dist/cases -lgtest -pthread")
    Path("rules.toml").write_text(rules)
    command = json.dumps(["./cases", *arguments.split()])
    Path("rockrun.toml").write_text(
        f"[[artifact]]\npath = 'dist'\n[[suite]]\nname = 's'\nkind = 'gtest'\ncommand = {command}\n"
        "[policy]\nrules = 'rules.toml'\n"
    )
    shell("rockrun pack --tag t; rockrun list t > listed")
    return f"{Path.cwd()}/dist/cases {arguments}"


def ctest(bare: str, jobs: int = 4) -> str:
    """A process for each case, as gtest_discover_tests arranges it."""
    names = [line.split("\t")[1] for line in Path("listed").read_text().splitlines()]
    Path("ctest").mkdir(exist_ok=True)
    tests = (f"add_test({name} {bare} --gtest_filter={name})\n" for name in names)
    Path("ctest/CTestTestfile.cmake").write_text("".join(tests))
    return f"ctest --test-dir ctest -j{jobs}"


def fixed_shards(bare: str, count: int) -> str:
    return f"for i in $(seq 0 {count - 1}); do GTEST_TOTAL_SHARDS={count} GTEST_SHARD_INDEX=$i {bare} & done; wait"


def runner() -> None:
    for work, arguments in [
        ("400 cases of 5 ms, each 16th 200 ms, 0.3 s start-up", "400 300 5 16 200"),
        ("600 cases of 3 ms, the first 20 of 300 ms, 0.1 s start-up", "600 100 3 -30 300"),
    ]:
        bare = pack(arguments)
        peers = {"4 fixed shards": timed(fixed_shards(bare, 4), 3), "ctest": timed(ctest(bare))}
        row(work, timed("rockrun t -j4", 3, FORGET), peers)
    bare = pack("2000")
    row("2,000 empty cases", timed("rockrun t -j4", 5, FORGET), {"ctest": timed(ctest(bare)), "bare": timed(bare, 5)})
    row("the same, with --no-gpu", timed("rockrun t -j4 --no-gpu", 5, FORGET))
    row("a store's first run of them", timed("rockrun t -j4", 5, f"{FORGET} store/compiled"))
    bare = pack("1000000")
    alone = timed(f"{bare} --gtest_list_tests | cat; {bare} | cat", 3)
    row("1,000,000 empty cases", timed("rockrun t -j2", 3, FORGET), {"bare listing and run": alone})


def policy() -> None:
    globs = [f"*/f32_M{number * 661}_*" if number % 2 else f"Blas{number}/*M*{number}_N64" for number in range(300)]
    rules = f"[[rule]]\ntests = {json.dumps(globs)}\naction = 'skip'\nreason = 'measured'\n"
    bare = pack("200000", rules)
    theirs = timed(f"{bare} --gtest_list_tests '--gtest_filter=-{':'.join(globs)}' > theirs")
    suite, kept = "", set()
    for line in Path("theirs").read_text().splitlines():
        if line.startswith(" "):
            kept.add(f"s\t{suite}{line.strip()}")
        else:
            suite = line
    if kept != set(Path("listed").read_text().splitlines()):
        raise SystemExit("gtest's filter and the rules keep different cases")
    row("list 200,000 cases under 300 globs", timed("rockrun list t", 3), {"gtest's filter": theirs})
    pack("2000000", rules)
    row("list 2,000,000 cases under 300 globs", timed("rockrun list t"))
    pack("10")
    without = timed("rockrun t", 21)
    pack("10", rules)
    row("run 10 cases under 300 globs", timed("rockrun t", 21), {"no rules": without})


def pins() -> None:
    """What recording the clocks costs, in a loop that does nothing else."""
    shell(f"mkdir dist; cc -O2 '{ROOT}/benches/clock.c' -o dist/clock")
    Path("rockrun.toml").write_text(
        "[[artifact]]\npath = 'dist'\n[[suite]]\nname = 's'\nkind = 'command'\ncommand = ['./clock', '100000000']\n"
    )
    shell("rockrun pack --tag t; rockrun list t")
    row("read the clock 100,000,000 times", timed("rockrun t", 5), {"bare": timed("dist/clock 100000000", 5)})


def records() -> None:
    """Every command that reads a run, on 2,000,000 cases."""
    pack("2000000")
    row("run 2,000,000 cases", timed("rockrun t -j2 > whole"))
    run = Path("whole").read_text().split()[-1]
    row("run one of 16 shards of them", timed("rockrun t -j2 --shard 1/16", before=FORGET))
    shard = f"rockrun t -j2 --group g --timings {run} --shard"
    row("the same, with --timings", timed(f"{shard} 1/16", before=FORGET))
    shell(f"seq 2 16 | xargs -P $((($(nproc) + 1) / 2)) -I % {shard} %/16")
    row("merge the 16 shards", timed("rockrun merge --group g"))
    for kind in ["json", "junit", "html"]:
        row(f"report --{kind}", timed(f"rockrun report {run} --{kind} report"))
    row("diff two runs", timed(f"rockrun diff {run} {run}"))
    row("explain a case", timed(f"rockrun explain t '*_M77_*' --cases-from {run}"))
    row("replay a case's process", timed(f"rockrun replay {run} -k _M77_"))


def store() -> None:
    """A store of 1,000 bundles and 1,000 runs."""
    pack("10")
    shell("for n in {1..1000}; do echo $n > dist/night; rockrun pack --tag t; rockrun t; done")
    row("run 10 cases, among 1,000 bundles and runs", timed("rockrun t", 5))
    for command in ["pack", "show", "verify t", "gc --dry-run", "gc"]:
        row(f"{command}, there", timed(f"rockrun {command}"))


def imports() -> None:
    """A CTest file with an entry for each of 100,000 cases."""
    ctest(pack("100000"))
    shell('cp dist/cases ctest; sed -i "s#$PWD/dist#.#" ctest/CTestTestfile.cmake')
    theirs = timed("ctest --test-dir ctest --show-only=json-v1")
    row("pack 100,000 CTest entries", timed("rockrun pack ctest --tag t"), {"ctest --show-only=json-v1": theirs})
    row("run them", timed("rockrun t -j4"))
    Path("ctest/CTestTestfile.cmake").write_text("".join(f"add_test(t{number} true)\n" for number in range(2000)))
    # A program from outside the tree might use a GPU, so on a host with one GPU these would run one at a time.
    ours = timed("rockrun t -j4 --no-gpu", 3, "rockrun pack ctest --tag t")
    row("run 2,000 entries that each start `true`", ours, {"ctest": timed("ctest --test-dir ctest -j4", 3)})

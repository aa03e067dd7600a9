"""Inputs that are large in one way, each beside a tenth of it or beside the bare binary."""

from pathlib import Path

from measure import Figure, row, shell, timed
from running import FORGET, pack


def suites() -> None:
    bare = f"SUITE_SIZE=100 {pack('500000')}"
    run = "rockrun t -j2 --env SUITE_SIZE=100"
    listing = f"{bare} --gtest_list_tests | cat"
    row("500,000 empty cases in 5,000 suites", timed(run, 3, FORGET), {"bare": timed(f"{listing}; {bare} | cat", 3)})
    shard = timed(f"{listing}; GTEST_TOTAL_SHARDS=8 GTEST_SHARD_INDEX=0 {bare} | cat", 3)
    row("one of 8 shards of them", timed(f"{run} --shard 1/8", 3, FORGET), {"bare": shard})


def trouble() -> None:
    for work, count, variable in [
        ("1% of 50,000 cases crash", 50_000, "CRASH_EVERY=100"),
        ("3,000 names of 10 kB", 3_000, "NAME_BYTES=10000"),
    ]:
        figures = []
        for cases in [count, count // 10]:
            pack(str(cases))
            figures.append(timed(f"rockrun t -j2 --env {variable} || test $? = 1", before=FORGET))
        row(work, figures[0], {"a tenth of them": figures[1]})


def with_artifacts(count: int) -> list[Figure]:
    """Times a second night's push, and a host's first run, of artifacts with 20 files each."""
    shell("rm -rf many registry host")
    project = "[[suite]]\nname = 's'\nkind = 'command'\ncommand = ['sh', '-c', 'cat */*']\n"
    for artifact in range(count):
        project += f"[[artifact]]\npath = 'many/a{artifact}'\n"
        folder = Path(f"many/a{artifact}/d{artifact}")
        folder.mkdir(parents=True)
        for file in range(20):
            (folder / f"f{file}").write_text(f"{count} {artifact} {file}")
    Path("rockrun.toml").write_text(project)
    shell("rockrun pack --tag t; rockrun push t --registry registry")
    shell("for file in many/*/*/f1; do echo new >> $file; done; rockrun pack --tag t")
    return [timed("rockrun push t --registry registry"), timed("ROCKRUN_HOME=host rockrun t --registry registry")]


def artifacts() -> None:
    works = ["second push of 2,000 artifacts", "first run of them"]
    for work, tenth, whole in zip(works, with_artifacts(200), with_artifacts(2000), strict=True):
        row(work, whole, {"200 artifacts": tenth})

"""Packing and moving two nights of a build, beside tar with zstd, casync and nginx."""

import filecmp
import multiprocessing
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from measure import heap_while, row, shell, size, timed

LINK = 200e6 / 8
"""Bytes a second."""

CARRIED = [0]
"""The bytes that have crossed any slow link."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def listening(command: list[str], port: int) -> Iterator[int]:
    """Keeps a server running, and gives its process id."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            shell(f"for _ in {{1..100}}; do : <>/dev/tcp/127.0.0.1/{port} && exit; sleep 0.05; done; false")
            yield server.pid
        finally:
            server.terminate()


@contextmanager
def nginx() -> Iterator[int]:
    port, here = free_port(), Path.cwd()
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    temporary = "".join(f"{kind}_temp_path {here};" for kind in kinds)
    user = shell("id -un")
    Path("nginx.conf").write_text(
        f"daemon off; user {user} {shell('id -gn')}; worker_processes auto; pid {here}/pid; events {{}} http {{"
        f"sendfile on; access_log off; {temporary} server {{ listen 127.0.0.1:{port}; root {here}; }} }}"
    )
    with listening(["/usr/sbin/nginx", "-e", "stderr", "-c", f"{here}/nginx.conf"], port):
        yield port


def slow_link(port: int, latency: float = 0) -> str:
    """An address that reaches `port`, at LINK for all connections together. Each request is `latency` late."""
    listener, lock, free_at = socket.create_server(("127.0.0.1", 0)), threading.Lock(), [0.0]

    def carry(source: socket.socket, sink: socket.socket, delay: float) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            time.sleep(delay)
            while piece := source.recv(1 << 18):
                time.sleep(delay)
                with lock:
                    CARRIED[0] += len(piece)
                    due = free_at[0] = max(free_at[0], time.monotonic() - 0.02) + len(piece) / LINK
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_WR)

    def accept() -> None:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for arguments in [(*ends, latency), (*ends[::-1], 0)]:
                threading.Thread(target=carry, args=arguments, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def describe(night: Path) -> None:
    Path("rockrun.toml").write_text(
        f"name = 'night'\n[[artifact]]\nname = 'night'\npath = '{night}'\n"
        "[[suite]]\nname = 's'\nkind = 'command'\ncommand = ['true']\n"
    )


def first_night(night: Path, _second: Path | None = None) -> None:
    describe(night)
    shell(f"tar -C '{night}' -c . | wc -c")
    tar = timed(f"tar -C '{night}' -c . | zstd -qf -3 -T0 -o night.tar.zst")
    row("pack", timed("rockrun pack --tag t"), {"tar and zstd": tar})
    row("pack again", timed("rockrun pack --tag t", 3), {"tar and zstd": tar})
    row("push to a folder", timed("rockrun push t --registry registry"))
    untar = timed("mkdir out; zstd -dc night.tar.zst | tar -C out -x")
    host = "ROCKRUN_HOME=host rockrun"
    pull = timed(f"{host} pull t --registry registry", before="rm -r out")
    row(f"first pull: {size('registry')}", pull, {f"tar and zstd, {size('night.tar.zst')},": untar})
    row("run one case of it, the first time", timed(f"{host} t"))
    row("run it again", timed(f"{host} t", 5), {"extracting again": untar})
    row("verify", timed(f"{host} verify t --local"))


def second_night(first: Path, second: Path) -> None:
    describe(first)
    shell("rockrun pack --tag t; rockrun push t --registry registry")
    shell("ROCKRUN_HOME=host rockrun pull t --registry registry")
    describe(second)
    shell(f"rockrun pack --tag t; tar -C '{second}' -c . | zstd -qf -3 -T0 -o night.tar.zst")
    row("push the second night, with deltas (heap)", heap_while("rockrun push t --registry registry"))
    with nginx() as port:
        link = slow_link(port)
        ours = timed(f"ROCKRUN_HOME=host rockrun pull t --registry {link}/registry 2> said")
        tar = timed(f"mkdir out; curl -fsS {link}/night.tar.zst | zstd -dc | tar -C out -x")
        moved = Path("said").read_text().split(": ")[-1].split(" read")[0]
        row(f"second pull at 200 Mbit/s: {moved}", ours, {f"tar and zstd, {size('night.tar.zst')},": tar})
        pack = shell("cd registry; ls -S $(find packs -type f) | sed -n 1p")
        crowd = "curl -fsS -Z --parallel-max 200 --parallel-immediate '{}?[1-200]' > /dev/null".format
        theirs, own = timed(crowd(f"http://127.0.0.1:{port}/registry/{pack}")), free_port()
        with listening(["rockrun", "serve", "registry", "--listen", f"127.0.0.1:{own}"], own) as server:
            # Each client maps the pack, so the resident set counts the same pages 200 times.
            served = heap_while(crowd(f"http://127.0.0.1:{own}/{pack}"), str(server))
        row(f"serve {size(f'registry/{pack}')} to each of 200 clients (heap)", served, {"nginx": theirs})


def casync(first: Path, second: Path) -> None:
    """The bytes that the second night adds to a chunk store."""
    for night in [first, second]:
        made = timed(f"casync make --store=chunks night.caidx '{night}'")
        print(f"| casync make, after which the store holds {size('chunks')} | {made.seconds:.1f} s | | |", flush=True)


def patch_from(first: Path, second: Path) -> None:
    """The bytes of a zstd patch for each changed file, against the file of the same path if there is one."""
    total = 0
    for new in (path for path in second.rglob("*") if path.is_file() and not path.is_symlink()):
        old = first / new.relative_to(second)
        if not old.is_file() or not filecmp.cmp(old, new, shallow=False):
            against = [f"--patch-from={old}"] if old.is_file() else []
            total += len(subprocess.check_output(["zstd", "-qq", "-3", "-c", *against, str(new)]))
    print(f"| zstd -3 --patch-from moves {total / 1e6:.1f} MB | | | |", flush=True)


def cut_headers() -> None:
    text = b"".join(path.read_bytes() for path in sorted(Path("/usr/include").rglob("*.h")) if path.is_file())
    for number in range(150_000):
        path = Path(f"tree/{number // 100}/{number}.h")
        path.parent.mkdir(parents=True, exist_ok=True)
        start = number * 104_729 % (len(text) - 9000)
        path.write_bytes(text[start : start + 1000 + number % 8000])


def files() -> None:
    """150,000 small files, cut from this machine's C headers."""
    # A child's peak memory starts from its parent's, so this one must stay small.
    cutter = multiprocessing.Process(target=cut_headers)
    cutter.start()
    cutter.join()
    first_night(Path("tree").resolve())

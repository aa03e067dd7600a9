//! Archives as artifacts, and root file systems and images as bases.

use crate::support::{World, script_suite, servers};

/// Packs one artifact, and returns its tree's hash.
fn tree_of(world: &World, path: &str) -> String {
    world.write(
        "rockrun.toml",
        format!(
            "base = 'host'\n[[artifact]]\npath = '{path}'\n{}",
            script_suite("x", "true")
        ),
    );
    let shown = world
        .rockrun(&format!("show {}", world.rockrun("pack").hash()))
        .out;
    shown.split_once(", tree ").unwrap().1[..64].to_owned()
}

#[test]
fn an_archive_and_its_folder_are_the_same_tree() {
    let world = World::new();
    world.shell(
        "mkdir -p dist/{.kpack,empty,lib,.git} www; cd dist; echo a > .kpack/a; seq 2000000 > lib/large; ln lib/large hard; ln -s large lib/link; : > zero
         echo x > .git/x; echo é > \"$(printf 'long%.0s' {1..50}) é\"; printf '#!/bin/sh' > tool; chmod +x tool
         for ending in tar tar.gz tar.zst; do tar -caf ../www/a.$ending .; done; XZ_OPT=-0 tar --format=pax -cJf ../www/a.tar.xz .; zip -qry ../www/a.zip .",
    );
    let (expected, (_nginx, address)) =
        (tree_of(&world, "dist"), servers::nginx(&world, "www", ""));
    for ending in ["tar", "tar.gz", "tar.xz", "tar.zst", "zip"] {
        assert_eq!(
            [
                format!("www/a.{ending}"),
                format!("{address}/a.{ending}?x=1")
            ]
            .map(|path| tree_of(&world, &path)),
            [expected.as_str(); 2],
            "{ending}"
        );
        world.shell(&format!(
            "head -c $(($(stat -c %s www/a.{ending}) * 2 / 3)) www/a.{ending} > cut.{ending}"
        ));
        let cut = world.rockrun(&format!("pack cut.{ending}"));
        assert!([2, 3].contains(&cut.code) && cut.out.is_empty(), "{cut:?}");
    }
    world
        .rockrun(&format!("pack {address}/absent.tar.gz"))
        .expect(3)
        .says("404");
}

#[test]
fn therocks_artifacts_are_flattened() {
    let world = World::new();
    world.shell(
        "mkdir -p staged/math/{blas,rand}/stage/lib flat/lib; cd staged; printf 'math/blas/stage\\nmath/rand/stage\\n' > artifact_manifest.txt
         echo b > math/blas/stage/lib/blas; echo r > math/rand/stage/lib/rand; ln math/rand/stage/lib/rand{,.1}
         tar -caf ../blas_lib_gfx94X.tar.zst artifact_manifest.txt math; cp math/*/stage/lib/* ../flat/lib",
    );
    assert_eq!(
        ["blas_lib_gfx94X.tar.zst", "staged"].map(|path| tree_of(&world, path)),
        [(); 2].map(|()| tree_of(&world, "flat"))
    );
}

#[test]
fn members_that_escape_are_refused() {
    let world = World::new();
    world.folder("outside");
    let members = [
        ("f('../outside/x')", "escapes the root"),
        ("f(os.path.abspath('outside/x'))", "escapes the root"),
        (
            "l('up', os.path.abspath('outside'), tarfile.SYMTYPE); f('up/x')",
            "\"up\" is given twice",
        ),
        (
            "l('stolen', '../../etc/passwd', tarfile.LNKTYPE)",
            "escapes the root",
        ),
    ];
    for (calls, message) in members {
        let script = format!(
            "import tarfile, os\nt = tarfile.open('bad.tar', 'w')\ndef f(name): t.addfile(tarfile.TarInfo(name))\n\
             def l(name, to, kind): i = tarfile.TarInfo(name); i.type = kind; i.linkname = to; t.addfile(i)\n{calls}\nt.close()"
        );
        world.write("make.py", script);
        world.shell("python3 make.py");
        world.rockrun("pack bad.tar").expect(2).says(message);
    }
    assert_eq!(world.shell("ls outside"), "");
}

/// A root with Python and pytest, made of this machine's.
const PYTHON_ROOT: &str = r#"mkdir -p root/usr/{lib/python3/dist-packages,lib64,bin}; for d in bin lib lib64; do ln -s usr/$d root/$d; done
    python=$(readlink -f /usr/bin/python3); library=/usr/lib/$(basename $python); cp $python root/usr/bin/python3
    tar -C / -c --exclude=__pycache__ --exclude=test --exclude='config-*' ${library#/} | tar -C root -x
    for module in pytest _pytest pluggy iniconfig packaging attr py pygments; do
        cp -rL /usr/lib/python3/dist-packages/$module{,.py} root/usr/lib/python3/dist-packages 2>/dev/null || true; done
    for file in $(ldd $python $library/lib-dynload/* | grep -o '/[^ :]*\.so[.0-9]*' | grep -v dynload | sort -u); do cp -L --parents $file root; done"#;

const PYTEST: &str =
    "[[suite]]\nname = 'p'\nkind = 'pytest'\ncommand = ['python3', '-m', 'pytest']\n";

#[test]
fn a_root_file_system_pins_the_interpreter() {
    let world = World::new();
    world.shell(&format!("{PYTHON_ROOT}; touch root/pinned"));
    world.write(
        "dist/test_a.py",
        "import os\ndef test_root(): assert os.path.exists('/pinned') and not os.path.exists('/usr/bin/ls')",
    );
    world.pack(&format!("base = 'root'\n{PYTEST}"));
    world
        .results("t")
        .expect(0)
        .statuses("test_a.py::test_root=passed");
    world
        .rockrun("t --sandbox landlock")
        .expect(3)
        .says("a base image needs the namespace sandbox");
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn an_image_is_pinned_by_digest_with_its_whiteouts_applied() {
    let world = World::new();
    let (_registry, host) = servers::oci(&world);
    world.shell(&format!(
        r#"{PYTHON_ROOT}; mkdir -p root/opt/{{gone,emptied,replaced}} upper/opt/emptied; touch root/opt/{{gone,emptied,replaced}}/old root/opt/kept
           touch upper/opt/{{.wh.gone,replaced,emptied/+new,emptied/.wh..wh..opq}}
           tar -C root -c . | gzip -1 > 1; tar -C upper --sort=name -c . | zstd -q > 2
           echo '{{"architecture": "amd64", "os": "linux", "config": {{"Env": ["FROM_IMAGE=yes"]}}, "rootfs": {{"type": "layers", "diff_ids": []}}}}' > 0
           blob() {{ digest=sha256:$(sha256sum $1 | cut -c-64)
               to=$(curl -fsSi -X POST http://{host}/v2/py/blobs/uploads/ | tr -d '\r' | sed -n 's/^[Ll]ocation: //p'); curl -fsS -T $1 "$to&digest=$digest"
               echo "{{\"mediaType\": \"application/vnd.oci.image.$2\", \"digest\": \"$digest\", \"size\": $(stat -c %s $1)}}"; }}
           echo "{{\"schemaVersion\": 2, \"config\": $(blob 0 config.v1+json), \"layers\": [$(blob 1 layer.v1.tar+gzip), $(blob 2 layer.v1.tar+zstd)]}}" > manifest
           curl -fsS -T manifest -H 'Content-Type: application/vnd.oci.image.manifest.v1+json' http://{host}/v2/py/manifests/3"#
    ));
    let test = "import os, glob\ndef test_image():\n assert os.environ['FROM_IMAGE'] == 'yes'\n assert sorted(glob.glob('/opt/**', recursive=True)) == ['/opt/', '/opt/emptied', '/opt/emptied/+new', '/opt/kept', '/opt/replaced']";
    world.write("dist/test_a.py", test);
    world.pack(&format!("base = '{host}/py:3'\n{PYTEST}"));
    world.results("t").expect(0);
    world.rockrun("show t").says(&format!(
        "{host}/py@sha256:{}",
        &world.shell("sha256sum manifest")[..64]
    ));
}

//! One suite of checks for every kind of registry; deltas; and trust.

use std::thread;

use crate::support::{
    World, script_suite,
    servers::{self, Proxy},
};

/// Packs night `number` under the tag `t`: a library whose addresses move and whose name changes,
/// beside small files.
pub fn night(world: &World, number: u32) -> String {
    let mut library = vec![0; 18 << 20];
    fastrand::Rng::with_seed(1).fill(&mut library);
    library
        .as_chunks_mut::<4>()
        .0
        .iter_mut()
        .step_by(50)
        .for_each(|word| {
            *word = u32::from_le_bytes(*word)
                .wrapping_add(number * 64)
                .to_le_bytes()
        });
    library.splice(1000..1000, vec![7; number as usize * 100]);
    let _ = std::fs::remove_dir_all(world.path("dist/lib"));
    world.write(&format!("dist/lib/libx.so.1.{number}"), &library);
    world.write("dist/constant", "the same every night");
    world.write(
        &format!("dist/lib/new-{}", "n".repeat(number as usize)),
        number.to_string(),
    );
    let script = format!(
        "test $(cat lib/libx.* | wc -c) = {}; test $(cat lib/new-*) = {number}",
        library.len()
    );
    world.pack(&format!(
        "base = 'host'\n{}{}",
        script_suite("x", &script),
        script_suite("bad", "echo no; exit 1")
    ))
}

/// Pushes through `address`, and reads through `mirror`.
fn works_as_a_registry(mut world: World, address: &str, mirror: &str) -> World {
    world.set("ROCKRUN_REGISTRY", address);
    world.shell("ssh-keygen -q -t ed25519 -N '' -f key; echo \"ci $(cat key.pub)\" > signers");
    world.set("CI_COMMIT_SHA", "abc");
    let nights = [1, 2].map(|number| {
        let bundle = night(&world, number);
        world.rockrun("push t --sign key").expect(0);
        bundle
    });
    let run = world
        .results("t --publish --group nightly-1")
        .expect(1)
        .run()
        .to_owned();
    let racers: Vec<String> = (0..4)
        .map(|number| {
            world.pack(&format!(
                "base = 'host'\n{}",
                script_suite("x", &number.to_string())
            ))
        })
        .collect();
    thread::scope(|scope| {
        racers.iter().for_each(|bundle| {
            drop(scope.spawn(|| {
                world
                    .rockrun(&format!("push {} --tag raced", *bundle))
                    .expect(0)
            }))
        })
    });

    world.switch_store("host");
    world.set("ROCKRUN_REGISTRY", mirror);
    let first = world.results(&format!("{} -k x", nights[0])).expect(0);
    assert_eq!(first.json["source"]["commit"], "abc");
    world.set("ROCKRUN_ALLOWED_SIGNERS", "signers");
    assert!(
        !world
            .rockrun("pull t")
            .expect(0)
            .says(&nights[1])
            .says("B read")
            .err
            .contains("MB read")
    );
    world.results("t -k x").expect(0);
    world.env.remove("ROCKRUN_ALLOWED_SIGNERS");
    world
        .rockrun(&format!("replay {run} --expect identical"))
        .expect(0);
    world.rockrun("merge --group nightly-1").expect(1);
    world.rockrun("verify t").expect(0).says(mirror);
    let history = world.rockrun("show raced").expect(0).out;
    assert!(
        racers.iter().all(|bundle| history.contains(bundle)),
        "{history}"
    );
    world
        .rockrun("pull absent")
        .expect(3)
        .says("the tag `absent` is not in");
    if address == mirror {
        world.switch_store("third");
        world
            .rockrun(&format!("show {}", &nights[0][..9]))
            .expect(0);
        world.rockrun("show").says("raced");
    }
    world
}

#[test]
fn a_folder() {
    works_as_a_registry(World::new(), "registry", "registry");
}

#[test]
fn rockrun_serve_over_tls() {
    let mut world = World::new();
    world.shell("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key -out tls.crt -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false 2>&1");
    world.set("ROCKRUN_TOKEN", "write-secret");
    world.set("ROCKRUN_READ_TOKEN", "read-secret");
    let (_server, address) =
        world.serve("registry --listen 127.0.0.1:0 --tls-cert tls.crt --tls-key tls.key");
    world
        .rockrun(&format!("show --registry {address}"))
        .expect(3)
        .says("certificate");
    world.set("SSL_CERT_FILE", "tls.crt");
    let world = works_as_a_registry(world, &address, &address);
    assert_eq!(world.shell("grep -rlE '(write|read)-secret' . || true"), "");
}

#[test]
fn a_static_server() {
    let world = World::new();
    let (_nginx, address) = servers::nginx(&world, "registry", "client_max_body_size 0;");
    let world = works_as_a_registry(world, "registry", &address);
    world
        .rockrun("show abcdef")
        .expect(3)
        .says("give a whole hash or a tag");
    world
        .rockrun(&format!(
            "push {}",
            world.pack(&script_suite("new", "true"))
        ))
        .expect(3)
        .says("405");
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn a_bucket_and_two_servers_in_front_of_it() {
    let mut world = World::new();
    let _s3 = servers::s3(&mut world);
    let mut fronted = World::new();
    fronted.env.extend(
        world
            .env
            .clone()
            .into_iter()
            .filter(|(name, _)| name.starts_with("AWS_")),
    );
    let mut world = works_as_a_registry(world, "s3://bucket/direct", "s3://bucket/direct");
    world.rockrun("gc --keep 1").expect(0).says("removed");
    world.rockrun("verify t").expect(0);
    world.set("AWS_SECRET_ACCESS_KEY", "wrong");
    world.rockrun("pull t").expect(3).says("refuses");

    fronted.set("ROCKRUN_TOKEN", "write-secret");
    let [(_first, writes), (_second, reads)] =
        [(); 2].map(|()| fronted.serve("s3://bucket/fronted --listen 127.0.0.1:0"));
    works_as_a_registry(fronted, &writes, &reads);
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn an_oci_registry_with_a_docker_login() {
    let world = World::new();
    world.shell(r#"perl -e 'print "ci:", crypt("password", q($2b$04$......................)), "\n"' > htpasswd"#);
    let (_registry, host) =
        servers::oci_with(&world, "auth: {htpasswd: {realm: test, path: htpasswd}}");
    let address = format!("oci://{host}/team/nightly");
    world
        .rockrun(&format!("show --registry {address}"))
        .expect(3)
        .says("docker login");
    world.write(
        "home/.docker/config.json",
        format!(r#"{{"auths": {{"{host}": {{"auth": "Y2k6cGFzc3dvcmQ="}}}}}}"#),
    );
    works_as_a_registry(world, &address, &address)
        .rockrun("gc --keep 1")
        .expect(2)
        .says("only a folder or a bucket");
}

#[test]
fn a_host_takes_the_cheapest_way_and_a_bad_delta_costs_only_bytes() {
    let mut world = World::new();
    let nights: Vec<String> = (1..=4)
        .map(|number| {
            (
                night(&world, number),
                world.rockrun("push t --registry registry").expect(0),
            )
                .0
        })
        .collect();
    let (_nginx, address) = servers::nginx(&world, "registry", "");
    let proxy = Proxy::new(&address, true, |_, response| response);
    let mut cost_of_catching_up = |store: &str, damage: &str| {
        world.switch_store(store);
        world
            .rockrun(&format!("pull {} --registry registry", nights[0]))
            .expect(0);
        world.shell(damage);
        world
            .results(&format!("t -k x --registry {}", proxy.address))
            .expect(0);
        world
            .rockrun("verify t --local --registry registry")
            .expect(0);
        assert_eq!(
            world.shell(&format!("find {store}/files -size +1M | wc -l")),
            "2\n"
        );
        proxy.bytes()
    };
    assert!(cost_of_catching_up("missed-two-nights", "") < 100_000);
    assert!(
        cost_of_catching_up(
            "bad-base",
            "for file in $(find bad-base/files -size +1M); do echo >> $file; done"
        ) > 18 << 20
    );
    let flip = "for pack in $(find registry/packs -type f -size -20k); do printf XXXXXXXXXXXX | dd of=$pack bs=1 seek=40 conv=notrunc status=none; done";
    assert!(cost_of_catching_up("bad-delta", flip) > 18 << 20);
    assert!(cost_of_catching_up("no-delta", "truncate -s 20 registry/deltas/*") > 18 << 20);
}

#[test]
fn a_host_with_allowed_signers_runs_nothing_else() {
    let mut world = World::new();
    world.set("ROCKRUN_REGISTRY", "registry");
    world.shell("ssh-keygen -q -t ed25519 -N '' -f other; ssh-keygen -q -t ecdsa -N '' -f ci; echo \"ci namespaces=\\\"git,rockrun\\\" $(cat ci.pub)\" > signers");
    let hash = world.pack(&script_suite("x", "false"));
    world
        .rockrun(&format!("push {hash} --sign other"))
        .expect(0);
    let run = world
        .results(&format!("{hash} --publish"))
        .expect(1)
        .run()
        .to_owned();

    world.switch_store("host");
    world.install(&world.path("signers"), "host/allowed_signers");
    for line in [
        hash.clone(),
        format!("list {hash}"),
        format!("replay {run}"),
    ] {
        world
            .rockrun(&line)
            .expect(3)
            .says("is not signed by any key");
    }
    world.rockrun(&format!("push {hash} --sign ci")).expect(0);
    world.shell(&format!("tail -1 registry/signatures/{hash} | tr '|' '\\n' > sig; printf {hash} | ssh-keygen -Y verify -f signers -I ci -n rockrun -s sig"));
    let own = world.results(&hash).expect(1);
    world.rockrun(&format!("replay {}", own.run())).expect(1);
    world
        .rockrun(&format!("replay {run}"))
        .expect(3)
        .says("is not signed");
    world.write("host/allowed_signers", "ci cert-authority ssh-ed25519 AAAA");
    world.rockrun(&hash).expect(2).says("allowed_signers:1");
}

#[test]
fn a_token_does_not_follow_a_redirect_and_a_proxy_is_used() {
    let mut world = World::new();
    night(&world, 1);
    world.rockrun("push t --registry registry").expect(0);
    let (_files, files) = servers::nginx(&world, "registry", "");
    let elsewhere = Proxy::new(&files, true, |_, response| response);
    let (_front, front) = servers::nginx(
        &world,
        "registry",
        &format!(
            "if ($http_authorization != 'Bearer read-secret') {{ return 401; }} return 307 {}$uri;",
            elsewhere.address
        ),
    );
    world.set("ROCKRUN_READ_TOKEN", "read-secret");
    world.switch_store("host");
    world
        .rockrun(&format!("pull t --registry {front}"))
        .expect(0);
    assert!(
        elsewhere
            .seen
            .lock()
            .unwrap()
            .iter()
            .all(|(head, _)| !head.contains("secret"))
            && elsewhere.bytes() > 18 << 20
    );

    world.switch_store("behind-a-proxy");
    world.set("http_proxy", &elsewhere.address);
    world
        .rockrun(&format!("pull t --registry {files}"))
        .expect(0);
    assert!(elsewhere.bytes() > 18 << 20);
}

//! What hosted registries do that plain ones do not.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    time::{Duration, Instant},
};

use crate::support::{
    World, script_suite,
    servers::{self, Proxy},
};

fn two_nights(world: &World, registry: &str) -> [String; 2] {
    [1000, 1001].map(|lines| {
        world.shell(&format!("mkdir -p dist; seq {lines} > dist/data"));
        let bundle = world.pack(&format!("base = 'host'\n{}", script_suite("x", "cat data")));
        world
            .rockrun(&format!("push t --registry {registry}"))
            .expect(0);
        bundle
    })
}

fn response(status: &str, headers: &str, body: &str) -> Vec<u8> {
    let len = body.len();
    format!(
        "HTTP/1.1 {status}\r\n{headers}Connection: close\r\nContent-Length: {len}\r\n\r\n{body}"
    )
    .into()
}

/// Gives the token `pass` for the refresh token `identity`, as OAuth2 has it.
fn token_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}/token", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut reader = BufReader::new(&client);
            let lines = reader.by_ref().lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let len = head
                .iter()
                .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut form = String::new();
            reader
                .take(len.unwrap_or(0))
                .read_to_string(&mut form)
                .unwrap();
            let expected = [
                "grant_type=refresh_token",
                "refresh_token=identity",
                "service=tests",
                "scope=repository%3Anightly%3Apull",
            ];
            let answer = if expected
                .iter()
                .all(|field| form.split('&').any(|given| given == *field))
            {
                response("200 OK", "", r#"{"access_token": "pass"}"#)
            } else {
                response("401 Unauthorized", "", "")
            };
            client.write_all(&answer).unwrap();
        }
    });
    address
}

/// One tag of the registry's whole list, with a link to the next that only this server understands.
fn page_of_tags(head: &str, whole: &[u8]) -> Vec<u8> {
    let whole = str::from_utf8(whole).unwrap();
    let json = &whole[whole.find('{').unwrap()..=whole.rfind('}').unwrap()];
    let list: serde_json::Value = serde_json::from_str(json).unwrap();
    let tags = list["tags"].as_array().unwrap();
    let cursor = head.split_once("cursor=").map_or(0, |(_, rest)| {
        rest.split(' ').next().unwrap().parse().unwrap()
    });
    let mut link = String::new();
    if cursor + 1 < tags.len() {
        link = format!(
            "Link: </v2/nightly/tags/list?cursor={}>; rel=\"next\"\r\n",
            cursor + 1
        );
    }
    response(
        "200 OK",
        &link,
        &format!(r#"{{"tags": [{}]}}"#, tags[cursor]),
    )
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn an_oci_registry_with_identity_tokens_pages_and_a_rate_limit() {
    let mut world = World::new();
    let (_registry, host) = servers::oci(&world);
    let [_, newest] = two_nights(&world, &format!("oci://{host}/nightly"));
    let challenge = format!(
        "WWW-Authenticate: Bearer realm=\"{}\",service=\"tests\"\r\n",
        token_server()
    );
    let mut limited_since = None;
    let proxy = Proxy::new(&host, true, move |head, answer| {
        if !head.contains("authorization: Bearer pass") {
            return response("401 Unauthorized", &challenge, "");
        }
        match limited_since {
            None => {
                limited_since = Some(Instant::now());
                response("429 Too Many Requests", "Retry-After: 2\r\n", "")
            }
            Some(since) if since.elapsed() < Duration::from_secs(2) => {
                response("403 Forbidden", "", "")
            }
            _ if head.contains("/tags/list") => page_of_tags(head, &answer),
            _ => answer,
        }
    });
    let front = proxy.address.trim_start_matches("http://");
    world.switch_store("host");
    world.set("ROCKRUN_REGISTRY", format!("oci://{front}/nightly"));
    world.rockrun("pull t").expect(3).says("docker login");
    world.write(
        "home/.docker/config.json",
        format!(r#"{{"auths": {{"{front}": {{"identitytoken": "identity"}}}}}}"#),
    );
    world.rockrun("pull t").expect(0).says(&newest);
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn a_public_bucket_is_read_with_no_credentials() {
    let mut world = World::new();
    let _s3 = servers::s3(&mut world);
    let [oldest, newest] = two_nights(&world, "s3://public/nightly");
    two_nights(&world, "s3://bucket/nightly");
    world
        .rockrun("gc --keep 2 --registry s3://public/nightly")
        .expect(0)
        .says("archived");
    world.env.retain(|name, _| !name.contains("ACCESS_KEY"));
    world.switch_store("host");
    world
        .rockrun("pull t --registry s3://public/nightly")
        .expect(0)
        .says(&newest);
    world
        .results(&format!("{oldest} --registry s3://public/nightly"))
        .expect(0);
    world
        .rockrun("pull t --registry s3://bucket/nightly")
        .expect(3)
        .says("AWS_ACCESS_KEY_ID");
}

#[test]
fn a_log_that_is_cut_short_names_no_older_night() {
    let mut world = World::new();
    let [_, newest] = two_nights(&world, "registry");
    let log = world.read("registry/tags/t");
    let first_line = log.split_inclusive('\n').next().unwrap().to_owned();
    let (_nginx, address) = servers::nginx(&world, "registry", "");
    let mut cuts = 2;
    let proxy = Proxy::new(&address, true, move |head, answer| {
        if !head.starts_with("GET /tags/t ") || head.contains("range:") {
            return answer;
        }
        cuts -= 1;
        let body = if cuts >= 0 { &first_line } else { &log };
        format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}").into()
    });
    world.switch_store("host");
    world
        .rockrun(&format!("pull t --registry {}", proxy.address))
        .expect(0)
        .says(&newest);
}

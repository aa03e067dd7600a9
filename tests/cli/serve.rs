//! `rockrun serve`, on loopback.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use crate::support::{World, script_suite};

/// Sends one request, and returns the whole response.
pub fn request(address: &str, line: &str, headers: &str, body: &[u8]) -> String {
    let address = address
        .trim_start_matches("http://")
        .replace("0.0.0.0", "127.0.0.1");
    let mut stream = TcpStream::connect(&address).unwrap();
    let host = if headers.contains("Host:") {
        String::new()
    } else {
        format!("Host: {address}\r\n")
    };
    write!(
        stream,
        "{line} HTTP/1.1\r\n{host}{headers}Connection: close\r\nContent-Length: {}\r\n\r\n",
        body.len()
    )
    .unwrap();
    let mut response = Vec::new();
    // A server that refuses a request need not read all of it.
    let _ = stream.write_all(body);
    let _ = stream.read_to_end(&mut response);
    String::from_utf8_lossy(&response).into_owned()
}

fn status(address: &str, line: &str, headers: &str, body: &[u8]) -> u16 {
    request(address, line, headers, body)[9..12]
        .parse()
        .unwrap()
}

const WRITER: &str = "Authorization: Bearer write-secret\r\n";

#[test]
fn a_bundle_goes_through_the_server_to_an_empty_store() {
    let mut world = World::new();
    let hash = world.pack_gtest("A.pass", "");
    world.set("ROCKRUN_TOKEN", "write-secret");
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    world.set("ROCKRUN_REGISTRY", &address);
    assert_eq!(
        world.rockrun(&format!("push {hash} --tag nightly")).hash(),
        hash
    );
    world.rockrun("push t").expect(0).says(" 0 B sent");

    world.set("ROCKRUN_TOKEN", "wrong");
    world.switch_store("host");
    for reference in [&hash[..10], "nightly", &hash] {
        world.results(reference).expect(0).statuses("A.pass=passed");
    }
    world.rockrun("verify nightly").expect(0).says(&address);
    world.rockrun("show").expect(0).says("nightly");
    world
        .rockrun("nightly --publish")
        .expect(3)
        .says("does not know that token")
        .says("PASSED");
}

#[test]
fn uploads_are_checked() {
    let mut world = World::new();
    let hash = world.pack(&script_suite("x", "true"));
    world.set("ROCKRUN_TOKEN", "write-secret");
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    let (good, bundle) = (
        blake3::hash(b"content"),
        std::fs::read(world.path(&format!("store/objects/{hash}"))).unwrap(),
    );
    let table: [(String, &str, &[u8], u16); 9] = [
        (format!("PUT /packs/{good}"), "", b"content", 401),
        (format!("PUT /packs/{good}"), WRITER, b"contenT", 400),
        (format!("PUT /objects/{good}"), WRITER, b"content", 400),
        (format!("PUT /objects/{hash}"), WRITER, &bundle, 409),
        (format!("PUT /indexes/{good}"), WRITER, b"content", 409),
        ("PUT /packs/../../escape".into(), WRITER, b"content", 404),
        ("PUT /tags/t".into(), WRITER, b"content", 405),
        (
            "POST /tags/t".into(),
            WRITER,
            &format!("{hash} 1").into_bytes(),
            409,
        ),
        ("GET /packs/..%2f..%2frockrun.toml".into(), "", b"", 404),
    ];
    for (line, headers, body, expected) in table {
        assert_eq!(status(&address, &line, headers, body), expected, "{line}");
    }
    assert_eq!(world.shell("find registry -type f ! -path '*/locks/*'"), "");
    assert_eq!(
        status(&address, &format!("PUT /packs/{good}"), WRITER, b"content"),
        200
    );
    assert!(
        request(
            &address,
            &format!("GET /packs/{good}"),
            "Range: bytes=1-3\r\n",
            b""
        )
        .ends_with("\r\n\r\nont")
    );
}

#[test]
fn who_may_read() {
    let mut world = World::new();
    let reader = "Authorization: Bearer read-secret\r\n";
    let read = |address: &str, headers| status(address, "GET /tags/", headers, b"");
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    assert_eq!(
        [
            read(&address, ""),
            read(&address, "Host: rebound.example\r\n"),
            status(&address, "POST /tags/t", WRITER, b"")
        ],
        [200, 401, 403]
    );
    let (_server, address) = world.serve("registry --listen 0.0.0.0:0");
    assert_eq!(read(&address, ""), 401);
    let (_server, address) = world.serve("registry --listen 0.0.0.0:0 --public");
    assert_eq!(read(&address, ""), 200);
    world.set("ROCKRUN_TOKEN", "write-secret");
    world.set("ROCKRUN_READ_TOKEN", "read-secret");
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    let browser = "Authorization: Basic YW55OnJlYWQtc2VjcmV0\r\n";
    assert_eq!(
        ["", reader, WRITER, browser].map(|headers| read(&address, headers)),
        [401, 200, 200, 200]
    );
    assert_eq!(status(&address, "POST /tags/t", reader, b""), 401);
}

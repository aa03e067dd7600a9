//! Real servers on loopback, and a proxy that misbehaves.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Command, Stdio},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU16, Ordering},
    },
};

use super::{Running, World, eventually, fixtures};

/// Each is given out once, and lies below the range from which the kernel takes ports for clients.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> =
        LazyLock::new(|| AtomicU16::new(fastrand::u16(20_000..30_000)));
    loop {
        let port = NEXT.fetch_add(1, Ordering::Relaxed);
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

fn start(mut command: Command, port: u16) -> Running {
    let spawned = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let server = Running(
        spawned.unwrap_or_else(|why| panic!("cannot start {command:?}: {why}; run scripts/setup")),
    );
    eventually("the server listens", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    server
}

/// Serves a folder as static files. `more` goes in the `server` block.
pub fn nginx(world: &World, folder: &str, more: &str) -> (Running, String) {
    let (port, own) = (free_port(), world.folder("nginx").display().to_string());
    let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path '{own}';"))
        .concat();
    let server = format!(
        "listen 127.0.0.1:{port}; root '{}'; {more}",
        world.path(folder).display()
    );
    let config = format!(
        "daemon off; master_process off; pid '{own}/pid'; events {{}} http {{ access_log off; {temporary} server {{ {server} }} }}"
    );
    let config = world.write(&format!("nginx/{port}.conf"), config);
    (
        start(
            world.program(
                "/usr/sbin/nginx",
                &format!("-e stderr -c '{}'", config.display()),
            ),
            port,
        ),
        format!("http://127.0.0.1:{port}"),
    )
}

/// An OCI registry, and its `host:port`.
pub fn oci(world: &World) -> (Running, String) {
    oci_with(world, "")
}

pub fn oci_with(world: &World, more: &str) -> (Running, String) {
    let port = free_port();
    let config = format!(
        "version: 0.1\nstorage: {{filesystem: {{rootdirectory: '{}'}}}}\nhttp: {{addr: '127.0.0.1:{port}'}}\n{more}",
        world.folder("oci").display()
    );
    world.write("oci.yaml", config);
    (
        start(world.program("docker-registry", "serve oci.yaml"), port),
        format!("127.0.0.1:{port}"),
    )
}

/// SeaweedFS with a bucket named `bucket`, and one named `public` that anyone may read but not list.
/// The world gets explicit credentials and loopback endpoints.
pub fn s3(world: &mut World) -> (Running, tempfile::TempDir) {
    let identity = r#"{"identities": [{"name": "t", "credentials": [{"accessKey": "test-id", "secretKey": "test-secret"}], "actions": ["Admin", "Read", "Write", "List"]}, {"name": "anonymous", "actions": ["Read:public"]}]}"#;
    world.write("s3.json", identity);
    let (data, port) = (tempfile::tempdir().unwrap(), free_port());
    let ports: String = ["master", "volume", "filer"]
        .map(|part| {
            format!(
                " -{part}.port={} -{part}.port.grpc={}",
                free_port(),
                free_port()
            )
        })
        .concat();
    let line = format!(
        "server -dir={} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=50{ports} -s3 -s3.port={port} -s3.port.grpc={} -s3.config=s3.json",
        data.path().display(),
        free_port()
    );
    let server = start(
        world.program(fixtures::tools().join("services/bin/weed"), &line),
        port,
    );
    let endpoint = format!("http://127.0.0.1:{port}");
    for (name, value) in [
        ("AWS_ACCESS_KEY_ID", "test-id"),
        ("AWS_SECRET_ACCESS_KEY", "test-secret"),
        ("AWS_REGION", "us-east-1"),
        ("AWS_ENDPOINT_URL", &endpoint),
        ("AWS_METADATA_ENDPOINT", &endpoint),
    ] {
        world.set(name, value);
    }
    for bucket in ["bucket", "public"] {
        let create = format!(
            "-fsS --aws-sigv4 aws:amz:us-east-1:s3 --user test-id:test-secret -H x-amz-content-sha256:UNSIGNED-PAYLOAD -X PUT {endpoint}/{bucket}"
        );
        eventually("the bucket exists", || {
            super::finish(&mut world.program("curl", &create)).code == 0
        });
    }
    (server, data)
}

/// A Slurm controller, and two nodes with the features `red` and `blue`.
pub fn slurm(world: &mut World) -> [Running; 3] {
    let (ports, folder) = (
        [(); 3].map(|()| free_port()),
        world.folder("slurm").display().to_string(),
    );
    let (user, host) = (world.shell("id -un"), world.shell("uname -n | cut -d. -f1"));
    let (user, host) = (user.trim(), host.trim());
    let node = |name: &str, port| {
        format!(
            "NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=2 Features={name}"
        )
    };
    let settings = format!(
        "ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmctldPort={} SlurmUser={user} SlurmdUser={user} \
         AuthType=auth/none CredType=cred/none ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none \
         SelectType=select/cons_tres SlurmdParameters=config_overrides CommunicationParameters=NoCtldInAddrAny,NoInAddrAny \
         SchedulerParameters=batch_sched_delay=0,sched_interval=1 ReturnToService=2 MailProg=/bin/true StateSaveLocation={folder} \
         SlurmdSpoolDir={folder}/%n SlurmctldPidFile={folder}/pid SlurmdPidFile={folder}/%n.pid",
        ports[0]
    );
    let nodes = [
        node("red", ports[1]),
        node("blue", ports[2]),
        "PartitionName=all Nodes=ALL Default=YES\n".into(),
    ];
    let path = world.write(
        "slurm.conf",
        settings.replace(' ', "\n") + "\n" + &nodes.join("\n"),
    );
    world.set("SLURM_CONF", path.display());
    [
        ("slurmctld", "", ports[0]),
        ("slurmd", "-N red", ports[1]),
        ("slurmd", "-N blue", ports[2]),
    ]
    .map(|(daemon, options, port)| {
        start(
            world.program(format!("/usr/sbin/{daemon}"), &format!("-D {options}")),
            port,
        )
    })
}

/// What a [`Proxy`] does with a response, given the request's head and the whole response.
pub type Meddler = Box<dyn FnMut(&str, Vec<u8>) -> Vec<u8> + Send>;

/// Passes requests with no body on to a server, one to a connection.
pub struct Proxy {
    pub address: String,
    /// Each request's head, with the length of its response.
    pub seen: Arc<Mutex<Vec<(String, usize)>>>,
}

impl Proxy {
    /// With `ranges` off, the server is never told of one.
    pub fn new(
        server: &str,
        ranges: bool,
        meddle: impl FnMut(&str, Vec<u8>) -> Vec<u8> + Send + 'static,
    ) -> Self {
        let (listener, server) = (
            TcpListener::bind("127.0.0.1:0").unwrap(),
            server.trim_start_matches("http://").to_owned(),
        );
        let proxy = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            seen: Arc::default(),
        };
        let (seen, meddle) = (
            proxy.seen.clone(),
            Arc::new(Mutex::new(Box::new(meddle) as Meddler)),
        );
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let (server, seen, meddle) = (server.clone(), seen.clone(), meddle.clone());
                std::thread::spawn(move || {
                    let lines = BufReader::new(&client)
                        .lines()
                        .map_while(Result::ok)
                        .take_while(|line| !line.is_empty());
                    let head: String = lines
                        .filter(|line| ranges || !line.starts_with("range:"))
                        .map(|line| line + "\r\n")
                        .collect();
                    let (mut upstream, mut response) = (TcpStream::connect(&server)?, Vec::new());
                    write!(upstream, "{head}Connection: close\r\n\r\n")?;
                    upstream.read_to_end(&mut response)?;
                    let response = meddle.lock().unwrap()(&head, response);
                    seen.lock().unwrap().push((head, response.len()));
                    client.write_all(&response)
                });
            }
        });
        proxy
    }

    /// The bytes sent since this was last asked.
    pub fn bytes(&self) -> usize {
        self.seen
            .lock()
            .unwrap()
            .drain(..)
            .map(|(_, len)| len)
            .sum()
    }
}

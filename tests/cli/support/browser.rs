//! A real Chromium, driven through its DevTools protocol. It can resolve no name.

use std::{
    io::{BufRead, BufReader, Write},
    process::{ChildStdin, ChildStdout, Stdio},
};

use serde_json::{Value, json};

use super::{Running, World, eventually};

pub struct Browser {
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
    session: Option<String>,
    last_id: u64,
    _process: Running,
}

impl Browser {
    pub fn new(world: &World) -> Self {
        // The protocol runs over descriptors 3 and 4.
        // As root, Chromium starts only without its sandbox.
        let script = "[ $(id -u) != 0 ] || set -- --no-sandbox
            exec chromium \"$@\" --headless --disable-gpu --remote-debugging-pipe --no-first-run \
            --disable-background-networking --disable-component-update --disable-sync --disable-quic \
            '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' \
            3<&0 4>&1 </dev/null >/dev/null 2>&1";
        let mut command = world.program("sh", "-c");
        command
            .arg(script)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut browser = Self {
            requests: child.stdin.take().unwrap(),
            replies: BufReader::new(child.stdout.take().unwrap()),
            session: None,
            last_id: 0,
            _process: Running(child),
        };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attached = browser.call(
            "Target.attachToTarget",
            json!({"targetId": tab["targetId"], "flatten": true}),
        );
        browser.session = attached["sessionId"].as_str().map(String::from);
        browser
    }

    /// The result is null if the browser refuses, as it does between two pages.
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut request = json!({"id": self.last_id, "method": method, "params": params});
        if let Some(session) = &self.session {
            request["sessionId"] = json!(session);
        }
        write!(self.requests, "{request}\0").unwrap();
        loop {
            let mut message = Vec::new();
            self.replies.read_until(0, &mut message).unwrap();
            assert_eq!(message.pop(), Some(0), "chromium has ended");
            let mut reply: Value = serde_json::from_slice(&message).unwrap();
            if reply["id"] == self.last_id {
                return reply["result"].take();
            }
        }
    }

    #[track_caller]
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let mut reply = self.call(
            "Runtime.evaluate",
            json!({"expression": expression, "returnByValue": true}),
        );
        assert!(reply["exceptionDetails"].is_null(), "{expression}: {reply}");
        reply["result"]["value"].take()
    }

    #[track_caller]
    pub fn wait_until(&mut self, condition: &str) {
        eventually(condition, || self.evaluate(condition) == true);
    }

    /// Does something that leads to another page, and waits for that.
    #[track_caller]
    pub fn navigate(&mut self, action: impl FnOnce(&mut Self)) {
        self.evaluate("window.isLeft = true");
        action(self);
        self.wait_until("!window.isLeft && document.readyState == 'complete'");
        // Tests plant these tags in names and output.
        let planted = "document.querySelectorAll('img, main script:not([type])').length";
        assert_eq!(self.evaluate(planted), 0);
    }

    #[track_caller]
    pub fn open(&mut self, url: &str) {
        self.navigate(|browser| {
            browser.call("Page.navigate", json!({"url": url}));
        });
    }

    /// Follows the first link or button with this text.
    #[track_caller]
    pub fn follow(&mut self, text: &str) {
        let find = format!(
            "[...document.querySelectorAll('a[href], button')].find(a => a.textContent.includes({}))",
            json!(text)
        );
        assert!(
            self.evaluate(&format!("!!{find}")) == true,
            "no link {text} in {}",
            self.text()
        );
        self.navigate(|browser| {
            browser.evaluate(&format!("{find}.click()"));
        });
    }

    pub fn press(&mut self, key: &str, code: u32) {
        for kind in ["keyDown", "keyUp"] {
            let text = if key == "Enter" && kind == "keyDown" {
                "\r"
            } else {
                ""
            };
            self.call(
                "Input.dispatchKeyEvent",
                json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text}),
            );
        }
    }

    /// The text of each element that a selector finds, folded or not.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!(
            "[...document.querySelectorAll({})].map(e => e.textContent)",
            json!(selector)
        );
        serde_json::from_value(self.evaluate(&all)).unwrap()
    }

    pub fn text(&mut self) -> String {
        self.texts("main").concat()
    }

    #[track_caller]
    pub fn shows(&mut self, expected: &[&str]) {
        let text = self.text();
        for piece in expected {
            assert!(text.contains(piece), "no {piece:?} in {text}");
        }
    }
}

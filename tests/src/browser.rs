//! A headless Chromium in a namespace with no network, driven through its debugging pipe.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Namespace, deadline, programs, wait_until};

pub struct Browser {
    process: Child,
    answers: BufReader<ChildStdout>,
    session: Option<String>,
    last_id: u64,
    /// What the browser has told without being asked.
    pub events: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn open(page: &Path, [width, height]: [u32; 2]) -> Self {
        let profile = TempDir::new().expect("making the browser's directory");
        // In a PID namespace, so that its helpers end with it. The pipe is descriptors 3 and 4.
        let mut command = Namespace::create().command("timeout");
        command.args(["--signal=KILL", &(6 * deadline()).as_secs().to_string()]);
        command.args([
            "setpriv",
            "--pdeathsig=KILL",
            "unshare",
            "--pid",
            "--mount-proc",
            "--kill-child",
        ]);
        command.args([
            "sh",
            "-c",
            r#"exec "$@" 3<&0 4>&1 >/dev/null 2>&1 </dev/null"#,
            "sh",
        ]);
        command
            .arg(programs::tool("chromium"))
            .env("HOME", profile.path())
            .env("TMPDIR", profile.path());
        command.args([
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--remote-debugging-pipe",
        ]);
        command.args([
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
        ]);
        // A lab needs root, and Chromium's sandbox refuses it.
        command
            .arg("--no-sandbox")
            .arg(format!("--user-data-dir={}", profile.path().display()));
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("starting Chromium");
        let mut browser = Self {
            answers: BufReader::new(process.stdout.take().expect("a pipe")),
            process,
            session: None,
            last_id: 0,
            events: Vec::new(),
            _profile: profile,
        };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attached = browser.call(
            "Target.attachToTarget",
            json!({"targetId": target["targetId"], "flatten": true}),
        );
        browser.session = attached["sessionId"].as_str().map(Into::into);
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        browser.call("Emulation.setDeviceMetricsOverride", screen);
        browser.call("Network.enable", json!({}));
        browser.call("Runtime.enable", json!({}));
        browser.call(
            "Page.navigate",
            json!({"url": format!("file://{}", page.display())}),
        );
        wait_until("the page to load", || {
            browser.evaluate("location.protocol + document.readyState") == "file:complete"
        });
        browser
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.last_id += 1;
        let mut request = json!({"id": self.last_id, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            request["sessionId"] = session.as_str().into();
        }
        let input = self.process.stdin.as_mut().expect("a pipe");
        input
            .write_all(format!("{request}\0").as_bytes())
            .expect("writing to Chromium");
        loop {
            let mut message = Vec::new();
            self.answers
                .read_until(0, &mut message)
                .expect("reading from Chromium");
            assert_eq!(message.pop(), Some(0), "Chromium ended during {method}");
            let message: Value = serde_json::from_slice(&message).expect("a message of JSON");
            if message["id"] == self.last_id {
                assert!(message["error"].is_null(), "{request}: {message}");
                return message["result"].clone();
            }
            self.events.push(message);
        }
    }

    #[track_caller]
    pub fn evaluate(&mut self, script: &str) -> Value {
        let answer = self.call(
            "Runtime.evaluate",
            json!({"expression": script, "returnByValue": true}),
        );
        assert!(answer["exceptionDetails"].is_null(), "{script}: {answer}");
        answer["result"]["value"].clone()
    }

    /// With the mouse, in the middle of the element.
    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        let middle = self.evaluate(&format!(
            "{{ const it = document.querySelector({}); it.scrollIntoView({{block: 'nearest', inline: 'nearest'}});
                const box = it.getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2] }}",
            json!(selector)
        ));
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({"type": kind, "x": middle[0], "y": middle[1], "button": "left", "clickCount": 1});
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    /// As PNG.
    pub fn screenshot(&mut self) -> Vec<u8> {
        let picture = self.call("Page.captureScreenshot", json!({}));
        BASE64_STANDARD
            .decode(picture["data"].as_str().unwrap_or_default())
            .expect("base64")
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

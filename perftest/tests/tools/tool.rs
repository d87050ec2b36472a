//! Starts the tools, and waits for them with a deadline.

use serde_json::Value;
use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A file that is removed on drop.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new(content: impl AsRef<[u8]>) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!(
            "tools-{}-{}",
            std::process::id(),
            COUNT.fetch_add(1, Relaxed)
        );
        let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
        std::fs::write(&path, content).unwrap();
        Self(path)
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(&self.0).unwrap()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Calls `poll` until it gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(300);
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A command line, with none of the caller's settings.
pub struct Tool(Command);

pub fn perftest(words: &str) -> Tool {
    Tool::new(env!("CARGO_BIN_EXE_rucx_perftest"), words)
}

pub fn info(words: &str) -> Tool {
    Tool::new(env!("CARGO_BIN_EXE_rucx_info"), words)
}

/// A server on a free port of the loopback interface, and that port.
pub fn server() -> (Running, String) {
    let server = perftest("--bind 127.0.0.1 -p 0").start();
    let port = wait_for("the server's port", || {
        let text = server.errors.text();
        Some(
            text.split_once("on port ")?
                .1
                .split_once('\n')?
                .0
                .to_string(),
        )
    });
    (server, port)
}

impl Tool {
    fn new(program: &str, words: &str) -> Self {
        let mut command = Command::new(program);
        command.args(words.split_whitespace()).stdin(Stdio::null());
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with("UCX_") {
                command.env_remove(name);
            }
        }
        Self(command)
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn within(mut self, folder: &str) -> Self {
        self.0.current_dir(folder);
        self
    }

    pub fn file(mut self, option: &str, file: &Scratch) -> Self {
        self.0.arg(option).arg(&file.0);
        self
    }

    pub fn start(mut self) -> Running {
        let (output, errors) = (Scratch::new(""), Scratch::new(""));
        self.0.stdout(File::create(&output.0).unwrap());
        self.0.stderr(File::create(&errors.0).unwrap());
        Running {
            child: self.0.spawn().unwrap(),
            output,
            errors,
        }
    }

    /// Its standard output and standard error, once it has succeeded.
    #[track_caller]
    pub fn succeeds(self) -> (String, String) {
        self.start().succeeds()
    }

    /// Checks that it fails with a message that holds each of `words`.
    #[track_caller]
    pub fn fails(self, words: &[&str]) -> String {
        self.start().fails(words)
    }

    /// The results that it prints with `--json`.
    #[track_caller]
    pub fn results(mut self) -> Vec<Value> {
        self.0.arg("--json");
        let document: Value = serde_json::from_str(&self.succeeds().0).unwrap();
        assert_eq!(document["format_version"], 1);
        document["results"].as_array().unwrap().clone()
    }
}

/// A process that does not outlive its test.
pub struct Running {
    pub child: Child,
    pub output: Scratch,
    pub errors: Scratch,
}

impl Running {
    #[track_caller]
    fn code(&mut self) -> Option<i32> {
        wait_for("the tool to end", || self.child.try_wait().unwrap()).code()
    }

    #[track_caller]
    pub fn succeeds(mut self) -> (String, String) {
        assert_eq!(self.code(), Some(0), "{}", self.errors.text());
        (self.output.text(), self.errors.text())
    }

    /// Returns its standard output.
    #[track_caller]
    pub fn fails(mut self, words: &[&str]) -> String {
        let (code, errors) = (self.code(), self.errors.text());
        assert!(matches!(code, Some(1 | 2)), "{code:?}: {errors}");
        assert!(
            words.iter().all(|word| errors.contains(word)),
            "{words:?}: {errors}"
        );
        self.output.text()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

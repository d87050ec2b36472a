//! Where settings come from: the `ucx.conf` files, a program's own file, and the environment.

use super::{machine, names};
use crate::{Error, ErrorKind, Result, error};
use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// What the sources say, the later over the earlier.
#[derive(Default)]
pub(super) struct Variables {
    /// By name: the text, and the file and line as the start of a message.
    pub given: BTreeMap<String, (String, String)>,
    /// What could not be read of the `ucx.conf` files.
    pub faults: Vec<String>,
}

/// The folder above that of this library or program.
fn install_prefix() -> Option<PathBuf> {
    // SAFETY: zeroes are a valid `Dl_info`, and a name that `dladdr` gives lasts while this code is loaded.
    let name = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(install_prefix as *const _, &mut found);
        (!found.dli_fname.is_null()).then(|| CStr::from_ptr(found.dli_fname))
    };
    // For a program that is only its first argument.
    let name = OsStr::from_bytes(name?.to_bytes());
    let file = match std::env::args_os().next().is_some_and(|it| it == name) {
        true => std::env::current_exe(),
        false => std::fs::canonicalize(name),
    };
    Some(file.ok()?.ancestors().nth(2)?.into())
}

/// The name and the value of a line, which has no comment and is no heading.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let line = line.strip_prefix("export ").unwrap_or(line);
    let (name, value) = line.split_once(['=', ':'])?;
    Some((name.trim(), value.trim())).filter(|_| !name.trim().is_empty())
}

/// A comment starts with `#` or `;`, at the start of the line or of a word.
fn uncommented(line: &str) -> &str {
    let starts_word = |&at: &usize| at == 0 || line[..at].ends_with(char::is_whitespace);
    let mut marks = line.match_indices(['#', ';']).map(|(at, _)| at);
    line[..marks.find(starts_word).unwrap_or(line.len())].trim()
}

impl Variables {
    /// Adds each `ucx.conf` that UCX would read. As there, a bad line costs only itself.
    pub fn add_site_files(&mut self) -> Result<()> {
        let named = |name| std::env::var_os(name).map(PathBuf::from);
        let folders = [
            Some("/etc/ucx".into()),
            install_prefix().map(|prefix| prefix.join("etc/ucx")),
            named("HOME"),
            named("UCX_CONFIG_DIR"),
            Some(".".into()),
        ];
        for folder in folders.into_iter().flatten() {
            match self.read(&folder.join("ucx.conf")) {
                Ok(faults) => self.faults.extend(faults),
                Err(cause) if cause.kind() == ErrorKind::Exhausted => return Err(cause),
                Err(cause) => self.faults.push(cause.to_string()),
            }
        }
        Ok(())
    }

    /// Adds a file that a program has named, if it exists.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let faults = self.read(path)?;
        (faults.first()).map_or(Ok(()), |fault| Err(error!(InvalidInput, "{fault}")))
    }

    pub fn add_environment(&mut self) {
        for (name, text) in std::env::vars_os() {
            let [name, text] = [&name, &text].map(|it| it.to_string_lossy());
            if name.contains("UCX_") {
                self.given.insert(name.into(), (text.into(), String::new()));
            }
        }
    }

    /// Returns what is wrong with its lines.
    fn read(&mut self, path: &Path) -> Result<Vec<String>> {
        let file = path.display().to_string();
        match std::fs::read(path) {
            Ok(bytes) => Ok(self.parse(&file, &encoding_rs::UTF_8.decode(&bytes).0)),
            Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => Ok(Vec::new()),
            Err(cause) => Err(Error::os(format_args!("read {file}"), cause)),
        }
    }

    /// The rest of a `[section]` is skipped after a line that describes another kind of machine.
    pub fn parse(&mut self, file: &str, text: &str) -> Vec<String> {
        let (mut faults, mut skipping) = (Vec::new(), false);
        let lines = text.replace("\r\n", "\n");
        for (line, number) in lines.split(['\n', '\r']).map(uncommented).zip(1usize..) {
            let origin = format!("{file}, line {number}: ");
            match assignment(line) {
                _ if line.starts_with('[') && line.ends_with(']') => skipping = false,
                _ if line.is_empty() || skipping => {}
                None => faults.push(origin + "expected NAME=VALUE"),
                Some((name, value)) => match machine::is(name, value) {
                    Some(it_is) => skipping = !it_is,
                    None if name.contains("_UCX_") => {
                        self.given.insert(name.into(), (value.into(), origin));
                    }
                    None => _ = self.given.insert(names::full(name), (value.into(), origin)),
                },
            }
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> (Vec<String>, Vec<String>) {
        let mut variables = Variables::default();
        let faults = variables.parse("f", text);
        let shown = |(name, (text, _)): (_, (String, _))| format!("{name}={text}");
        (variables.given.into_iter().map(shown).collect(), faults)
    }

    #[test]
    fn an_untidy_file_reads_as_a_clean_one() {
        let clean = parse("UCX_NET_DEVICES=mlx5_0:1\nUCX_TLS=tcp\n");
        assert_eq!(clean.0, ["UCX_NET_DEVICES=mlx5_0:1", "UCX_TLS=tcp"]);
        for text in [
            "; site\r\n\r\n  UCX_TLS = tcp ; why\r\nUCX_NET_DEVICES: mlx5_0:1\t# fast",
            "[all]\rexport UCX_TLS=sm\rtls=tcp\rNET_DEVICES=mlx5_0:1",
        ] {
            assert_eq!(parse(text), clean, "{text}");
        }
    }

    #[test]
    fn a_section_for_another_machine_is_skipped_to_its_end() {
        let text = "[a]\nCPU vendor=Nobody\nUCX_A=1\n[b]\nCPU model=*\nUCX_B=2\nnonsense";
        let (given, faults) = parse(text);
        assert_eq!(given, ["UCX_B=2"]);
        assert_eq!(faults, ["f, line 7: expected NAME=VALUE"]);
    }
}

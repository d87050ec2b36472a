//! Batch files: each line is a name and the options of a test. Several files multiply, the first
//! changing slowest. Line ends, byte-order marks and the kind of white space make no difference.

use super::spec::{Draft, VERIFY};
use super::{misuse, refuse};
use lexopt::Arg::{Long, Short, Value};
use std::io::Read;
use std::path::{Path, PathBuf};
use ucs::{Error, Result};

const MAX_BYTES: u64 = 1 << 20;
const MAX_TESTS: usize = 100_000;

/// Every combination of one line from each file, on top of `base`. With no file, `base` alone.
pub fn expand(base: &Draft, files: &[PathBuf]) -> Result<Vec<Draft>> {
    let mut entries = vec![base.clone()];
    for file in files {
        let lines = lines(file)?;
        if entries.len() * lines.len() > MAX_TESTS {
            return refuse(format!(
                "the batch files multiply to more than {MAX_TESTS} tests"
            ));
        }
        let mut product = Vec::new();
        for entry in &entries {
            for line in &lines {
                let mut entry = entry.clone();
                entry.names.extend_from_slice(&line.names);
                entry.lines.extend_from_slice(&line.lines);
                entry.extend(&line.given)?;
                product.push(entry);
            }
        }
        entries = product;
    }
    Ok(entries)
}

fn lines(file: &Path) -> Result<Vec<Draft>> {
    let shown = file.display();
    let mut bytes = Vec::new();
    std::fs::File::open(file)
        .and_then(|opened| opened.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::os(format_args!("read the batch file {shown}"), cause))?;
    if bytes.len() as u64 > MAX_BYTES {
        return refuse(format!("{shown}: a batch file is at most 1 MiB"));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut entries = Vec::new();
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        // Files joined with `cat` have a mark in the middle, and DOS ends a file with ^Z.
        let words = line.split(|c: char| c.is_whitespace() || c == '\u{feff}' || c == '\x1a');
        let words: Vec<_> = words
            .filter(|word| !word.is_empty())
            .take_while(|word| !word.starts_with('#'))
            .collect();
        let Some(&name) = words.first() else { continue };
        let mut entry = Draft::default();
        entry.names.push(name.into());
        entry.lines.push(format!("{shown}, line {}", index + 1));
        options(&mut entry, &words).map_err(|cause| entry.blame(cause))?;
        entries.push(entry);
    }
    if entries.is_empty() {
        return refuse(format!(
            "{shown} has no tests; a line looks like: small -t tag_lat -s 8"
        ));
    }
    Ok(entries)
}

/// Reads a line's words, of which the first is its name.
fn options(draft: &mut Draft, words: &[&str]) -> Result<()> {
    if words.concat().contains(['\0', char::REPLACEMENT_CHARACTER]) {
        let remedy = "save the file as UTF-8, or as UTF-16 with a byte-order mark";
        return refuse(format!("its encoding is unknown; {remedy}"));
    }
    let name = words[0];
    if name.starts_with('-') || name.contains(char::is_control) {
        return refuse(format!(
            "a line starts with a name for the test, not {name:?}"
        ));
    }
    let mut parser = lexopt::Parser::from_iter(words);
    while let Some(word) = parser.next().map_err(misuse)? {
        match word {
            Short(letter) if Draft::has(letter) => draft.read(letter, &mut parser)?,
            Long("verify") => draft.set(VERIFY, "")?,
            Value(stray) => refuse(format!(
                "{stray:?} is no option; a line is a name of one word, then options"
            ))?,
            other => refuse(format!(
                "{}; a line takes only the options of a test, which -h lists",
                other.unexpected()
            ))?,
        }
    }
    Ok(())
}

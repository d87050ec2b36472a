//! Prints `ucp/api/ucp.h`, made by cbindgen from this crate's source.

use std::{error::Error, fs, io, path::Path};

/// The name of every type in `folder`: cbindgen would drop those that no function mentions.
fn type_names(folder: &Path) -> io::Result<Vec<String>> {
    let mut files = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    files.sort();
    let mut names = Vec::new();
    for file in files {
        for line in fs::read_to_string(file)?.lines() {
            if let ["pub", "enum" | "type", name, ..] = line.split(' ').collect::<Vec<_>>()[..] {
                names.push(name.into());
            }
        }
    }
    Ok(names)
}

fn main() -> Result<(), Box<dyn Error>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut config = cbindgen::Config::from_file(root.join("header/cbindgen.toml"))?;
    config.export.include = type_names(&root.join("src/abi"))?;
    let guard = config.include_guard.take().ok_or("no include guard")?;
    // cbindgen would close its guard before the trailer.
    config.header = config
        .header
        .map(|text| format!("{text}\n\n#ifndef {guard}\n#define {guard}"));
    let inline = fs::read_to_string(root.join("header/inline.h"))?;
    config.trailer = Some(format!("{inline}\n#endif"));
    let builder = cbindgen::Builder::new().with_config(config);
    builder
        .with_src(root.join("src/lib.rs"))
        .generate()?
        .write(io::stdout());
    Ok(())
}

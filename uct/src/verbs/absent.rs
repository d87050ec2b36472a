//! Stands in for the RDMA lanes in a build without them, and tells the user how to get them.

use ucs::{Error, error};

const REMEDY: &str = "rebuild rucx with `--features verbs` or `--features verbs-dlopen`";

/// Why there is no RDMA lane. The first call warns if the machine has devices for one.
pub(crate) fn unavailable() -> Error {
    static WARNED: std::sync::Once = std::sync::Once::new();
    WARNED.call_once(|| {
        let entries = std::fs::read_dir("/sys/class/infiniband").into_iter();
        let name = |entry: std::fs::DirEntry| entry.file_name().display().to_string();
        let names: Vec<_> = entries.flatten().flatten().map(name).collect();
        if !names.is_empty() {
            let names = names.join(", ");
            ucs::log!(
                WARN,
                "this build cannot use the RDMA devices {names}; {REMEDY}"
            );
        }
    });
    error!(Unsupported, "this build has no RDMA support; {REMEDY}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn both_lanes_say_how_to_rebuild() {
        let probes = crate::probe(&ucs::Settings::default()).into_iter();
        let reasons = probes.filter(|probe| ["rc_verbs", "dc"].contains(&probe.name));
        let reasons = reasons.map(|probe| probe.driver.err().unwrap().to_string());
        let helpful = reasons.filter(|why| why.contains("--features verbs"));
        assert_eq!(helpful.count(), 2);
    }
}

//! What UCX calls this machine, for the sections of a `ucx.conf` that apply to one kind.

use super::glob;
use std::io::{BufRead, BufReader};

/// Whether this machine fits a line of a section, if that is about the machine.
pub(super) fn is(name: &str, pattern: &str) -> Option<bool> {
    let cpu = || {
        let lines = std::fs::File::open("/proc/cpuinfo").map(|file| BufReader::new(file).lines());
        let first = lines.into_iter().flatten().map_while(Result::ok);
        vendor_and_model(&Vec::from_iter(first.take_while(|line| !line.is_empty())))
    };
    let found = match &*name.to_lowercase() {
        "cpu vendor" => cpu().0.into(),
        "cpu model" => cpu().1.into(),
        "product name" => std::fs::read_to_string("/sys/devices/virtual/dmi/id/product_name")
            .unwrap_or("unknown".into()),
        _ => return None,
    };
    Some(glob(&pattern.to_lowercase(), &found.trim().to_lowercase()))
}

/// From the lines that `/proc/cpuinfo` has for one CPU.
fn vendor_and_model(lines: &[String]) -> (&'static str, &'static str) {
    let field = |name| {
        let mut fields = lines.iter().filter_map(|line| line.split_once(':'));
        (fields.find(|it| it.0.trim() == name)).map_or("", |it| it.1.trim())
    };
    let vendor = match (field("vendor_id"), field("CPU implementer")) {
        ("GenuineIntel", _) => "Intel",
        ("AuthenticAMD", _) => "AMD",
        ("CentaurHauls" | "Shanghai", _) => "Zhaoxin",
        (_, "0x46") => "Fujitsu ARM",
        (_, "0x41" | "0x4e") => "Nvidia",
        (_, "") => "unknown",
        _ => "Generic ARM",
    };
    let [family, model] = ["cpu family", "model"].map(|name| field(name).parse().unwrap_or(0));
    let model = match (vendor, family, model, field("CPU part")) {
        ("Intel", 6, 0x1a | 0x1e | 0x1f | 0x2e, _) => "Nehalem",
        ("Intel", 6, 0x25 | 0x2c | 0x2f, _) => "Westmere",
        ("Intel", 6, 0x2a | 0x2d, _) => "SandyBridge",
        ("Intel", 6, 0x3a | 0x3e, _) => "IvyBridge",
        ("Intel", 6, 0x3c | 0x3f | 0x45 | 0x46, _) => "Haswell",
        ("Intel", 6, 0x3d | 0x47 | 0x4f | 0x56, _) => "Broadwell",
        ("Intel", 6, 0x4e | 0x55 | 0x5e, _) => "Skylake",
        ("Intel", 6, 0x6a | 0x6c | 0x7e, _) => "Icelake",
        ("Intel", 6, 0xcf, _) => "Emerald Rapids",
        ("AMD", 0x17, 0x01 | 0x29, _) => "Naples",
        ("AMD", 0x17, 0x31, _) => "Rome",
        ("AMD", 0x19, 0x00 | 0x01, _) => "Milan",
        ("AMD", 0x19, 0x11 | 0x90, _) => "Genoa",
        ("AMD", 0x1a, ..) => "Turin",
        ("Nvidia", .., "0xd4f") => "Grace",
        ("Nvidia", .., "0x010") => "Vera",
        ("Fujitsu ARM", .., "0x001") => "FUJITSU-A64FX",
        ("Fujitsu ARM", .., "0x003") => "FUJITSU-MONAKA",
        (.., "") => "unknown",
        _ => "ARM 64-bit",
    };
    (vendor, model)
}

#[cfg(test)]
mod tests {
    #[test]
    fn cpus_have_the_names_that_ucx_gives_them() {
        let milan = "vendor_id\t: AuthenticAMD|cpu family\t: 25|model name\t: EPYC|model\t\t: 1";
        let grace = "CPU implementer\t: 0x41|CPU part\t: 0xd4f";
        let names = [milan, grace, ""]
            .map(|text| super::vendor_and_model(&Vec::from_iter(text.split('|').map(Into::into))));
        let unknown = ("unknown", "unknown");
        assert_eq!(names, [("AMD", "Milan"), ("Nvidia", "Grace"), unknown]);
    }
}

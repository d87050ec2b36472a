//! Which lanes the settings and the build allow.

use ucs::Settings;
use uct::probe;

#[test]
fn a_lane_is_left_out_only_with_all_its_transports() {
    for (list, lanes) in [
        ("^xpmem,posix,rc_x,ud", "self shm tcp rc_verbs dc"),
        ("^posix,^sysv,^rc_x,^rc_v", "self tcp dc"),
        ("^ib,ud:aux,mm", "self tcp"),
        ("rc,sm,cuda_copy", "shm rc_verbs"),
        ("xpmem,\\tcp,ud:aux", "shm tcp"),
        ("ud", "rc_verbs dc"),
        ("UD_V,cma", "rc_verbs"),
    ] {
        let mut settings = Settings::default();
        settings.set("TLS", list).unwrap();
        let wanted = probe(&settings).into_iter().filter(|probe| probe.wanted);
        assert_eq!(Vec::from_iter(wanted.map(|it| it.name)).join(" "), lanes);
    }
}

#[cfg(not(any(feature = "verbs", feature = "verbs-dlopen")))]
#[test]
fn both_lanes_say_how_to_rebuild() {
    let probes = probe(&Settings::default()).into_iter();
    let reasons = probes.filter(|probe| ["rc_verbs", "dc"].contains(&probe.name));
    let reasons = reasons.map(|probe| probe.driver.err().unwrap().to_string());
    let helpful = reasons.filter(|why| why.contains("--features verbs"));
    assert_eq!(helpful.count(), 2);
}

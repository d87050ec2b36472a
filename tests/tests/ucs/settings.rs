//! The values of settings, as people type them.

use std::time::Duration;
use ucs::Settings;
use ucs::settings::{format_size, glob, names_device, parse_size};

/// The defaults, changed by lines of `NAME=VALUE`.
fn with(lines: &str) -> Settings {
    let mut settings = Settings::default();
    for line in lines.lines() {
        let (name, text) = line.split_once('=').unwrap();
        settings.set(name, text).unwrap();
    }
    settings
}

#[test]
fn sizes_read_as_people_type_them() {
    for (text, size) in [
        ("0", 0),
        ("8k", 8192),
        (" 8 KB ", 8192),
        ("1MiB", 1 << 20),
        ("1.5m", 3 << 19),
        ("INF", usize::MAX),
    ] {
        assert_eq!(parse_size(text).unwrap(), size, "{text}");
        assert_eq!(parse_size(&format_size(size)).unwrap(), size);
    }
    let bad_numbers = ["", "k", "-1", "1.024", "1,024", "99999999999T", "1..2k"];
    for text in bad_numbers.into_iter().chain(["8 kg", "5inf"]) {
        assert!(parse_size(text).is_err(), "{text}");
    }
}

#[test]
fn times_read_with_their_units() {
    for (text, millis) in [
        ("500ms", 500),
        ("1.5 s", 1500),
        ("2", 2000),
        ("2m", 120_000),
        ("1000us", 1),
        ("5e-3", 5),
        ("20000000.00us", 20_000),
    ] {
        let time = with(&format!("RC_TIMEOUT={text}")).rc_timeout;
        assert_eq!(time, Duration::from_millis(millis));
    }
    assert!(Settings::default().set("RC_TIMEOUT", "soon").is_err());
}

#[test]
fn lists_choose_and_leave_out() {
    for (text, chosen) in [
        ("all", [true, true]),
        ("eth*, ib0", [true, false]),
        ("^eth[01]", [false, true]),
        ("^ib0,^lo", [true, false]),
        ("", [false, false]),
    ] {
        let filter = with(&format!("SHM_DEVICES={text}")).shm_devices;
        let allowed = ["eth0", "lo"].map(|name| filter.allows(|item| glob(item, name)));
        assert_eq!(allowed, chosen, "{text}");
    }
}

#[test]
fn a_port_is_named_by_its_device_or_a_range_too() {
    let naming = [
        "mlx5_10:1",
        "mlx5_10",
        "mlx5_[8-11]:1",
        "mlx5_[8-11]",
        "mlx*",
    ];
    assert!(naming.iter().all(|item| names_device(item, "mlx5_10:1")));
    let others = ["mlx5_1", "mlx5_10:2", "mlx5_[0-9]", "mlx5_[8-11]:2"];
    assert!(!others.iter().any(|item| names_device(item, "mlx5_10:1")));
}

#[test]
fn every_listed_value_reads_back() {
    let odd = "RNDV_THRESH=intra:8k\nSHM_DEVICES=\nKEEPALIVE_INTERVAL=inf\nTCP_PORT_RANGE=7-9";
    for settings in [Settings::default(), with(odd)] {
        settings.validate().unwrap();
        let mut copy = Settings::default();
        for entry in settings.entries() {
            copy.set(entry.name, &entry.value).unwrap();
        }
        assert_eq!(copy, settings);
    }
}

#[test]
fn a_bad_value_names_its_variable_and_changes_nothing() {
    let mut settings = Settings::default();
    for (name, text) in [
        ("ZCOPY_THRESH", "lots"),
        ("RNDV_THRESH", "1,024"),
        ("RNDV_THRESH", "intra:1k,outer:2k"),
        ("RC_RETRY_COUNT", "often"),
        ("PEER_TIMEOUT", "1ms"),
        ("TCP_PORT_RANGE", "9-7"),
        ("TLS", "^"),
        ("TSL", "tcp"),
        ("TUNING", "fast"),
    ] {
        let message = settings.set(name, text).unwrap_err().to_string();
        assert!(message.contains(&format!("UCX_{name}")), "{message}");
        assert!(message.contains(text), "{message}");
    }
    assert_eq!(settings, Settings::default());
}

#[test]
fn the_rendezvous_threshold_may_differ_within_a_host() {
    for (text, sizes) in [
        ("intra:auto,inter:auto", [None, None]),
        ("intra:8k,inter:64k", [Some(8 << 10), Some(64 << 10)]),
        ("inter:1k, 2k", [Some(2 << 10), Some(1 << 10)]),
        ("-1", [Some(usize::MAX); 2]),
    ] {
        let settings = with(&format!("RNDV_THRESH={text}"));
        assert_eq!([true, false].map(|it| settings.rndv_thresh_for(it)), sizes);
    }
}

#[test]
fn a_value_beyond_a_device_is_kept_until_one_is_used() {
    let text = "RC_RETRY_COUNT=16\nRC_TX_QUEUE_LEN=32768\nKEEPALIVE_INTERVAL=inf";
    let given = with(text);
    let (used, changes) = given.for_rdma();
    assert_eq!((given.rc_retry_count, used.rc_retry_count), (16, 7));
    assert_eq!(used.keepalive_interval, Duration::from_secs(86_400));
    assert_eq!((used.rc_tx_queue_len, changes.len()), (16_384, 2));
}

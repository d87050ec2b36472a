//! Settings and files that were written for UCX, as a whole program meets them.

use crate::tool::{Scratch, Tool, info, perftest};

fn talk() -> Tool {
    perftest("--local -t tag_lat -n 3 -w 1")
}

#[test]
fn each_ucx_conf_counts_over_the_one_before_and_a_variable_over_all() {
    let root = format!(
        "{}/conf-{}",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let wide = "\u{feff}UCX_ZCOPY_THRESH=2k\r\nUCX_RNDV_THRESH=2k\r\nUCX_REGISTER_THRESH=2k\r\n";
    let files = [
        (
            "home",
            b"UCX_BCOPY_THRESH=1k\nUCX_ZCOPY_THRESH=bad\noops\n".to_vec(),
        ),
        (
            "named",
            wide.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ),
        (
            "here",
            b"[x]\nUCX_RNDV_THRESH=3k\nUCX_REGISTER_THRESH=3k".to_vec(),
        ),
    ];
    let [home, named, here] = files.map(|(name, bytes)| {
        let folder = format!("{root}/{name}");
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(format!("{folder}/ucx.conf"), bytes).unwrap();
        folder
    });
    let tool = info("-c -F thresh").env("HOME", &home).within(&here);
    let tool = tool.env("UCX_CONFIG_DIR", &named);
    let (text, warnings) = tool.env("UCX_REGISTER_THRESH", "4k").succeeds();
    std::fs::remove_dir_all(root).unwrap();
    for (name, size) in ["BCOPY", "ZCOPY", "RNDV", "REGISTER"].into_iter().zip(1..) {
        assert!(
            text.contains(&format!("UCX_{name}_THRESH={size}K")),
            "{text}"
        );
    }
    assert!(warnings.contains("home/ucx.conf, line 3"), "{warnings}");
}

#[test]
fn each_mistake_is_one_warning_and_the_rest_is_silent() {
    let site = || {
        let tool = info("-d").env("UCX_TLS", "sm,tcp,cuda_ipc,tpc");
        let tool = tool.env("UCX_NET_DEVICES", "lo,absent_0:1");
        let tool = tool.env("UCX_MEMTYPE_CACHE", "n").env("UCX_IB_SL", "99");
        tool.env("UCX_RNDV_TRESH", "1k")
    };
    let (_, warnings) = site().succeeds();
    assert_eq!(warnings.lines().count(), 3, "{warnings}");
    for word in [
        "names tpc",
        "names absent_0:1",
        "nearest is UCX_RNDV_THRESH",
    ] {
        assert!(warnings.contains(word), "{warnings}");
    }
    let quiet = site().env("UCX_WARN_UNUSED_ENV_VARS", "n");
    assert_eq!(quiet.env("UCX_WARN_INVALID_CONFIG", "n").succeeds().1, "");
}

#[test]
fn what_a_site_sets_for_hardware_that_is_absent_does_no_harm() {
    let tool = talk()
        .env("UCX_ATOMIC_MODE", "device")
        .env("UCX_TLS", "^ib");
    let tool = tool.env("UCX_RC_RETRY_COUNT", "16");
    assert_eq!(tool.env("UCX_KEEPALIVE_INTERVAL", "inf").results().len(), 1);
    let (text, _) = info("-d").env("UCX_SHM_DEVICES", "").succeeds();
    assert!(text.contains("shm: unavailable: left out by UCX_SHM_DEVICES="));
    let (text, _) = info("-d").env("UCX_TLS", "^cma").succeeds();
    assert!(text.contains("single-copy reads: unavailable") && text.contains("lane shm\n"));
}

#[test]
fn the_threshold_within_a_host_is_that_of_shm() {
    for (lane, size) in [("shm", 1024), ("tcp", 2048)] {
        let tool = info(&format!("-p -t {lane}"));
        let (text, _) = tool.env("UCX_RNDV_THRESH", "intra:1k,inter:2k").succeeds();
        assert!(text.contains(&format!("rendezvous from {size}")), "{text}");
    }
}

#[test]
fn the_log_file_shows_the_protocols_and_only_an_endpoint_is_a_use() {
    let log = Scratch::new("");
    let logging = |tool: Tool| {
        let tool = tool.env("UCX_LOG_FILE", log.0.to_str().unwrap());
        let tool = tool.env("UCX_LOG_LEVEL", "info");
        let (_, errors) = tool.env("UCX_PROTO_INFO", "*tag*").succeeds();
        assert!(!errors.contains("INFO"), "{errors}");
        log.text()
    };
    let text = logging(info("-p"));
    assert!(text.contains("carried nothing") && !text.contains("is in use"));
    let text = logging(talk());
    assert!(text.contains("is in use, on the lane shm"), "{text}");
    assert!(text.contains("rucx shm: tag: short") && !text.contains(": put"));
}

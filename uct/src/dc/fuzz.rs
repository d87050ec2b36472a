//! Feeds arbitrary bytes to the parsers of both RDMA lanes.

use super::greeting::Greeting;
use crate::verbs::Prefix;

/// Reads the bytes as a message's prefix, and as a greeting, which holds a whole RDMA address.
pub fn fuzz_rdma_messages(bytes: &[u8]) {
    for signed in [false, true] {
        if let Some((prefix, body)) = Prefix::read(signed, bytes.into()) {
            let len = Prefix::len(signed, prefix.header.used().len());
            assert_eq!(len + body.len(), bytes.len());
        }
    }
    if let Ok(greeting) = Greeting::read(bytes) {
        let written = greeting.write();
        let again = Greeting::read(&written).map(|again| again.write());
        assert_eq!(again.ok(), Some(written));
    }
}

#[test]
fn any_one_wrong_byte_is_survived() {
    // With every byte 1 it is a question, from a lane with one port.
    assert!(Greeting::read(&[1; 200]).is_ok());
    for (at, byte) in (0..200).flat_map(|at| [0, 2, 4, 5, 255].map(|byte| (at, byte))) {
        let mut bytes = [1; 200];
        bytes[at] = byte;
        fuzz_rdma_messages(&bytes);
    }
}

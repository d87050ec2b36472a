//! Feeds arbitrary bytes to the parsers of both RDMA lanes.

use super::greeting::Greeting;
use crate::verbs::{Label, split_word};

/// Reads the bytes as a message behind its label, and as a greeting, which holds a whole RDMA address.
pub fn fuzz_rdma_messages(bytes: &[u8]) {
    if let Some((label, rest)) = split_word(bytes.into())
        && let Some((header, body)) = Label(label as u32).read(rest)
    {
        assert_eq!(8 * header.used().len() + body.len(), rest.len());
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

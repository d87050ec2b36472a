//! What client and server say to each other, and its wire form: a greeting with a version, then
//! messages that are parsed as untrusted. Each is a bounded length of four bytes, and MessagePack.

use serde::{Deserialize, Serialize};
use std::io::{self, Read};
use std::ops::Range;
use ucs::{Error, Result, error};

/// The program's name, and then the version of these messages.
pub const GREETING: [u8; 16] = *b"rucx_perftest\0\x02\0";
const NAME_LEN: usize = 14;
const MAX_LEN: usize = 64 << 10;

/// One step of the conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// Start the test that these options describe.
    Test(Vec<(char, String)>),
    /// The address of a worker, a lane or some memory, or a key.
    Address(Vec<u8>),
    /// Get ready for these iterations.
    Round(Range<u64>),
    /// The sender has done what the other side waits for.
    Done,
    /// This test has no more rounds.
    End,
    /// There are no more tests.
    Bye,
    /// The sender gives up, for this reason.
    Failed(String),
}

/// Checks the other side's greeting.
pub fn check_greeting(theirs: [u8; 16]) -> Result<()> {
    let [version, ours] = [theirs, GREETING].map(|it| u16::from_le_bytes([it[14], it[15]]));
    if theirs[..NAME_LEN] != GREETING[..NAME_LEN] {
        return Err(error!(Malformed, "it is not rucx_perftest"));
    }
    if version != ours {
        return Err(error!(
            Malformed,
            "it speaks version {version} of the control protocol, and this side {ours}; run one release on both"
        ));
    }
    Ok(())
}

impl Message {
    /// Reports `cause`, or as much of it as fits.
    pub fn failed(cause: &Error) -> Self {
        Self::Failed(cause.to_string().chars().take(MAX_LEN / 5).collect())
    }

    /// The bytes that carry it to the other side's `thread`.
    pub fn encode(&self, thread: usize) -> Result<Vec<u8>> {
        let body = rmp_serde::to_vec(&(thread, self)).ok();
        let body = body.filter(|body| body.len() <= MAX_LEN);
        let body =
            body.ok_or_else(|| error!(InvalidInput, "a test's options are at most 64 KiB"))?;
        Ok([&(body.len() as u32).to_le_bytes()[..], &body].concat())
    }

    /// Reads the next message, and the thread that it is for.
    pub fn read(from: &mut impl Read) -> io::Result<(usize, Self)> {
        let mut len = [0; 4];
        from.read_exact(&mut len)?;
        let len = u32::from_le_bytes(len) as usize;
        let refuse = |why| io::Error::other(format!("a message of {len} bytes is {why}"));
        if len > MAX_LEN {
            return Err(refuse("too long".into()));
        }
        let mut body = vec![0; len];
        from.read_exact(&mut body)?;
        rmp_serde::from_slice(&body).map_err(|cause| refuse(format!("malformed: {cause}")))
    }
}

//! The side channel of listeners: a client sends one greeting to a socket address, and the server
//! accepts it with one reply or rejects it. Both are opaque and at most 8 KiB long.
//!
//! No call blocks. Poll an [`Acceptor`] or a [`Dialler`] when its descriptor is readable, and when
//! the time that its `wake_in` gave has passed.

mod acceptor;
mod dialler;

pub use acceptor::{Acceptor, Caller};
pub use dialler::{Answer, Dialler};

use crate::inet::message::{Kind, MAX_PAYLOAD};
use ucs::{Result, error};

/// The message that carries a greeting or a reply.
fn wrap(kind: Kind, name: &str, payload: &[u8]) -> Result<Vec<u8>> {
    match payload.len() {
        ..=MAX_PAYLOAD => Ok(kind.with(payload)),
        len => Err(error!(
            InvalidInput,
            "the {name} is {len} bytes long, but at most {MAX_PAYLOAD} fit"
        )),
    }
}

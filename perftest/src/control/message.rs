//! What client and server say to each other, and its wire form: a greeting with a version, then
//! messages of bounded length that are parsed as untrusted.

use std::io::{self, Read};
use std::ops::Range;
use ucs::codec::Reader;
use ucs::{Result, error};

/// The program's name, and then the version of these messages.
pub const GREETING: [u8; 16] = *b"rucx_perftest\0\x01\0";
const NAME_LEN: usize = 14;
const MAX_LEN: usize = 64 << 10;

/// One step of the conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// Start the test that these options describe.
    Test(Vec<(char, String)>),
    /// An address or a key.
    Card(Vec<u8>),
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
    let version = |greeting: [u8; 16]| u16::from_le_bytes([greeting[14], greeting[15]]);
    if theirs[..NAME_LEN] != GREETING[..NAME_LEN] {
        return Err(error!(Malformed, "it is not rucx_perftest"));
    }
    if theirs != GREETING {
        return Err(error!(
            Malformed,
            "it speaks version {} of the control protocol, and this side {}; run one release on both",
            version(theirs),
            version(GREETING)
        ));
    }
    Ok(())
}

impl Message {
    /// The bytes that carry it to the other side's `thread`.
    pub fn encode(&self, thread: usize) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        let kind = match self {
            Self::Test(options) => {
                for (letter, text) in options {
                    body.extend(u32::from(*letter).to_le_bytes());
                    body.extend((text.len() as u32).to_le_bytes());
                    body.extend(text.bytes());
                }
                0u16
            }
            Self::Card(bytes) => {
                body.extend(bytes);
                1
            }
            Self::Round(round) => {
                body.extend(
                    [round.start, round.end]
                        .map(u64::to_le_bytes)
                        .as_flattened(),
                );
                2
            }
            Self::Done => 3,
            Self::End => 4,
            Self::Bye => 5,
            Self::Failed(why) => {
                body.extend(why.bytes().take(MAX_LEN));
                6
            }
        };
        if body.len() > MAX_LEN {
            return Err(error!(InvalidInput, "a test's options are at most 64 KiB"));
        }
        let (len, thread) = (body.len() as u32, thread as u16);
        let head = [
            &len.to_le_bytes()[..],
            &kind.to_le_bytes(),
            &thread.to_le_bytes(),
        ];
        Ok([head.concat(), body].concat())
    }

    /// Reads the next message, and the thread that it is for.
    pub fn read(from: &mut impl Read) -> io::Result<(usize, Self)> {
        let mut head = [0; 8];
        from.read_exact(&mut head)?;
        let [len @ .., k0, k1, t0, t1] = head;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_LEN {
            return Err(io::Error::other(format!(
                "a message of {len} bytes is too long"
            )));
        }
        let mut body = vec![0; len];
        from.read_exact(&mut body)?;
        let message = Self::decode(u16::from_le_bytes([k0, k1]), &body);
        Ok((
            u16::from_le_bytes([t0, t1]).into(),
            message.map_err(io::Error::other)?,
        ))
    }

    fn decode(kind: u16, body: &[u8]) -> Result<Self> {
        let mut reader = Reader::new("control message", body);
        Ok(match kind {
            0 => {
                let mut options = Vec::new();
                while !reader.rest().is_empty() {
                    let letter = char::from_u32(reader.u32()?).unwrap_or_default();
                    let len = reader.u32()? as usize;
                    options.push((letter, printable(reader.bytes(len)?)));
                }
                Self::Test(options)
            }
            1 => Self::Card(body.into()),
            2 => Self::Round(reader.u64()?..reader.u64()?),
            3 => Self::Done,
            4 => Self::End,
            5 => Self::Bye,
            6 => Self::Failed(printable(body)),
            _ => return Err(error!(Malformed, "there is no message of kind {kind}")),
        })
    }
}

/// The other side's text may reach a terminal, so it carries no control characters.
fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_read_back_and_cut_ones_are_errors() {
        for message in [
            Message::Test(vec![('t', "get".into()), ('✓', String::new())]),
            Message::Card(vec![1, 2, 3]),
            Message::Round(3..9),
            Message::Failed("why".into()),
            Message::Bye,
        ] {
            let bytes = message.encode(7).unwrap();
            assert_eq!(Message::read(&mut &bytes[..]).unwrap(), (7, message));
            assert!((0..bytes.len()).all(|len| Message::read(&mut &bytes[..len]).is_err()));
        }
    }

    #[test]
    fn an_overlong_message_is_refused_unread() {
        let cause = Message::read(&mut &[0xff; 8][..]).unwrap_err();
        assert!(cause.to_string().contains("too long"), "{cause}");
    }
}

//! The word that travels with an active message.

/// The longest header of an active message.
pub const MAX_AM_HEADER: usize = (1 << 14) - 1;

/// The handler's id (16 bits), the header's length (14), two flags, and in the upper half the reply
/// endpoint.
#[derive(Clone, Copy, Default)]
pub(super) struct Label(pub u64);

impl Label {
    const REPLY: u64 = 1 << 30;
    pub const RENDEZVOUS: u64 = 1 << 31;

    /// `header_len` is at most [`MAX_AM_HEADER`].
    #[inline(always)]
    pub fn new(id: u16, header_len: usize, reply: Option<u32>) -> Self {
        let reply = reply.map_or(0, |number| Self::REPLY | u64::from(number) << 32);
        Self(u64::from(id) | (header_len as u64) << 16 | reply)
    }

    #[inline(always)]
    pub fn id(self) -> u16 {
        self.0 as u16
    }

    /// Whether it holds nothing but the id.
    #[inline(always)]
    pub fn is_bare(self) -> bool {
        self.0 <= u16::MAX.into()
    }

    #[inline(always)]
    pub fn header_len(self) -> usize {
        (self.0 >> 16) as usize & MAX_AM_HEADER
    }

    #[inline(always)]
    pub fn is_rendezvous(self) -> bool {
        self.0 & Self::RENDEZVOUS != 0
    }

    pub fn reply(self) -> Option<u32> {
        (self.0 & Self::REPLY != 0).then_some((self.0 >> 32) as u32)
    }
}

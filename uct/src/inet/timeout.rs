//! Tells a cut network from a peer that is only stopped, whose kernel still answers.
//!
//! The kernel's keepalive covers a connection with nothing to send. One with unacknowledged bytes
//! is examined on a timer, because `TCP_USER_TIMEOUT` would also end a connection whose peer
//! answers every probe with a full window.

use super::socket::Socket;
use socket2::TcpKeepalive;
use static_assertions::const_assert_eq;
use std::io;
use std::mem::offset_of;
use std::time::Duration;

/// Caps the pause between retransmissions and window probes, from Linux 6.15.
const TCP_RTO_MAX_MS: i32 = 44;
const MOST_KEEPALIVE_SECONDS: u64 = 32_767;

const_assert_eq!(offset_of!(libc::tcp_info, tcpi_retransmits), 2);
const_assert_eq!(offset_of!(libc::tcp_info, tcpi_probes), 3);
const_assert_eq!(offset_of!(libc::tcp_info, tcpi_last_data_recv), 13 * 4);
const_assert_eq!(offset_of!(libc::tcp_info, tcpi_last_ack_recv), 14 * 4);

/// How long the network may stay silent.
#[derive(Clone, Copy, Debug)]
pub struct PeerTimeout(Duration);

impl PeerTimeout {
    /// The kernel counts keepalive in seconds, and needs one to wait and one to probe.
    pub fn new(peer_timeout: Duration) -> Self {
        Self(peer_timeout.clamp(Duration::from_secs(2), Duration::from_secs(86_400)))
    }

    /// How often to ask [`PeerTimeout::has_run_out`].
    pub fn interval(self) -> Duration {
        self.0 / 8
    }

    /// The silence that counts as a cut. The rest allows for timers, ours and the kernel's.
    pub fn limit(self) -> Duration {
        self.0 - self.interval()
    }

    /// For how long a dial that finds no way is repeated. The last may take seconds to fail.
    pub fn patience(self) -> Duration {
        self.0 - self.0 / 4
    }

    /// The seconds before the first probe and between probes, and the number of probes.
    fn keepalive(self) -> (u64, u64, u64) {
        let total = self.limit().as_secs().max(2);
        let pause = (total / 8).max(1);
        let idle = (total / 2).min(MOST_KEEPALIVE_SECONDS);
        (idle, pause, (total - idle) / pause)
    }

    /// Makes the kernel probe the peer often enough.
    pub fn apply(self, socket: &Socket) -> io::Result<()> {
        let longest_pause = (self.0 / 4).as_millis().clamp(1000, 120_000);
        socket.suggest(TCP_RTO_MAX_MS, longest_pause as i32);
        let (idle, pause, probes) = self.keepalive();
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs(idle))
            .with_interval(Duration::from_secs(pause))
            .with_retries(probes as u32);
        socket.set_tcp_keepalive(&keepalive)
    }

    /// Whether the peer has been silent for too long, though it was asked more than once.
    pub fn has_run_out(self, socket: &Socket) -> bool {
        let info = socket.inspect::<15>(libc::IPPROTO_TCP, libc::TCP_INFO);
        info.is_some_and(|[first, .., since_data, since_ack]| {
            let [_, _, retransmits, probes] = first.to_ne_bytes();
            let silence = Duration::from_millis(since_data.min(since_ack).into());
            retransmits.max(probes) >= 2 && silence >= self.limit()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keepalive_gives_up_within_the_timeout_and_in_the_kernels_ranges() {
        for seconds in (2..200).chain([3600, 86_400]) {
            let (idle, pause, probes) = PeerTimeout::new(Duration::from_secs(seconds)).keepalive();
            assert!((seconds / 2..=seconds).contains(&(idle + pause * probes)));
            assert!((1..=MOST_KEEPALIVE_SECONDS).contains(&idle) && (1..=127).contains(&probes));
        }
    }
}

//! The settings for paths and retries, in the codes that devices take.

use super::sys::{self, Plain};
use super::{Port, PortAddress, QueuePair};
use std::time::Duration;
use ucs::{Error, ErrorKind, Result, Settings};

#[derive(Clone, Copy)]
pub(crate) struct PathSettings {
    timeout: u8,
    retries: u8,
    rnr_retries: u8,
    pub rnr_timer: u8,
    service_level: u8,
}

/// The code for the nearest wait of 4.096 us times a power of two.
fn timeout_code(wait: Duration) -> u8 {
    let steps = wait.as_secs_f64() / 4.096e-6;
    steps.log2().round().clamp(1.0, 31.0) as u8
}

/// Makes a call in which the kernel looks a RoCE peer's MAC address up. That gives up after a
/// second, so one lost ARP reply must not end the link.
pub(crate) fn resolve<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    let unanswered =
        |cause: &Error| matches!(cause.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable);
    (1..3).fold(call(), |result, _| match result {
        Err(cause) if unanswered(&cause) => call(),
        done => done,
    })
}

/// The code for the shortest receiver-not-ready wait that is at least `wait`. Zero is the longest.
fn rnr_code(wait: Duration) -> u8 {
    let micros = |code: u8| match code {
        1 => 10,
        _ => (10 + 5 * u128::from(code % 2)) << (code / 2),
    };
    let code = (1..32).find(|&code| micros(code) >= wait.as_micros());
    code.unwrap_or(0)
}

impl PathSettings {
    pub fn new(settings: &Settings) -> Self {
        Self {
            timeout: timeout_code(settings.rc_timeout),
            retries: settings.rc_retry_count as u8,
            rnr_retries: settings.rc_rnr_retry_count as u8,
            rnr_timer: rnr_code(settings.rc_rnr_timeout),
            service_level: settings.ib_sl.unwrap_or(0) as u8,
        }
    }

    /// The path from a port of ours to a remote one.
    pub fn path(&self, from: &Port, to: &PortAddress) -> sys::ibv_ah_attr {
        let mut path = sys::ibv_ah_attr::zeroed();
        (path.port_num, path.sl, path.dlid) = (from.number, self.service_level, to.lid.get());
        if from.address.needs_gid || to.needs_gid {
            path.is_global = 1;
            path.grh.dgid.raw = to.gid;
            path.grh.sgid_index = from.gid.index;
            path.grh.hop_limit = u8::MAX;
            path.grh.traffic_class = from.traffic_class;
        }
        path
    }

    /// Moves a queue pair from RTR to RTS.
    pub fn start_sending(&self, pair: &QueuePair, first_packet: u32, read_depth: u8) -> Result<()> {
        use sys::ibv_qp_attr_mask as Mask;
        let mask = Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        pair.change(sys::ibv_qp_state::IBV_QPS_RTS, mask, |attributes| {
            attributes.timeout = self.timeout;
            attributes.retry_cnt = self.retries;
            attributes.rnr_retry = self.rnr_retries;
            attributes.sq_psn = first_packet;
            attributes.max_rd_atomic = read_depth;
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_become_the_codes_of_the_specification() {
        let micros = Duration::from_micros;
        let timeouts = [0, 70_000, 1_000_000].map(micros);
        assert_eq!(timeouts.map(timeout_code), [1, 14, 18]);
        let waits = [0, 30, 1_000, 491_520, 600_000].map(micros);
        assert_eq!(waits.map(rnr_code), [1, 3, 14, 31, 0]);
    }
}

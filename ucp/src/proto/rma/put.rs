//! Put: a copy into a mapping, a device's write, or frames that the owner's worker applies.

use super::initiator::{awaited_mapping, device_key};
use super::{Initiator, Place};
use crate::memory::buffer::Buffer;
use crate::net::allowance::NOTIFICATION;
use crate::net::{Attempt, Net, Step, Turn};
use crate::plan::{Operation, Protocol};
use crate::request::{Op, Path, PeerId, Request, RequestId};
use crate::transfer::device;
use crate::wire::Frame;
use std::sync::atomic::{Ordering, fence};
use ucs::memory::Rights;
use ucs::{Result, View};

impl Initiator {
    /// A put into a mapping, if that applies: a bounds check and a copy.
    #[inline(always)]
    pub fn put_mapped(&self, net: &mut Net, data: View<'_>, at: Place<'_>) -> Option<()> {
        net.is_direct(at.endpoint).then_some(())?;
        let to = at.key.direct(at.address, data.len(), Rights::WRITE)?;
        let counters = &mut net.tools.counters;
        match data.len() < self.mapped.short_below {
            true => counters.immediate(Operation::Put, Protocol::Short, to.copy_from(data)),
            false => counters.immediate(
                Operation::Put,
                self.mapped.pick(data.len()),
                to.stream_from(data),
            ),
        }
        Some(())
    }

    #[inline(always)]
    pub fn attempt_put(
        &mut self,
        net: &mut Net,
        data: View<'_>,
        at: Place<'_>,
        prompt: bool,
    ) -> Attempt {
        let (endpoint, key, address) = (at.endpoint, at.key, at.address);
        if key.is_direct() {
            return self.put_mapped(net, data, at).into();
        } else if data.is_empty()
            || !key.allows(address, data.len(), Rights::WRITE)
            || awaited_mapping(net, at).is_some()
        {
            return Attempt::Declined;
        } else if device_key(net, endpoint, key).is_some() {
            let to = (endpoint, key, address);
            return (net.attempt_short_put(to, data))
                .or_else(|| net.attempt_put(to, data, prompt))
                .into();
        }
        let Some(sender) = net.endpoints.get(endpoint) else {
            return Attempt::Declined;
        };
        let (peer, number) = (sender.peer(), sender.opposite());
        if self.aims.get(peer) != Some(&Some((key.region(), number))) {
            return self.attempt_aimed(net, data, at, (peer, number));
        }
        net.attempt(endpoint, (Operation::Put, true), data, move |_| {
            Frame::PutAgain { address }
        })
    }

    /// A put that tells the peer of another region or endpoint than the last.
    #[inline(never)]
    fn attempt_aimed(
        &mut self,
        net: &mut Net,
        data: View<'_>,
        at: Place<'_>,
        (peer, endpoint): (PeerId, u32),
    ) -> Attempt {
        let (region, address) = (at.key.region(), at.address);
        let attempt = net.attempt(at.endpoint, (Operation::Put, true), data, |_| Frame::Put {
            region,
            address,
            endpoint,
        });
        if attempt != Attempt::Declined {
            *self.aims.entry(peer) = Some((region, endpoint));
        }
        attempt
    }

    /// With `notify`, the target hears that value once all of the put is visible.
    pub fn put(
        &mut self,
        net: &mut Net,
        data: Buffer,
        at: Place<'_>,
        notify: Option<u32>,
    ) -> Result<RequestId> {
        let remote = self.locate_bytes(net, at, Operation::Put, &data)?;
        let make = || Request::new(Op::Put { remote, notify }, data);
        net.submit(at.endpoint, make, |turn| self.step_put(turn))
    }

    pub fn step_put(&mut self, turn: &mut Turn<'_>) -> Result<Step> {
        let Turn {
            out,
            tools,
            endpoint: sender,
            request,
            id,
        } = turn;
        let Op::Put { ref remote, notify } = request.op else {
            return Ok(Step::Issued);
        };
        let (len, region, endpoint) = (request.until, remote.region, sender.opposite());
        if let Path::Device(_) = remote.path {
            return device::step_access(turn);
        } else if let Some(to) = remote.mapped(len).filter(|_| !request.started) {
            request.tally.kind = Some((Operation::Put, self.mapped.pick(len)));
            request.buffer.gather(0, to);
            tools.moved(request, len);
            // The notification must not be seen before the bytes.
            fence(Ordering::Release);
        } else if !request.started || request.moved < len {
            let (protocol, address) = (
                out.plan.framed_put.pick(len),
                remote.address + request.moved as u64,
            );
            request.tally.kind = Some((Operation::Put, protocol));
            if len > 0 {
                let most = out.plan.frame_size(protocol, len);
                let body =
                    request
                        .buffer
                        .read(request.moved, most, id.token(), &mut tools.scratch)?;
                let frame = match request.moved {
                    0 => Frame::Put {
                        region,
                        address,
                        endpoint,
                    },
                    _ => Frame::PutMore {
                        region,
                        address,
                        endpoint,
                    },
                };
                let Some(sent) = out.data(protocol, frame, body)? else {
                    return Ok(Step::NoRoom);
                };
                *self.aims.entry(sender.peer()) = Some((region, endpoint));
                sender.order.sent_unconfirmed();
                tools.moved(request, sent);
                if request.moved < len {
                    return Ok(Step::More);
                }
            }
        }
        conclude(turn, region, notify)
    }
}

/// The last step of an access: its notification, and the wait for the lane to write its frames.
#[inline(always)]
pub(super) fn conclude(turn: &mut Turn<'_>, region: u64, notify: Option<u32>) -> Result<Step> {
    if let Some(value) = notify {
        let frame = Frame::Notify { region, value };
        if let Some(wait) = turn.out.paid(NOTIFICATION, frame, View::EMPTY)? {
            return Ok(wait);
        }
        turn.endpoint.order.sent_unconfirmed();
    }
    turn.out.hold_until_written(turn.id, turn.request);
    Ok(Step::Issued)
}

//! Light receives: tagged receives that have no request for as long as whole messages meet them in order.
//!
//! They are newer than every receive of the matcher. Whatever else needs to see the posted receives
//! first calls [`firm_up`], which gives each its request.

use super::credit::OVERHEAD;
use crate::engine::Engine;
use crate::engine::request::{Completion, Due, Hook, Mailbox, Op, Request, RequestId, Waiter};
use crate::engine::state::State;
use crate::memory::buffer::Buffer;
use ucs::slab::Handle;
use ucs::{View, ViewMut};

/// Beyond this many, receives get requests.
const MOST: usize = 256;

#[derive(Clone, Copy)]
struct Receive {
    tag: u64,
    mask: u64,
    start: *mut u8,
    len: usize,
    hook: Hook,
    /// Where the id of its request goes, if it gets one.
    mailbox: *const Mailbox,
}

/// Those from `first` on are posted. The list starts again whenever it runs empty.
#[derive(Default)]
pub(crate) struct Light {
    receives: Vec<Receive>,
    first: usize,
}

/// Posts a receive, and says whether it could.
#[inline(always)]
pub(crate) fn post(
    engine: &mut Engine,
    into: ViewMut<'_>,
    tag: u64,
    mask: u64,
    hook: Hook,
    mailbox: *const Mailbox,
) -> bool {
    let State { light, tags, .. } = &mut engine.state;
    let room = light.receives.len() != light.receives.capacity() && !tags.has_messages();
    if room {
        light.receives.push(Receive {
            tag,
            mask,
            start: into.as_ptr(),
            len: into.len(),
            hook,
            mailbox,
        });
    }
    room
}

/// Stores a whole message in the oldest receive, if that is a light one that takes it and no
/// credit is due, and says whether it did. Without `CALLS` it leaves out those whose hook must run.
#[inline(always)]
pub(crate) fn arrive<const CALLS: bool>(
    state: &mut State,
    pair: Handle,
    tag: u64,
    body: View<'_>,
) -> bool {
    let State {
        light,
        tags,
        pairs,
        requests,
        ..
    } = state;
    let Some(receive) = light
        .receives
        .get(light.first)
        .filter(|receive| CALLS || !receive.hook.mailbox.is_null())
    else {
        return false;
    };
    if (receive.tag ^ tag) & receive.mask != 0 || body.len() > receive.len || tags.has_receives() {
        return false;
    }
    let Some(pair) = pairs.slots.get_mut(pair) else {
        return false;
    };
    if !pair.credit.try_spend(body.len() + OVERHEAD) {
        return false;
    }
    let (start, hook) = (receive.start, receive.hook);
    light.first += 1;
    if light.first == light.receives.len() {
        light.receives.clear();
        light.first = 0;
    }
    // SAFETY: whoever posted the receive keeps its buffer and its mailbox until it has ended.
    unsafe {
        ViewMut::from_raw(start, body.len()).copy_from(body);
        if CALLS && hook.mailbox.is_null() {
            let completion = Completion {
                length: body.len(),
                error: None,
                value: tag,
            };
            requests.due.push_back(Due::Hook(hook, completion));
        } else {
            Mailbox::succeed(hook.mailbox, body.len(), tag);
        }
    }
    true
}

/// Gives every light receive its request, whose id goes to its mailbox.
#[inline(always)]
pub(crate) fn firm_up(state: &mut State) {
    if !state.light.is_empty() {
        move_to_matcher(state);
    }
}

#[inline(never)]
fn move_to_matcher(
    State {
        light,
        tags,
        requests,
        ..
    }: &mut State,
) {
    for &Receive {
        tag,
        mask,
        start,
        len,
        hook,
        mailbox,
    } in &light.receives[light.first..]
    {
        // SAFETY: as in `arrive`.
        let (buffer, mailbox) = unsafe { (Buffer::flat(start, len), &*mailbox) };
        let id = requests.slots.insert(Request::awaited_by(
            Op::Posted { tag, mask },
            buffer,
            if hook.argument.is_null() {
                Waiter::Poll
            } else {
                Waiter::Hook(hook)
            },
        ));
        mailbox.id.set(Some(RequestId(id)));
        tags.post(tag, mask, id);
    }
    light.receives.clear();
    light.first = 0;
}

impl Light {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.receives.is_empty()
    }

    /// With room for receives. The default has none, and so takes none.
    pub fn with_room() -> Self {
        Self {
            receives: Vec::with_capacity(MOST),
            first: 0,
        }
    }
}

//! Runs what the core has made due, while the core is not borrowed.
//!
//! Cells are notified first, also inside other calls to the user. Handlers never run inside each
//! other, so a handler that waits does not grow the stack. Messages keep their order, and an
//! endpoint's failure is heard after the messages that came before it.

use super::{ActiveMessage, EndpointId, Guard, ListenerId, Notify, Restore};
use crate::proto::am;
use crate::proto::cm::ConnectionRequest;
use crate::request::Due;
use crate::worker::{Core, Event};
use foldhash::HashMap;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::Waker;
use ucs::list::Queue;
use ucs::{Error, Result};

/// Takes the active messages of one id.
pub type MessageHandler = Box<dyn FnMut(&mut ActiveMessage)>;
/// Hears once that an endpoint has failed, after its requests have completed.
pub type ErrorHandler = Box<dyn FnOnce(Error)>;
/// Takes the clients of one listener.
pub type ConnectionHandler = Box<dyn FnMut(ConnectionRequest)>;

/// Shared with the call that runs it, so that a handler may replace itself.
struct MessageSlot {
    handler: RefCell<MessageHandler>,
    takes_envelopes: bool,
}

/// The user's closures. No borrow of a table lasts through a call or a drop of one.
#[derive(Default)]
pub(super) struct Handlers {
    messages: RefCell<Vec<Option<Rc<MessageSlot>>>>,
    /// The status with which a rendezvous is refused while one of these ids has no handler.
    refusals: RefCell<HashMap<u16, i8>>,
    pub errors: RefCell<HashMap<EndpointId, ErrorHandler>>,
    pub connections: RefCell<HashMap<ListenerId, Rc<RefCell<ConnectionHandler>>>>,
    /// Those that cells notify.
    pub wakers: RefCell<Queue<Waker>>,
    /// The one in its handler. Only that may be borrowed through a call.
    message: RefCell<Box<ActiveMessage>>,
    pub in_handler: Cell<bool>,
    in_dispatch: Cell<bool>,
}

impl Handlers {
    pub fn clear(&self) {
        drop((
            self.messages.take(),
            self.errors.take(),
            self.connections.take(),
        ));
    }
}

/// Frees what a message holds when its handler returns or unwinds.
struct Lent<'a>(&'a Guard<'a>, &'a mut ActiveMessage);

impl Drop for Lent<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.1.is_inline() || !self.1.is_bare() {
            self.0.enter(|core| am::retire(&mut core.net, self.1));
        }
    }
}

impl Guard<'_> {
    /// Notifies the cells and runs the handlers that are due, and returns how many. What becomes
    /// due meanwhile waits for the next call, so it ends even if handlers feed each other.
    #[inline(always)]
    pub fn dispatch(&self) -> usize {
        let handlers = &self.worker.handlers;
        let _dispatching = Restore::raise(&handlers.in_dispatch);
        let mut count = self.notify_cells();
        let due = |core: &mut Core| (core.arrivals.mark(), core.net.notices.len());
        if let (false, Some((mark, notices))) = (handlers.in_handler.get(), self.visit(due)) {
            let _handling = Restore::raise(&handlers.in_handler);
            let mut message = handlers.message.borrow_mut();
            while self
                .visit(|core| core.arrivals.next_before(mark, &mut message))
                .flatten()
                .is_some()
            {
                self.handle_message(&mut message);
                count += 1;
            }
            (0..notices).for_each(|_| self.handle_notice());
            count += notices;
        }
        self.wake_watchers();
        count
    }

    #[inline(always)]
    fn notify_cells(&self) -> usize {
        let count = self.visit(|core| core.net.notifier.count()).unwrap_or(0);
        for _ in 0..count {
            match self.visit(|core| core.net.notifier.next()).flatten() {
                Some(due) => self.notify(due),
                None => break,
            }
        }
        count
    }

    #[inline(always)]
    fn notify(&self, due: Due) {
        match due {
            // SAFETY: the cell is valid until its status is published, which is left to this
            // function. Whoever set that vouched for this one call.
            Due::Call(cell) => unsafe {
                if let Notify::Always(call) | Notify::OnFailure(call) = cell.as_ref().notify().get()
                {
                    call(cell);
                }
            },
            Due::Wake(id) => {
                let waker = self.worker.handlers.wakers.borrow_mut().remove(id);
                waker.into_iter().for_each(Waker::wake);
            }
        }
    }

    /// Makes a notification that has been taken out of its turn.
    pub(super) fn notify_now(&self, due: Due) {
        let _dispatching = Restore::raise(&self.worker.handlers.in_dispatch);
        self.notify(due);
    }

    #[inline(always)]
    fn handle_message(&self, message: &mut ActiveMessage) {
        let slot = self
            .worker
            .handlers
            .messages
            .borrow()
            .get(usize::from(message.id()))
            .cloned();
        match slot.flatten() {
            // Handlers never run inside each other, so this is the only borrow.
            Some(slot) if slot.takes_envelopes || !message.is_rendezvous() => {
                slot.handler.borrow_mut()(Lent(self, message).1)
            }
            slot => self.put_off(message, slot.is_some()),
        }
    }

    /// Has a message wait for its data if it `has_handler`, and otherwise for that.
    #[cold]
    fn put_off(&self, message: &mut ActiveMessage, has_handler: bool) {
        let refusal = self
            .worker
            .handlers
            .refusals
            .borrow()
            .get(&message.id())
            .copied();
        if let (false, Some(status), Some(envelope)) = (has_handler, refusal, message.envelope()) {
            self.am_refuse(&envelope, status);
            return drop(Lent(self, message));
        }
        let message = std::mem::take(message);
        self.tell(|core| match has_handler {
            true => core.fetch_whole(message),
            false => core.arrivals.park(&mut core.net, message),
        });
    }

    #[inline(never)]
    fn handle_notice(&self) {
        let handlers = &self.worker.handlers;
        match self.change(|core| Ok(core.next_event())) {
            Ok(Some(Event::Message(mut message))) => self.handle_message(&mut message),
            Ok(Some(Event::Gone(id))) => self.drop_error_handler(id),
            Ok(Some(Event::Failed(id))) => {
                // An earlier handler may have ended requests of this endpoint, and those come first.
                self.notify_cells();
                let failure = self.enter(|core| core.net.endpoints.get(id)?.failure().cloned());
                let handler = handlers.errors.borrow_mut().remove(&id);
                if let Some((handler, cause)) = handler.zip(failure.flatten()) {
                    handler(cause);
                }
                self.release(id);
            }
            Ok(Some(Event::Client(id))) => {
                let handler = handlers.connections.borrow().get(&id).cloned();
                if let Some(handler) = handler
                    && let Ok(Some(request)) = self.next_connection(id)
                {
                    handler.borrow_mut()(request);
                }
            }
            Ok(None) | Err(_) => {}
        }
    }

    pub(super) fn drop_error_handler(&self, id: EndpointId) {
        let _handler = self.worker.handlers.errors.borrow_mut().remove(&id);
    }

    /// Sets or removes the handler of an id. Messages that came early have waited for it. Unless it
    /// `takes_envelopes`, the data of a rendezvous is fetched before it is called.
    pub fn set_message_handler(
        &self,
        id: u16,
        handler: Option<MessageHandler>,
        takes_envelopes: bool,
    ) -> Result<()> {
        self.change(|core| {
            core.net
                .check_open()
                .map(|()| core.arrivals.unpark(&mut core.net, id))
        })?;
        let slot = handler.map(|handler| {
            Rc::new(MessageSlot {
                handler: handler.into(),
                takes_envelopes,
            })
        });
        let _old = {
            let (mut slots, index) = (self.worker.handlers.messages.borrow_mut(), usize::from(id));
            let len = slots.len().max(index + 1);
            slots.resize(len, None);
            std::mem::replace(&mut slots[index], slot)
        };
        Ok(())
    }

    /// From now on a rendezvous does not wait for a handler of this id: its send fails with a status of the C ABI's.
    pub fn refuse_unhandled(&self, id: u16, status: i8) {
        self.worker
            .handlers
            .refusals
            .borrow_mut()
            .insert(id, status);
    }

    /// Sets the endpoint's error handler. If the endpoint has failed already, it runs in the next dispatch.
    /// A link that is only opened on first use is opened now, so that the peer's death shows.
    pub fn set_error_handler(&self, id: EndpointId, handler: ErrorHandler) -> Result<()> {
        self.change(|core| {
            core.net.check_open()?;
            core.net.endpoints.unclosed(id)?;
            core.net.announce_failure(id);
            core.greet(id);
            Ok(())
        })?;
        let _old = self.worker.handlers.errors.borrow_mut().insert(id, handler);
        Ok(())
    }

    /// An empty vector with room for `len` bytes, from those that [`Guard::recycle`] takes back.
    pub fn spare_bytes(&self, len: usize) -> Result<Vec<u8>> {
        self.ask(|core| core.net.tools.pool.take(len))
    }

    /// Takes back the allocation of a message that was kept.
    pub fn recycle(&self, bytes: Vec<u8>) {
        self.enter(|core| core.net.tools.pool.give(bytes));
    }

    /// Whether the caller is inside a notification or a handler of this worker.
    pub fn in_callback(&self) -> bool {
        self.worker.handlers.in_dispatch.get()
    }
}

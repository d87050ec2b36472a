//! Runs what the engine has made due, while the engine is not borrowed.
//!
//! Hooks and wakers run first, also inside other calls to the user. Handlers run in the order of
//! their events and never inside each other, so a handler that waits does not grow the stack.

use super::{EndpointId, Envelope, Guard, RequestId, Restore};
use crate::ConnectionRequest;
use crate::engine::endpoint::closed;
use crate::engine::request::Due;
use crate::engine::state::Event;
use crate::engine::{Engine, connect, lifecycle};
use crate::proto::am::{self, Arrival};
use crate::proto::credit::OVERHEAD;
use foldhash::HashMap;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::Waker;
use ucs::slab::Handle;
use ucs::{Error, Result};

/// Takes the active messages of one id.
pub trait Handler {
    /// Takes any message.
    fn message(&mut self, message: &mut ActiveMessage);

    /// Takes a few bytes that came with nothing else, if it can without keeping them, and says
    /// whether it did. If not, they come to [`Handler::message`]. They are aligned to 16.
    fn small(&mut self, data: &mut [u8]) -> bool;
}

/// A boxed [`Handler`].
pub type MessageHandler = Box<dyn Handler>;
/// Hears once that an endpoint has failed, after its requests have completed.
pub type ErrorHandler = Box<dyn FnOnce(Error)>;
/// Takes the clients of one listener.
pub type ConnectionHandler = Box<dyn FnMut(ConnectionRequest)>;

/// An active message in its handler.
pub struct ActiveMessage(Arrival);

impl ActiveMessage {
    /// The sender's header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.0.bytes[self.0.split()..]
    }

    /// The data, at the start of an allocation; nothing if there is an envelope.
    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.0.bytes[..if self.0.is_rendezvous() {
            0
        } else {
            self.0.split()
        }]
    }

    /// Where the data starts, for a handler that may change it.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.bytes.as_mut_ptr()
    }

    /// Whether there is an envelope.
    #[inline]
    pub fn is_rendezvous(&self) -> bool {
        self.0.is_rendezvous()
    }

    /// What stands for the data of a rendezvous. It must be received or declined, once.
    #[inline]
    pub fn envelope(&self) -> Option<Envelope> {
        self.0.envelope()
    }

    /// The endpoint to answer on, if the sender asked for one.
    #[inline]
    pub fn reply(&self) -> Option<EndpointId> {
        (self.0.reply != Handle::NONE).then_some(EndpointId(self.0.reply))
    }

    /// Takes the allocation that holds the data and then the header, without moving either.
    /// [`Guard::recycle`] takes it back.
    pub fn take_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0.bytes)
    }
}

/// Shared with the call that runs it, so that a handler may replace itself.
struct MessageSlot {
    handler: RefCell<MessageHandler>,
    takes_envelopes: bool,
}

/// The user's closures. No borrow of a table lasts through a call or a drop of one.
#[derive(Default)]
pub(super) struct Handlers {
    messages: RefCell<Vec<Option<Rc<MessageSlot>>>>,
    pub errors: RefCell<HashMap<Handle, ErrorHandler>>,
    pub connections: RefCell<HashMap<Handle, Option<ConnectionHandler>>>,
    /// Messages that came before their handler, and what they weigh.
    parked: RefCell<Vec<Arrival>>,
    parked_bytes: Cell<usize>,
    watchers: RefCell<Vec<Waker>>,
    watched: Cell<bool>,
    pub in_handler: Cell<bool>,
    in_dispatch: Cell<bool>,
}

impl Handlers {
    pub fn clear(&self) {
        drop((
            self.messages.take(),
            self.errors.take(),
            self.connections.take(),
            self.parked.take(),
        ));
    }
}

fn weight(arrival: &Arrival) -> usize {
    OVERHEAD + arrival.bytes.capacity()
}

/// Frees a message when its handler returns or unwinds.
struct Lent<'a>(&'a Guard<'a>, ActiveMessage);

impl Drop for Lent<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0
            .enter(|engine| am::retire(&mut engine.state, &mut self.1.0));
    }
}

impl Guard<'_> {
    /// Runs the hooks, wakers and handlers that are due, and returns how many. Events that arise
    /// meanwhile wait for the next call, so it ends even if handlers feed each other.
    #[inline(never)]
    pub fn dispatch(&self) -> usize {
        let handlers = &self.worker.handlers;
        let _restore = Restore(&handlers.in_dispatch, handlers.in_dispatch.replace(true));
        let mut count = 0;
        if self.visit(|engine| engine.state.requests.due.len() | engine.state.removed.len() != 0)
            == Some(true)
        {
            count = self.run_hooks();
        }
        if !handlers.in_handler.replace(true) {
            let _restore = Restore(&handlers.in_handler, false);
            count += self.run_smalls();
            for _ in 0..self.visit(|engine| engine.state.events.len()).unwrap_or(0) {
                let next = |engine: &mut Engine| {
                    // A handler that made progress may have let small messages in, which go first.
                    if engine.state.smalls.end() > 0 {
                        am::enlarge(&mut engine.state, None);
                    }
                    engine.state.events.pop_front()
                };
                match self.enter(next).flatten() {
                    Some(Event::Message(arrival)) => self.handle_message(arrival),
                    Some(Event::Failed(endpoint)) => self.handle_failure(endpoint),
                    Some(Event::Connection(listener)) => self.handle_connection(listener),
                    None => break,
                }
                count += 1;
            }
        }
        self.wake_watchers();
        count
    }

    /// [`Guard::dispatch`] when only small active messages are due.
    #[inline(never)]
    pub(super) fn dispatch_smalls(&self) -> usize {
        let handlers = &self.worker.handlers;
        if handlers.in_dispatch.get() {
            return self.dispatch();
        }
        let count = {
            let _restore = [&handlers.in_dispatch, &handlers.in_handler]
                .map(|flag| Restore(flag, flag.replace(true)));
            self.run_smalls()
        };
        if self.visit(|engine| engine.has_other_calls()) == Some(true) {
            return count + self.dispatch();
        }
        self.wake_watchers();
        count
    }

    #[inline(always)]
    fn run_smalls(&self) -> usize {
        let most = self.visit(|engine| engine.state.smalls.end()).unwrap_or(0);
        let mut small = am::Small::EMPTY;
        for count in 0..most {
            let Some(Some(id)) = self.visit(
                #[inline(always)]
                |engine| engine.state.smalls.pop(&mut small),
            ) else {
                return count;
            };
            let slot = self
                .worker
                .handlers
                .messages
                .borrow()
                .get(usize::from(id))
                .cloned();
            if !matches!(slot, Some(Some(slot)) if slot.handler.borrow_mut().small(small.data_mut()))
            {
                self.enter(|engine| am::enlarge(&mut engine.state, Some(small)));
                return count;
            }
        }
        most
    }

    #[inline(never)]
    fn run_hooks(&self) -> usize {
        let (due, removed) = self
            .visit(|engine| (engine.state.requests.due.len(), engine.state.removed.len()))
            .unwrap_or_default();
        for _ in 0..due {
            match self
                .visit(
                    #[inline(always)]
                    |engine| engine.state.requests.due.pop_front(),
                )
                .flatten()
            {
                // SAFETY: whoever set the hook vouched for this one call.
                Some(Due::Hook(hook, completion)) => unsafe {
                    (hook.call)(hook.argument, completion)
                },
                Some(Due::Wake(waker)) => waker.wake(),
                Some(Due::Fetched(arrival, error)) => {
                    self.enter(|engine| am::fetched(&mut engine.state, *arrival, error));
                }
                None => break,
            }
        }
        if removed > 0 {
            self.forget_removed();
        }
        due
    }

    #[inline(always)]
    fn handle_message(&self, arrival: Arrival) {
        let slot = self
            .worker
            .handlers
            .messages
            .borrow()
            .get(usize::from(arrival.id()))
            .cloned();
        let Some(Some(slot)) = slot else {
            return self.park(arrival);
        };
        if arrival.is_rendezvous() && !slot.takes_envelopes {
            self.enter(|engine| am::fetch(engine, arrival));
            return;
        }
        let mut lent = Lent(self, ActiveMessage(arrival));
        // Handlers never run inside each other, so this is the only borrow.
        slot.handler.borrow_mut().message(&mut lent.1);
    }

    #[cold]
    fn park(&self, mut arrival: Arrival) {
        let handlers = &self.worker.handlers;
        let (bytes, id) = (handlers.parked_bytes.get(), arrival.id());
        if bytes == 0 {
            tracing::debug!("an active message waits for a handler of id {id}");
        }
        self.enter(|engine| {
            match engine
                .state
                .budget
                .check_uncredited(bytes, "active messages that have no handler")
            {
                Ok(()) => {
                    engine.state.budget.held += weight(&arrival);
                    handlers.parked_bytes.set(bytes + weight(&arrival));
                    handlers.parked.borrow_mut().push(arrival);
                }
                Err(cause) => {
                    engine.state.pairs.expel(arrival.pair, cause);
                    am::retire(&mut engine.state, &mut arrival);
                }
            }
        });
    }

    #[inline(never)]
    fn handle_failure(&self, id: Handle) {
        // An earlier handler may have ended requests of this endpoint, and those come first.
        self.run_hooks();
        let failure = self.enter(|engine| {
            let endpoint = engine.state.endpoints.slots.get_mut(id)?;
            endpoint.announcing = false;
            let failure = endpoint.failure.clone();
            // The handler may still ask about an endpoint that nobody else keeps.
            endpoint.users += 1;
            failure
        });
        let handler = self.worker.handlers.errors.borrow_mut().remove(&id);
        if let (Some(handler), Some(cause)) = (handler, failure.flatten()) {
            handler(cause);
        }
        self.enter(|engine| lifecycle::release(&mut engine.state, id));
    }

    #[inline(never)]
    fn handle_connection(&self, id: Handle) {
        let table = &self.worker.handlers.connections;
        let Some(mut handler) = table.borrow_mut().get_mut(&id).and_then(Option::take) else {
            return;
        };
        if let Ok(Some(request)) = self.try_enter(|engine| engine.doors.next_request(id)) {
            handler(request);
        }
        let mut table = table.borrow_mut();
        if let Some(slot) = table.get_mut(&id) {
            *slot = Some(handler);
        }
    }

    /// Drops the error handlers of endpoints that are gone.
    pub(super) fn forget_removed(&self) {
        while let Some(Some(id)) = self.enter(|engine| engine.state.removed.pop()) {
            let _handler = self.worker.handlers.errors.borrow_mut().remove(&id);
        }
    }

    /// Sets or removes the handler of an id. Messages that came early have waited for it. Unless it
    /// `takes_envelopes`, the data of a rendezvous is fetched before it is called.
    pub fn set_message_handler(
        &self,
        id: u16,
        handler: Option<MessageHandler>,
        takes_envelopes: bool,
    ) -> Result<()> {
        let (handlers, index) = (&self.worker.handlers, usize::from(id));
        self.try_enter(|engine| {
            engine.check_open()?;
            let early: Vec<_> = handlers
                .parked
                .borrow_mut()
                .extract_if(.., |arrival| arrival.id() == id)
                .collect();
            am::enlarge(&mut engine.state, None);
            for arrival in early.into_iter().rev() {
                engine.state.budget.held -= weight(&arrival);
                handlers
                    .parked_bytes
                    .set(handlers.parked_bytes.get() - weight(&arrival));
                engine.state.events.push_front(Event::Message(arrival));
            }
            engine.rouse();
            Ok(())
        })?;
        let mut slots = handlers.messages.borrow_mut();
        let len = slots.len().max(index + 1);
        slots.resize(len, None);
        let old = std::mem::replace(
            &mut slots[index],
            handler.map(|handler| {
                Rc::new(MessageSlot {
                    handler: handler.into(),
                    takes_envelopes,
                })
            }),
        );
        drop(slots);
        drop(old);
        Ok(())
    }

    /// Sets the endpoint's error handler. If the endpoint has failed already, it runs in the next dispatch.
    /// A link that is only opened on first use is opened now, so that the peer's death shows.
    pub fn set_error_handler(&self, id: EndpointId, handler: ErrorHandler) -> Result<()> {
        self.try_enter(|engine| {
            engine.check_open()?;
            let endpoint = engine
                .state
                .endpoints
                .slots
                .get_mut(id.0)
                .filter(|endpoint| !endpoint.closing)
                .ok_or_else(closed)?;
            if endpoint.failure.is_some() && !std::mem::replace(&mut endpoint.announcing, true) {
                engine.state.events.push_back(Event::Failed(id.0));
                engine.rouse();
            }
            connect::greet(engine, id.0);
            Ok(())
        })?;
        let _old = self
            .worker
            .handlers
            .errors
            .borrow_mut()
            .insert(id.0, handler);
        Ok(())
    }

    /// [`Guard::cancel`]; if that ends the request, its hook runs now, and no other.
    pub fn cancel_now(&self, id: RequestId) {
        let ended = self.enter(|engine| {
            let before = engine.state.requests.due.len();
            lifecycle::cancel(&mut engine.state, id.0);
            let due = &mut engine.state.requests.due;
            let own = due.len() > before && matches!(due.back(), Some(Due::Hook(..)));
            let own = own.then(|| due.pop_back());
            engine.rouse();
            own.flatten()
        });
        if let Some(Some(Due::Hook(hook, completion))) = ended {
            let in_dispatch = &self.worker.handlers.in_dispatch;
            let _restore = Restore(in_dispatch, in_dispatch.replace(true));
            // SAFETY: whoever set the hook vouched for this one call.
            unsafe { (hook.call)(hook.argument, completion) };
        }
    }

    /// An empty vector with room for `len` bytes, from those that [`Guard::recycle`] takes back.
    pub fn spare_bytes(&self, len: usize) -> Result<Vec<u8>> {
        self.try_enter(|engine| engine.state.pool.take(len))
    }

    /// Takes back the allocation of a message that was kept.
    pub fn recycle(&self, bytes: Vec<u8>) {
        self.enter(|engine| engine.state.pool.give(bytes));
    }

    /// Whether the caller is inside a hook or a handler of this worker.
    pub fn in_callback(&self) -> bool {
        self.worker.handlers.in_dispatch.get()
    }

    /// Wakes `waker` after the next progress in which anything happens.
    pub(crate) fn watch(&self, waker: &Waker) {
        let (handlers, waker) = (&self.worker.handlers, waker.clone());
        let mut watchers = handlers.watchers.borrow_mut();
        if !watchers.iter().any(|known| known.will_wake(&waker)) {
            watchers.push(waker);
        }
        handlers.watched.set(true);
    }

    /// Wakes every future that waits on this worker.
    pub(crate) fn wake_all(&self) {
        self.enter(|engine| engine.state.requests.take_wakers())
            .into_iter()
            .flatten()
            .for_each(Waker::wake);
        self.wake_watchers();
    }

    #[inline(always)]
    pub(crate) fn wake_watchers(&self) {
        if self.worker.handlers.watched.get() {
            self.wake_each_watcher();
        }
    }

    #[inline(never)]
    fn wake_each_watcher(&self) {
        let handlers = &self.worker.handlers;
        handlers.watched.set(false);
        let mut watchers = handlers.watchers.take();
        watchers.drain(..).for_each(Waker::wake);
        if !handlers.watched.get() {
            handlers.watchers.replace(watchers);
        }
    }
}

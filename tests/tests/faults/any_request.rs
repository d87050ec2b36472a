//! Requests of all types in one list.

use ucp::{Pending, Request, Result};

pub trait AnyRequest {
    fn is_done(&mut self) -> bool;
    /// Its outcome, after a cancel if it has none yet.
    fn end(self: Box<Self>) -> Result<()>;
}

pub type Requests = Vec<Box<dyn AnyRequest>>;

impl<T, B> AnyRequest for Request<T, B> {
    fn is_done(&mut self) -> bool {
        Request::is_done(self)
    }

    fn end(self: Box<Self>) -> Result<()> {
        self.cancel().0.map(drop)
    }
}

impl<T> AnyRequest for Pending<T> {
    fn is_done(&mut self) -> bool {
        Pending::is_done(self)
    }

    fn end(self: Box<Self>) -> Result<()> {
        self.cancel().map(drop)
    }
}

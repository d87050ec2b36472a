//! What all the links of a lane share: who the worker is, and how peers come back to it.

use super::address::Address;
use super::message::{End, Hello, Place};
use super::process::{Descriptors, Processes};
use crate::links::Key;
use crate::{Identity, Secret};
use std::sync::{Arc, Mutex, MutexGuard};
use ucs::event::{EventSet, Signal};
use ucs::memory::SharedFile;
use ucs::sync::lock;
use ucs::{ErrorKind, Result};

pub struct Home {
    pub owner: Identity,
    pub events: Arc<EventSet>,
    pub bell: SharedFile,
    bell_place: Place,
    address: Address,
    /// A descriptor to give up for a moment when the process has no other.
    reserve: Mutex<Option<Signal>>,
    processes: Mutex<Processes>,
}

impl Home {
    pub fn new(
        owner: Identity,
        address: Address,
        events: Arc<EventSet>,
        descriptors: Arc<Descriptors>,
    ) -> Result<Self> {
        let bell = SharedFile::create(c"rucx-bell", crate::board::FILE_SIZE)?;
        Ok(Self {
            owner,
            events,
            bell_place: bell.location()?.into(),
            bell,
            address,
            reserve: Some(Signal::new()?).into(),
            processes: Processes::new(descriptors).into(),
        })
    }

    /// What one of its ends says first, but for what it knows of the other.
    pub fn hello(&self, (peer, channel): Key, secret: Secret, end: End) -> Hello {
        Hello {
            from: self.owner.id.0,
            to: peer.0,
            secret: secret.0,
            channel,
            end,
            address: self.address,
            bell: self.bell_place,
            ..Hello::default()
        }
    }

    pub fn processes(&self) -> MutexGuard<'_, Processes> {
        lock(&self.processes)
    }

    /// Frees the reserve, and says whether it was held.
    pub fn release_reserve(&self) -> bool {
        lock(&self.reserve).take().is_some()
    }

    pub fn restore_reserve(&self) {
        let mut reserve = lock(&self.reserve);
        *reserve = reserve.take().or_else(|| Signal::new().ok());
    }

    /// Whether it lacks its reserve.
    pub fn is_drained(&self) -> bool {
        lock(&self.reserve).is_none()
    }

    /// Tries `open` again with the reserve freed, if it has found no descriptor.
    pub fn with_reserve<T>(&self, mut open: impl FnMut() -> Result<T>) -> Result<T> {
        open().or_else(|cause| match cause.kind() {
            ErrorKind::Exhausted if self.release_reserve() => open(),
            _ => Err(cause),
        })
    }
}

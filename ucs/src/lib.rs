//! What one rucx process needs before it talks to another: the error type, settings, a clock, a
//! slab, mapped memory, copy routines, an event set and a codec for untrusted bytes.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("rucx runs on 64-bit Linux only");

pub mod clock;
pub mod codec;
mod copy;
mod error;
pub mod event;
pub mod log;
pub mod memory;
pub mod random;
pub mod settings;
pub mod slab;
mod view;

pub use copy::prefetch_for_write;
pub use error::{Error, ErrorKind, Result};
pub use settings::Settings;
pub use view::{View, ViewMut};

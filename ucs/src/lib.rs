//! What one rucx process needs before it talks to another: the error type, settings, mapped
//! memory and views of it.
//!
//! Items that these pages do not show serve rucx's own crates, and are not part of the stable API.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("rucx runs on 64-bit Linux only");

#[doc(hidden)]
pub mod clock;
pub mod codec;
mod copy;
mod error;
#[doc(hidden)]
pub mod event;
#[doc(hidden)]
pub mod list;
#[doc(hidden)]
pub mod log;
pub mod memory;
#[doc(hidden)]
pub mod random;
pub mod settings;
#[doc(hidden)]
pub mod slab;
#[doc(hidden)]
pub mod sync;
mod view;

#[doc(hidden)]
pub use copy::{outgrows_cache, prefetch_for_write, tune_copies};
#[doc(hidden)]
pub use error::Detail;
pub use error::{Error, ErrorKind, Result};
pub use settings::Settings;
pub use view::{View, ViewMut};

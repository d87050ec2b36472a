//! The utilities of `ucs`, each alone and in one process.

mod containers;
mod errors;
mod settings;
mod system;

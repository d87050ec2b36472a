//! Runs `rucx_perftest` and `rucx_info` as their users do.

mod batch;
mod death;
mod every_test;
mod info;
mod input;
mod output;
mod settings;
mod tool;

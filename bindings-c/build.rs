//! Gives the shared library the name under which programs ask for UCX's.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucp.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}

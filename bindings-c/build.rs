//! Gives the shared library the name under which programs ask for UCX's, and keeps it loaded.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucp.so.0");
    // The helper thread of a context that was never cleaned up outlives a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}

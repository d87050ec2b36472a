//! A peer's target as each request names it.

use super::initiator::Recipe;
use crate::verbs::mlx5::AddressVector;
use crate::verbs::{Aim, Owned, PortAddress, resolve, sys};
use std::sync::{Arc, Mutex, Weak};
use ucs::Result;

/// The way from a port of ours to a remote one.
struct Path {
    handle: Owned<sys::ibv_ah>,
    vector: AddressVector,
}

/// The paths of one port that are in use, by the remote LID and GID and whether that is needed.
/// On RoCE each costs a look-up that the whole host waits for.
#[derive(Default)]
pub(super) struct Paths(Mutex<foldhash::HashMap<Remote, Weak<Path>>>);

type Remote = (u16, [u8; 16], bool);

fn find_path(recipe: &Recipe, to: &PortAddress) -> Result<Arc<Path>> {
    let Paths(paths) = &recipe.known;
    let known = || ucs::sync::lock(paths);
    let (remote, port) = ((to.lid.get(), to.gid, to.needs_gid), &recipe.port);
    if let Some(path) = known().get(&remote).and_then(Weak::upgrade) {
        return Ok(path);
    }
    // SAFETY: the protection domain is live, and the handle is new.
    let handle = resolve(|| unsafe {
        let create = || sys::ibv_create_ah(port.domain(), &mut recipe.paths.path(port, to));
        let action = "find a path to the peer from";
        Owned::new(sys::ibv_destroy_ah, action, &port.name, create)
    })?;
    let vector = recipe.mlx5.address_vector(&handle)?;
    let (path, mut known) = (Arc::new(Path { handle, vector }), known());
    if known.len() == known.capacity() {
        known.retain(|_, path| path.strong_count() > 0);
        let live = known.len();
        known.reserve(live);
    }
    known.insert(remote, Arc::downgrade(&path));
    Ok(path)
}

pub(super) struct Destination {
    /// Found on first use.
    path: Option<(Aim, Arc<Path>)>,
    /// It keeps the port open until the path has gone.
    recipe: Arc<Recipe>,
    port: PortAddress,
    number: u32,
    key: u64,
}

impl Destination {
    pub fn new(recipe: Arc<Recipe>, port: PortAddress, number: u32, key: u64) -> Self {
        Self {
            path: None,
            recipe,
            port,
            number,
            key,
        }
    }

    /// Makes it ready for posting.
    #[inline]
    pub fn prepare(&mut self) -> Result<()> {
        if self.path.is_none() {
            let path = find_path(&self.recipe, &self.port)?;
            let aim = Aim {
                vector: path.vector.aimed(self.number, self.key),
                handle: path.handle.raw(),
                target: self.number,
                key: self.key,
            };
            self.path = Some((aim, path));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn aim(&self) -> &Aim {
        let path = self.path.as_ref();
        &path.expect("it is prepared before it gets an initiator").0
    }
}

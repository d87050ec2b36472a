//! A peer's target as each request names it, and the posting of those requests.

use super::initiator::Recipe;
use super::masked;
use super::mlx5::AddressVector;
use crate::Atomic;
use crate::verbs::{Owned, PortAddress, QueuePair, Verb, Work, resolve, status, sys};
use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use ucs::Result;

/// The way from a port of ours to a remote one.
struct Path {
    handle: Owned<sys::ibv_ah>,
    /// Present if the initiators take raw requests.
    vector: Option<AddressVector>,
}

/// The paths of one port that are in use, by the remote LID and GID and whether that is needed.
/// On RoCE each costs a look-up that the whole host waits for.
#[derive(Default)]
pub(super) struct Paths(Mutex<foldhash::HashMap<Remote, Weak<Path>>>);

type Remote = (u16, [u8; 16], bool);

fn find_path(recipe: &Recipe, to: &PortAddress) -> Result<Arc<Path>> {
    let known = || {
        recipe
            .known
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    };
    let (remote, port) = ((to.lid.get(), to.gid, to.needs_gid), &recipe.port);
    if let Some(path) = known().get(&remote).and_then(Weak::upgrade) {
        return Ok(path);
    }
    // SAFETY: the protection domain is live, and the handle is new.
    let handle = resolve(|| unsafe {
        let create = || sys::ibv_create_ah(port.domain(), &mut recipe.paths.path(port, to));
        Owned::new(
            sys::ibv_destroy_ah,
            "find a path to the peer from",
            &port.name,
            create,
        )
    })?;
    let vector = recipe
        .is_raw()
        .then(|| recipe.mlx5.address_vector(&handle))
        .transpose()?;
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
    path: Option<Arc<Path>>,
    /// It keeps the port open until the path has gone.
    pub recipe: Arc<Recipe>,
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
            self.path = Some(find_path(&self.recipe, &self.port)?);
        }
        Ok(())
    }

    /// Posts a signalled request.
    ///
    /// # Safety
    /// As [`Route::post`](crate::verbs::Route::post), and `pair` is of the recipe that this was made with.
    #[inline]
    pub unsafe fn post(&self, pair: &QueuePair, work: &Work<'_>, id: u64) -> io::Result<()> {
        let path = self.path.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        // SAFETY: the caller vouches for the pair, an initiator, which has both tables.
        unsafe {
            let extended = sys::ibv_qp_to_qp_ex(pair.raw());
            sys::ibv_wr_start(extended);
            ((*extended).wr_id, (*extended).wr_flags) =
                (id, sys::ibv_send_flags::IBV_SEND_SIGNALED.0);
            if self.build(extended, path, work).is_none() {
                sys::ibv_wr_abort(extended);
                return Err(io::ErrorKind::Unsupported.into());
            }
            status(sys::ibv_wr_complete(extended))
        }
    }

    /// # Safety
    /// As [`Self::post`], between the start and the end of a batch.
    #[inline]
    unsafe fn build(&self, pair: *mut sys::ibv_qp_ex, path: &Path, work: &Work<'_>) -> Option<()> {
        let (key, address, pieces) = (work.remote_key, work.remote_address, work.pieces());
        // SAFETY: the caller vouches for the pair and the pieces. Only builders that it has are read.
        unsafe {
            let builders = (self.recipe.mlx5.builders)(pair);
            match work.verb {
                Verb::Send => sys::ibv_wr_send(pair),
                Verb::Write => sys::ibv_wr_rdma_write(pair, key, address),
                Verb::WriteAndNotify(_) => return None,
                Verb::Read => sys::ibv_wr_rdma_read(pair, key, address),
                Verb::Atomic(&Atomic::Add(addend)) => {
                    sys::ibv_wr_atomic_fetch_add(pair, key, address, addend)
                }
                Verb::Atomic(&Atomic::CompareSwap { compare, swap }) => {
                    sys::ibv_wr_atomic_cmp_swp(pair, key, address, compare, swap)
                }
                Verb::Atomic(atomic) => {
                    let to = masked::aim(path.vector?, self.number, self.key);
                    let request = masked::request(atomic, (*pair).qp_base.qp_num, &to, work)?;
                    (*builders).raw_request?(builders, (&raw const request).cast());
                    return Some(());
                }
            }
            (*builders).set_address?(builders, path.handle.raw(), self.number, self.key);
            if work.inline {
                let buffers: [_; Work::MAX_PIECES] = std::array::from_fn(|at| sys::ibv_data_buf {
                    addr: pieces.get(at).map_or(0, |piece| piece.addr) as *mut _,
                    length: pieces.get(at).map_or(0, |piece| piece.length) as usize,
                });
                sys::ibv_wr_set_inline_data_list(pair, pieces.len(), buffers.as_ptr());
            } else {
                sys::ibv_wr_set_sge_list(pair, pieces.len(), pieces.as_ptr());
            }
        }
        Some(())
    }
}

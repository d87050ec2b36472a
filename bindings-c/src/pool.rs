//! A worker's pool of requests. Each is a block with the library's state and then the caller's
//! area, which is prepared once and keeps its contents from one use to the next.

use crate::abi::ucs_status_t::UCS_ERR_NO_MEMORY;
use crate::abi::{ucp_request_cleanup_callback_t, ucp_request_init_callback_t};
use crate::boundary::{Result, invalid};
use crate::request::{Holder, Request};
use crate::worker::Worker;
use std::alloc::{Layout, alloc, dealloc};
use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

/// What a context's requests look like.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    layout: Layout,
    init: ucp_request_init_callback_t,
    cleanup: ucp_request_cleanup_callback_t,
}

impl Shape {
    pub(crate) fn new(
        size: usize,
        init: ucp_request_init_callback_t,
        cleanup: ucp_request_cleanup_callback_t,
    ) -> Result<Self> {
        let layout =
            Layout::array::<u8>(size).and_then(|area| Layout::new::<Request>().extend(area));
        let (layout, _) = layout.map_err(|_| invalid("request_size is larger than memory"))?;
        Ok(Self {
            layout,
            init,
            cleanup,
        })
    }
}

/// The memory of one request.
pub(crate) struct Block(NonNull<Request>, Layout);

// SAFETY: a block only frees its memory, which any thread may do.
unsafe impl Send for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block owns the allocation, and a request that has ended owns nothing.
        unsafe { dealloc(self.0.as_ptr().cast(), self.1) };
    }
}

/// Requests that the caller still held when their worker was destroyed. They go with the context.
pub(crate) type Orphans = Mutex<Vec<Block>>;

/// Used only under its worker's guard.
pub(crate) struct Pool {
    spare: Cell<Option<NonNull<Request>>>,
    blocks: RefCell<Vec<Block>>,
    shape: Shape,
    orphans: Arc<Orphans>,
}

impl Pool {
    pub(crate) fn new(shape: Shape, orphans: Arc<Orphans>) -> Self {
        Self {
            spare: Cell::new(None),
            blocks: RefCell::default(),
            shape,
            orphans,
        }
    }

    /// A request that the caller will hold. `worker` is the pool's.
    #[inline(always)]
    pub(crate) fn take(&self, worker: &Worker) -> Result<&Request> {
        // SAFETY: a block lasts as long as the pool.
        let request = unsafe {
            self.spare
                .get()
                .map_or_else(|| self.grow(worker), Ok)?
                .as_ref()
        };
        self.lend(request);
        Ok(request)
    }

    /// The request that would be taken next, if that needs no allocation.
    #[inline(always)]
    pub(crate) fn next_spare(&self) -> Option<&Request> {
        // SAFETY: a block lasts as long as the pool.
        self.spare.get().map(|request| unsafe { request.as_ref() })
    }

    /// Takes the [next spare](Pool::next_spare) request.
    #[inline(always)]
    pub(crate) fn lend(&self, request: &Request) {
        self.spare.set(request.next_spare.get());
        request.holder.set(Holder::Borrower);
    }

    /// Takes back one of its requests that has ended.
    #[inline(always)]
    pub(crate) fn give(&self, request: &Request) {
        request.holder.set(Holder::Pool);
        request
            .next_spare
            .set(self.spare.replace(Some(request.into())));
    }

    /// Makes one more request, and returns it as the first of the spares.
    #[cold]
    #[inline(never)]
    fn grow(&self, worker: &Worker) -> Result<NonNull<Request>> {
        let layout = self.shape.layout;
        self.blocks
            .borrow_mut()
            .try_reserve(1)
            .map_err(|_| UCS_ERR_NO_MEMORY)?;
        // SAFETY: the layout starts with a request, and the caller's function gets its own area.
        unsafe {
            let block = NonNull::new(alloc(layout).cast::<Request>()).ok_or(UCS_ERR_NO_MEMORY)?;
            let handle = block.add(1).as_ptr().cast();
            block.write(Request::new(handle, worker, Holder::Pool));
            self.blocks.borrow_mut().push(Block(block, layout));
            if let Some(init) = self.shape.init {
                init(handle);
            }
            self.give(block.as_ref());
            Ok(block)
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for block in self.blocks.take() {
            // SAFETY: the block is live, and the caller's function gets its own area.
            let request = unsafe {
                let request = block.0.as_ref();
                self.shape
                    .cleanup
                    .inspect(|cleanup| cleanup(request.handle()));
                request
            };
            if request.holder.get() == Holder::Borrower {
                request.holder.set(Holder::Context);
                ucs::sync::lock(&self.orphans).push(block);
            }
        }
    }
}

//! `ucp_datatype_t`: turns a pointer, a count and a datatype into a buffer of the core.

use crate::abi::ucs_status_t::{self as Status, *};
use crate::abi::{ucp_datatype_attr_field::*, ucp_dt_type::*, *};
use crate::argument::{answer, array, given, has, not_null, required};
use crate::boundary::{Refusal, Result, invalid, report, status};
use crate::library::{known_status, status_number};
use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use ucp::raw::{Buffer, Span};
use ucp::{Pack, Unpack};
use ucs::{View, ViewMut};

const CONTIGUOUS: u64 = UCP_DATATYPE_CONTIG as u64;
const VECTOR: u64 = UCP_DATATYPE_IOV as u64;
const GENERIC: u64 = UCP_DATATYPE_GENERIC as u64;

/// The datatype of plain bytes.
pub(crate) const BYTES: ucp_datatype_t = 1 << UCP_DATATYPE_SHIFT as u32;

/// The size of an element, if the datatype is contiguous.
#[inline(always)]
pub(crate) fn element_size(datatype: ucp_datatype_t) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == CONTIGUOUS)
        .then_some((datatype >> UCP_DATATYPE_SHIFT as u32) as usize)
}

/// The bytes of `count` elements, if the datatype is contiguous and memory can hold them.
#[inline(always)]
pub(crate) fn contiguous_length(datatype: ucp_datatype_t, count: usize) -> Option<usize> {
    element_size(datatype)?
        .checked_mul(count)
        .filter(|&length| length <= isize::MAX as usize)
}

/// What a generic datatype points to. Its alignment leaves room for the class.
#[repr(align(8))]
struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: *mut c_void,
}

fn generic(datatype: ucp_datatype_t) -> *mut Generic {
    let address = if datatype & UCP_DATATYPE_CLASS_MASK == GENERIC {
        datatype - GENERIC
    } else {
        0
    };
    ptr::with_exposed_provenance_mut(address as usize)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Pack,
    Unpack,
}

/// One use of a generic datatype. It copies the functions, since the datatype may go first.
#[derive(Clone, Copy)]
struct Open {
    pack: Option<unsafe extern "C" fn(*mut c_void, usize, *mut c_void, usize) -> usize>,
    unpack: Option<
        unsafe extern "C" fn(*mut c_void, usize, *const c_void, usize) -> MaybeUninit<Status>,
    >,
    finish: unsafe extern "C" fn(*mut c_void),
    state: *mut c_void,
    length: usize,
    /// What `unpack` returned, if not success.
    refusal: Option<Status>,
}

/// A place in a request for the use of a generic datatype.
#[derive(Default)]
pub(crate) struct Cursor(Cell<Option<Open>>);

impl Cursor {
    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.0.get().is_some()
    }

    pub(crate) fn refusal(&self) -> Option<Status> {
        self.0.get()?.refusal
    }

    /// Ends the use, if there is one.
    #[inline(always)]
    pub(crate) fn finish(&self) {
        if let Some(open) = self.0.get() {
            self.0.set(None);
            // SAFETY: the state came from this datatype's start, and is finished once.
            unsafe { (open.finish)(open.state) };
        }
    }

    /// # Safety
    /// As [`buffer`].
    #[inline(never)]
    unsafe fn open(
        &self,
        datatype: ucp_datatype_t,
        start: *const c_void,
        count: usize,
        direction: Direction,
    ) -> Result<Buffer, Refusal> {
        // SAFETY: the datatype is live, and its functions get what the caller gave for them. The
        // core has the cell's contents to itself until the operation ends.
        unsafe {
            let Generic { ops, context } = *generic(datatype)
                .as_ref()
                .ok_or_else(|| invalid("this call takes no such datatype"))?;
            let lacking = || invalid("the generic datatype lacks a function for this direction");
            let (packed_size, finish) = ops.packed_size.zip(ops.finish).ok_or_else(lacking)?;
            let state = match direction {
                Direction::Pack => {
                    ops.pack.and(ops.start_pack).ok_or_else(lacking)?(context, start, count)
                }
                Direction::Unpack => ops.unpack.and(ops.start_unpack).ok_or_else(lacking)?(
                    context,
                    start.cast_mut(),
                    count,
                ),
            };
            let length = packed_size(state);
            let open = Open {
                pack: ops.pack,
                unpack: ops.unpack,
                finish,
                state,
                length,
                refusal: None,
            };
            let open = NonNull::from((*self.0.as_ptr()).insert(open));
            Ok(match direction {
                Direction::Pack => Buffer::packed(open, length),
                Direction::Unpack => Buffer::unpacked(open, length),
            })
        }
    }
}

impl Pack for Open {
    fn packed_len(&self) -> usize {
        self.length
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> ucs::Result<usize> {
        Ok(self.pack_in_place(offset, out.into()))
    }

    fn pack_in_place(&mut self, offset: usize, out: ViewMut<'_>) -> usize {
        // SAFETY: the state is this function's, and it writes at most that much.
        self.pack.map_or(0, |pack| unsafe {
            pack(self.state, offset, out.as_ptr().cast(), out.len())
        })
    }
}

impl Unpack for Open {
    fn capacity(&self) -> usize {
        self.length
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> ucs::Result<()> {
        self.unpack_in_place(offset, bytes.into()).unwrap_or(Ok(()))
    }

    fn unpack_in_place(&mut self, offset: usize, bytes: View<'_>) -> Option<ucs::Result<()>> {
        // SAFETY: the state is this function's, and it reads at most that much.
        let result = self.unpack.map(|unpack| unsafe {
            unpack(self.state, offset, bytes.as_ptr().cast(), bytes.len())
        });
        let Some(number) = result.map(status_number).filter(|&number| number < 0) else {
            return Some(Ok(()));
        };
        self.refusal = Some(known_status(number).unwrap_or(UCS_ERR_IO_ERROR));
        let refused = ucs::error!(InvalidInput, "the unpack callback returned {number}");
        Some(Err(refused))
    }
}

/// # Safety
/// As [`buffer`].
#[inline(never)]
unsafe fn vector(start: *const c_void, count: usize) -> Result<Buffer, Refusal> {
    const { assert!(size_of::<Span>() == size_of::<ucp_dt_iov_t>()) };
    // SAFETY: the caller's promise; a `ucp_dt_iov_t` is laid out as a span.
    unsafe {
        let spans = array(start.cast::<Span>(), count)?;
        if spans
            .iter()
            .any(|span| span.start.is_null() && span.len > 0)
        {
            return Err(invalid("a piece of a vector is null but not empty").into());
        }
        Ok(Buffer::list(spans).map_err(report)?)
    }
}

/// The buffer of `count` elements at `start`. A generic one is open in `cursor` afterwards.
///
/// # Safety
/// The datatype is live and fits the buffer. That and the cursor last until the operation ends.
#[inline(always)]
pub(crate) unsafe fn buffer(
    datatype: ucp_datatype_t,
    start: *const c_void,
    count: usize,
    direction: Direction,
    cursor: &Cursor,
) -> Result<Buffer, Refusal> {
    // SAFETY: the caller's promise.
    unsafe {
        match datatype & UCP_DATATYPE_CLASS_MASK {
            CONTIGUOUS => match contiguous_length(datatype, count) {
                Some(0) => Ok(Buffer::EMPTY),
                Some(length) if !start.is_null() => Ok(Buffer::flat(start.cast(), length)),
                _ => {
                    Err(invalid("a buffer is null but not empty, or is longer than memory").into())
                }
            },
            VECTOR => vector(start, count),
            _ => cursor.open(datatype, start, count, direction),
        }
    }
}

/// Makes a datatype whose buffers the caller's functions pack and unpack. It serves messages and
/// streams, not puts and gets. `ops` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_create_generic(
    ops: *const ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype_p: *mut ucp_datatype_t,
) -> ucs_status_t {
    // SAFETY: `ops` is whole, and the caller offers the place.
    status(|| unsafe {
        not_null!(ops, datatype_p);
        if (*ops).packed_size.is_none() || (*ops).finish.is_none() {
            return Err(invalid("a generic datatype needs packed_size and finish"));
        }
        let generic = Box::into_raw(Box::new(Generic { ops: *ops, context }));
        *datatype_p = generic.expose_provenance() as u64 | GENERIC;
        Ok(())
    })
}

/// Frees a generic datatype; operations that use it go on. It does nothing for any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    if !generic(datatype).is_null() {
        // SAFETY: it came from `ucp_dt_create_generic`, and the caller gives it up.
        drop(unsafe { Box::from_raw(generic(datatype)) });
    }
}

/// Reports how many bytes a buffer of this datatype packs into.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_query(
    datatype: ucp_datatype_t,
    attr: *mut ucp_datatype_attr_t,
) -> ucs_status_t {
    // SAFETY: the datatype is live, and `attr` has the fields and the buffer that it names.
    status(|| unsafe {
        not_null!(attr);
        if !has!((*attr).field_mask, UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE) {
            return Ok(());
        }
        let count = given!(attr.count, UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        let length = match contiguous_length(datatype, count) {
            Some(length) => length,
            None => {
                let (start, cursor) = (
                    required!(attr.buffer, UCP_DATATYPE_ATTR_FIELD_BUFFER),
                    Cursor::default(),
                );
                let length = buffer(datatype, start, count, Direction::Pack, &cursor)?.len();
                cursor.finish();
                length
            }
        };
        answer!(
            attr.packed_size,
            UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE,
            length
        );
        Ok(())
    })
}

//! Mapped memory, and the sealed files through which processes share it.
//!
//! A shared file cannot shrink, so a mapping of it never raises `SIGBUS`, and it has no name, so
//! it ends with the last process that holds it.

use crate::event::{failed, leaves_free};
use crate::{Error, Result, ViewMut, error};
use rustix::fs::{self, FileType, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

bitflags::bitflags! {
    /// What peers may do with a region.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Rights: u8 {
        /// Get from it.
        const READ = 1;
        /// Put into it.
        const WRITE = 2;
        /// Apply atomics to it.
        const ATOMIC = 4;
    }
}

/// The size of a page.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Readable and writable pages, unmapped on drop.
#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: the pages belong to no thread, and are reached only through views and raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `len` zeroed bytes of this process alone, at `address` if one is given.
    pub fn private(len: usize, address: Option<usize>) -> Result<Self> {
        Self::new(len, address, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    }

    fn new(len: usize, address: Option<usize>, flags: i32, fd: i32, offset: usize) -> Result<Self> {
        let flags = flags | address.map_or(0, |_| libc::MAP_FIXED_NOREPLACE);
        let wanted = std::ptr::without_provenance_mut(address.unwrap_or(0));
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: without `MAP_FIXED` no existing mapping is replaced.
        let start = unsafe { libc::mmap(wanted, len, access, flags, fd, offset as libc::off_t) };
        if start == libc::MAP_FAILED {
            return Err(Error::last_os(format_args!("map {len} bytes")));
        }
        let start = start.cast();
        let mapping = Self { start, len };
        if address.is_some() && start != wanted.cast() {
            return Err(error!(
                Busy,
                "cannot map {len} bytes at {wanted:p}: the address is in use"
            ));
        }
        Ok(mapping)
    }

    /// Moves the pages to `address`, in place of what is there. After an error nothing has changed.
    ///
    /// # Safety
    /// Nothing uses what is there any more.
    #[doc(hidden)]
    pub unsafe fn move_over(&mut self, address: usize) -> Result<()> {
        let (len, flags) = (self.len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: no view of the pages exists, and the caller gives the others up.
        let start = unsafe { libc::mremap(self.start.cast(), len, len, flags, address) };
        if start == libc::MAP_FAILED {
            return Err(Error::last_os(format_args!(
                "map {len} bytes at {address:#x}"
            )));
        }
        self.start = start.cast();
        Ok(())
    }

    /// The bytes.
    #[inline]
    pub fn view(&self) -> ViewMut<'_> {
        // SAFETY: the pages stay mapped while `self` is borrowed, and no reference to them exists.
        unsafe { ViewMut::from_raw(self.start, self.len) }
    }

    /// The first byte's address, which starts a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the pages, and no view of them outlives it.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

/// Where another process on this host can find a [`SharedFile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileLocation {
    /// The owner's process id, in its own namespace.
    pub pid: u32,
    /// The owner's descriptor.
    pub fd: u32,
    /// The device and inode numbers, which tell the file from any other at that place.
    pub inode: (u64, u64),
}

/// A nameless file of fixed size, closed on exec.
#[derive(Debug)]
pub struct SharedFile {
    file: OwnedFd,
    size: usize,
}

impl SharedFile {
    /// A new file of `size` zeroed bytes. `label` shows in `/proc/PID/maps`.
    pub fn create(label: &CStr, size: usize) -> Result<Self> {
        // Growing a file past the limit would raise `SIGXFSZ`.
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        if size as u64 > limit.min(i64::MAX as u64) {
            return Err(error!(
                Exhausted,
                "cannot share {size} bytes: above the file-size limit, see `ulimit -f`"
            ));
        }
        let file = fs::memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(failed("create shared memory"))?;
        fs::ftruncate(&file, size as u64)
            .map_err(|cause| Error::os(format_args!("share {size} bytes"), cause.into()))?;
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        fs::fchmod(&file, Mode::RUSR | Mode::WUSR)
            .and_then(|()| fs::fcntl_add_seals(&file, seals))
            .map_err(failed("seal shared memory"))?;
        Ok(Self { file, size })
    }

    /// Takes a descriptor from a peer, provided that mapping it can never raise `SIGBUS`.
    pub fn adopt(fd: OwnedFd) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        // A file of huge pages can be sealed too, but faults when the pool runs dry.
        let is_plain = |it: fs::StatFs| it.f_type == libc::TMPFS_MAGIC as fs::FsWord;
        if !sealed || !fs::fstatfs(&fd).is_ok_and(is_plain) {
            return Err(error!(
                Malformed,
                "the peer's descriptor is not sealed shared memory"
            ));
        }
        let facts = fs::fstat(&fd).map_err(failed("inspect shared memory"))?;
        let size = facts.st_size as usize;
        Ok(Self { file: fd, size })
    }

    /// Opens another process's file through `/proc`.
    pub fn open(at: FileLocation) -> Result<Self> {
        let path = format!("/proc/{}/fd/{}", at.pid, at.fd);
        let action = format!("open {path}");
        let open = |path, how| fs::open(path, how | OFlags::CLOEXEC, Mode::empty());
        // In another PID namespace the path may name anything, and opening a device or a pipe has
        // effects. `O_PATH` has none.
        let found = open(&path, OFlags::PATH).map_err(failed(&action))?;
        let facts = fs::fstat(&found).map_err(failed(&action))?;
        let is_file = FileType::from_raw_mode(facts.st_mode).is_file();
        if !is_file || (facts.st_dev, facts.st_ino) != at.inode {
            return Err(error!(
                Unreachable,
                "{path} is another file than the peer's"
            ));
        }
        let ours = format!("/proc/self/fd/{}", found.as_raw_fd());
        Self::adopt(open(&ours, OFlags::RDWR).map_err(failed(&action))?)
    }

    /// Where others can [`open`](Self::open) it while this value lives.
    pub fn location(&self) -> Result<FileLocation> {
        let facts = fs::fstat(self).map_err(failed("inspect shared memory"))?;
        Ok(FileLocation {
            pid: std::process::id(),
            fd: self.file.as_raw_fd() as u32,
            inode: (facts.st_dev, facts.st_ino),
        })
    }

    /// Whether a quarter of the process's descriptors may still be free.
    #[doc(hidden)]
    pub fn leaves_descriptors(&self) -> bool {
        leaves_free(self.as_fd(), 4)
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Maps `len` bytes from `offset`, a multiple of the page size, at `address` if one is given.
    /// The mapping stays valid after the file is dropped.
    pub fn map(&self, offset: usize, len: usize, address: Option<usize>) -> Result<Mapping> {
        if offset.checked_add(len).is_none_or(|end| end > self.size) {
            return Err(error!(
                Malformed,
                "shared memory of {} bytes is too small", self.size
            ));
        }
        let fd = self.file.as_raw_fd();
        Mapping::new(len, address, libc::MAP_SHARED, fd, offset)
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

//! Mapped memory, and the sealed files through which processes share it.
//!
//! A shared file cannot shrink, so a mapping of it never raises `SIGBUS`, and it has no name, so
//! it ends with the last process that holds it.

use crate::{Error, Result, ViewMut, error};
use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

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
        let mapping = Self {
            start: start.cast(),
            len,
        };
        if address.is_some() && start != wanted {
            return Err(error!(
                Busy,
                "cannot map {len} bytes at {wanted:p}: the address is in use"
            ));
        }
        Ok(mapping)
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
    file: File,
    size: usize,
}

impl SharedFile {
    /// A new file of `size` zeroed bytes. `label` shows in `/proc/PID/maps`.
    pub fn create(label: &CStr, size: usize) -> Result<Self> {
        check_file_size_limit(size)?;
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: `label` is a C string.
        let fd = unsafe { libc::memfd_create(label.as_ptr(), flags) };
        if fd < 0 {
            return Err(Error::last_os("create shared memory"));
        }
        // SAFETY: the descriptor is new, and nobody else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(size as u64)
            .map_err(|e| Error::os(format_args!("share {size} bytes"), e))?;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: the descriptor is open, and neither call takes a pointer.
        if unsafe { libc::fchmod(fd, 0o600) < 0 || libc::fcntl(fd, libc::F_ADD_SEALS, seals) < 0 } {
            return Err(Error::last_os("seal shared memory"));
        }
        Ok(Self { file, size })
    }

    /// Takes a descriptor from a peer, provided that mapping it can never raise `SIGBUS`.
    pub fn adopt(fd: OwnedFd) -> Result<Self> {
        let file = File::from(fd);
        // SAFETY: `statfs` is plain data, for which zeroes are valid.
        let mut system: libc::statfs = unsafe { std::mem::zeroed() };
        // SAFETY: the descriptor is open, and `system` is a valid place for the result.
        let (seals, status) = unsafe {
            (
                libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS),
                libc::fstatfs(file.as_raw_fd(), &mut system),
            )
        };
        // A file of huge pages can be sealed too, but faults when the pool runs dry.
        if seals < 0
            || seals & libc::F_SEAL_SHRINK == 0
            || status < 0
            || system.f_type != libc::TMPFS_MAGIC
        {
            return Err(error!(
                Malformed,
                "the peer's descriptor is not sealed shared memory"
            ));
        }
        let size = file
            .metadata()
            .map_err(|e| Error::os("inspect shared memory", e))?
            .len();
        Ok(Self {
            file,
            size: size as usize,
        })
    }

    /// Opens another process's file through `/proc`.
    pub fn open(at: FileLocation) -> Result<Self> {
        let path = format!("/proc/{}/fd/{}", at.pid, at.fd);
        let failed = |cause| Error::os(format_args!("open {path}"), cause);
        // In another PID namespace the path may name anything, and opening a device or a pipe has
        // effects. `O_PATH` has none.
        let found = File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(&path)
            .map_err(failed)?;
        let facts = found.metadata().map_err(failed)?;
        if !facts.is_file() || (facts.dev(), facts.ino()) != at.inode {
            return Err(error!(
                Unreachable,
                "{path} is another file than the peer's"
            ));
        }
        let ours = format!("/proc/self/fd/{}", found.as_raw_fd());
        Self::adopt(
            File::options()
                .read(true)
                .write(true)
                .open(ours)
                .map_err(failed)?
                .into(),
        )
    }

    /// Where others can [`open`](Self::open) it while this value lives.
    pub fn location(&self) -> Result<FileLocation> {
        let facts = self
            .file
            .metadata()
            .map_err(|e| Error::os("inspect shared memory", e))?;
        let fd = self.file.as_raw_fd() as u32;
        Ok(FileLocation {
            pid: std::process::id(),
            fd,
            inode: (facts.dev(), facts.ino()),
        })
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
        Mapping::new(
            len,
            address,
            libc::MAP_SHARED,
            self.file.as_raw_fd(),
            offset,
        )
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Growing a file past the limit would raise `SIGXFSZ`.
fn check_file_size_limit(size: usize) -> Result<()> {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: 0,
    };
    // SAFETY: `limit` is a valid place for the result.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if size as u64 > limit.rlim_cur.min(i64::MAX as u64) {
        return Err(error!(
            Exhausted,
            "cannot share {size} bytes: above the file-size limit, see `ulimit -f`"
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_opened_by_location_shares_its_bytes() {
        let file = SharedFile::create(c"test", 4096).unwrap();
        let other = SharedFile::open(file.location().unwrap()).unwrap();
        file.map(0, 4096, None)
            .unwrap()
            .view()
            .copy_from(b"shared"[..].into());
        assert_eq!(
            other.map(0, 6, None).unwrap().view().view().to_vec(),
            b"shared"
        );
        assert!(other.map(0, 4097, None).is_err());
    }

    #[test]
    fn other_files_are_refused() {
        let file = SharedFile::create(c"test", 4096).unwrap();
        assert!(
            SharedFile::open(FileLocation {
                inode: (0, 0),
                ..file.location().unwrap()
            })
            .is_err()
        );
        assert!(SharedFile::adopt(File::open("/dev/null").unwrap().into()).is_err());
    }
}

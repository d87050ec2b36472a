//! Asks the kernel which mapping holds an address.

use linux_raw_sys::general::{procmap_query, procmap_query_flags as Flags};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

const MAPS: &str = "/proc/thread-self/maps";

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Area {
    pub range: Range<usize>,
    /// Whether it is private, anonymous and writable. Other memory can change its pages with no
    /// event: a file may be truncated, and a read-only page may be the shared one of zeroes.
    pub ordinary: bool,
}

pub(super) fn holding(address: usize) -> Option<Area> {
    let maps = File::open(MAPS).ok()?;
    query(&maps, address).or_else(|| scan(maps, address))
}

/// Whether the process has more mappings than `count`.
pub(super) fn exceed(count: usize) -> bool {
    File::open(MAPS).is_ok_and(|maps| BufReader::new(maps).split(b'\n').nth(count).is_some())
}

/// From Linux 6.11. Its cost does not grow with the process's other mappings.
fn query(maps: &File, address: usize) -> Option<Area> {
    // SAFETY: zeroes are valid for the plain structure. With no buffers named, the call writes only that.
    let found = unsafe {
        let mut query: procmap_query = std::mem::zeroed();
        (query.size, query.query_addr) = (size_of_val(&query) as u64, address as u64);
        let request = libc::_IOWR::<procmap_query>(b'f'.into(), 17);
        (libc::ioctl(maps.as_raw_fd(), request, &raw mut query) == 0).then_some(query)?
    };
    let has = |flag: Flags| found.vma_flags & flag as u64 != 0;
    let private = has(Flags::PROCMAP_QUERY_VMA_WRITABLE) && !has(Flags::PROCMAP_QUERY_VMA_SHARED);
    Some(Area {
        range: found.vma_start as usize..found.vma_end as usize,
        ordinary: private && found.inode == 0,
    })
}

fn scan(maps: File, address: usize) -> Option<Area> {
    let parse = |line: Vec<u8>| {
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split(' ');
        let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
        let hexadecimal = |text| usize::from_str_radix(text, 16).ok();
        Some(Area {
            range: hexadecimal(start)?..hexadecimal(end)?,
            ordinary: rights.contains('w') && rights.ends_with('p') && fields.nth(2)? == "0",
        })
    };
    let mut areas = BufReader::new(maps)
        .split(b'\n')
        .map_while(|line| parse(line.ok()?));
    areas
        .find(|area| area.range.end > address)
        .filter(|area| area.range.start <= address)
}

#[cfg(test)]
mod tests {
    use super::*;
    use ucs::memory::{Mapping, SharedFile};

    #[test]
    fn only_private_anonymous_writable_memory_is_ordinary_by_either_way_of_asking() {
        let private = Mapping::private(4096, None).unwrap();
        let shared = SharedFile::create(c"test", 4096)
            .unwrap()
            .map(0, 4096, None)
            .unwrap();
        for (address, ordinary) in [
            (private.as_ptr().addr(), Some(true)),
            (shared.as_ptr().addr(), Some(false)),
            ("a constant".as_ptr().addr(), Some(false)),
            (0, None),
        ] {
            let maps = File::open("/proc/self/maps").unwrap();
            for area in [holding(address), scan(maps, address)] {
                assert!(area.as_ref().is_none_or(|it| it.range.contains(&address)));
                assert_eq!(area.map(|it| it.ordinary), ordinary);
            }
        }
    }
}

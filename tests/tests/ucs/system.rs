//! Clocks, events and shared files.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;
use ucs::clock::Pacer;
use ucs::event::{EventSet, Interest, Signal, Timer, wait_readable};
use ucs::memory::SharedFile;

#[test]
fn a_spinning_loop_is_due_regularly_and_when_hurried() {
    let mut pacer = Pacer::default();
    assert!((0..100_000).filter(|_| pacer.due()).count() >= 20);
    pacer.hurry();
    assert!(pacer.due());
}

#[test]
fn a_set_reports_a_signal_and_a_timer_until_they_are_reset() {
    let set = EventSet::new().unwrap();
    let (signal, timer) = (Signal::new().unwrap(), Timer::new().unwrap());
    set.add(signal.as_fd(), Interest::Read, 1).unwrap();
    set.add(timer.as_fd(), Interest::Read, 2).unwrap();
    signal.raise();
    assert_eq!(set.ready().collect::<Vec<_>>(), [1]);
    assert!(signal.clear() && !signal.clear());
    timer.set(Some(Duration::ZERO));
    assert!(wait_readable(set.as_fd(), Some(Duration::from_secs(30))));
    timer.set(None);
    assert_eq!(set.ready().count(), 0);
}

#[test]
fn a_file_opened_by_location_shares_its_bytes() {
    let file = SharedFile::create(c"test", 4096).unwrap();
    let other = SharedFile::open(file.location().unwrap()).unwrap();
    let [ours, theirs] = [&file, &other].map(|it| it.map(0, 6, None).unwrap());
    ours.view().copy_from(b"shared"[..].into());
    assert_eq!(theirs.view().view().to_vec(), b"shared");
    assert!(other.map(0, 4097, None).is_err());
}

#[test]
fn other_files_are_refused() {
    let file = SharedFile::create(c"test", 4096).unwrap();
    let mut elsewhere = file.location().unwrap();
    elsewhere.inode = (0, 0);
    assert!(SharedFile::open(elsewhere).is_err());
    assert!(SharedFile::adopt(File::open("/dev/null").unwrap().into()).is_err());
}

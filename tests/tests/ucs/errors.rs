//! What errors say, and that damaged bytes give one.

use std::io;
use ucs::codec::{HEAD_LEN, Seal, seal, sealed_len, unseal};
use ucs::{Error, ErrorKind, error};

const NOTE: Seal = Seal {
    tag: b'N',
    name: "note",
};

#[test]
fn a_descriptor_limit_names_its_remedy() {
    let error = Error::os("open a socket", io::Error::from_raw_os_error(libc::EMFILE));
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(error.to_string().contains("ulimit -n"), "{error}");
}

#[test]
fn an_io_error_keeps_the_kind_and_the_words() {
    let error = io::Error::from(error!(TimedOut, "late"));
    assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    assert_eq!(error.to_string(), "late");
    assert_eq!(
        error.downcast::<Error>().unwrap().kind(),
        ErrorKind::TimedOut
    );
}

#[test]
fn every_flipped_bit_and_every_cut_is_found() {
    let blob = seal(NOTE, b"payload").unwrap();
    assert_eq!(
        unseal(NOTE, &[&blob[..], &[0; 9]].concat()).unwrap().rest(),
        b"payload"
    );
    for bit in 0..blob.len() * 8 {
        let mut damaged = blob.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(unseal(NOTE, &damaged).is_err() && unseal(NOTE, &blob[..bit / 8]).is_err());
        assert!(bit >= HEAD_LEN * 8 || sealed_len(NOTE, damaged.first_chunk().unwrap()).is_err());
    }
}

//! Slabs, and the lists through them.

use ucs::list::{Chains, Queue};
use ucs::slab::{Handle, Slab};

#[test]
fn no_guess_finds_a_free_slot() {
    let mut slab = Slab::default();
    let handles = [1, 2, 3].map(|value| slab.insert(value));
    assert_eq!(
        handles.map(|handle| slab.remove(handle)),
        [Some(1), Some(2), Some(3)]
    );
    let next = slab.next_spare().unwrap();
    for bits in (0..4)
        .flat_map(|generation| [0, 1, 2, u32::MAX.into()].map(|index| generation << 32 | index))
    {
        assert_eq!(slab.get(Handle::from_bits(bits)), None);
    }
    assert_eq!(slab.insert(4), next);
}

#[test]
fn a_stale_handle_misses_the_next_value_in_its_slot() {
    let mut slab = Slab::default();
    let old = slab.insert("old");
    assert_eq!(slab.remove(old), Some("old"));
    let new = slab.insert("new");
    assert_eq!(new.index(), old.index());
    assert_eq!((slab.get(old), slab.get(new)), (None, Some(&"new")));
    assert_eq!(
        (slab.remove(old), slab.get(Handle::NONE), slab.len()),
        (None, None, 1)
    );
}

#[test]
fn the_order_survives_a_removal_from_any_place() {
    for gone in 0..4 {
        let (mut queue, mut chains) = (Queue::default(), Chains::default());
        let ids = [0, 1, 2, 3].map(|value| queue.push(value));
        (0..4).for_each(|value| chains.push(value % 2, ids[value]));
        assert_eq!(queue.remove(ids[gone]), Some(gone));
        chains.unlink(gone % 2, ids[gone]);
        queue.push(4);
        assert_eq!(queue.remove(ids[gone]), None);
        assert_eq!(chains.first(gone % 2), Some(ids[gone ^ 2]));
        let left: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert_eq!(left, Vec::from_iter((0..5).filter(|&value| value != gone)));
    }
}

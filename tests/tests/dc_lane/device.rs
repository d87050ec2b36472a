//! What the lane checks and asks of its device.

use crate::{NO_PROBES, link_to, open};
use rucx_tests::Rng;
use rucx_tests::rdma::{by_bits, double, driver, fact, refusal};
use uct::{Atomic, Sent, Token, Wide};

/// Checks that exactly these widths are offered, and that each follows the model through the device.
fn assert_masked_widths(widths: &[usize]) {
    let (mut all, mut dice) = (open(2, &[NO_PROBES]), Rng::with_seed(6));
    let (at, before) = (link_to(&mut all, 1, 0), double::count("raw_masked"));
    assert_eq!(
        all[0].lane.caps().masked_widths,
        widths.iter().sum::<usize>()
    );
    let (mut value, bytes) = ([0; 4], |value: Wide| value.map(u64::to_ne_bytes).concat());
    for (width, round) in [8, 16, 32]
        .into_iter()
        .flat_map(|width| (0..40).map(move |round| (width, round)))
    {
        let mut random = |ands| -> Wide {
            std::array::from_fn(|_| (0..ands).fold(u64::MAX, |word, _| word & dice.u64(..)))
        };
        let atomic = match round % 4 {
            0 => Atomic::MaskedAdd {
                width,
                addend: random(1),
                boundaries: random(6),
            },
            1 => Atomic::MaskedAdd {
                width,
                addend: random(0),
                boundaries: [0; 4],
            },
            _ => {
                let compare = if round % 4 == 2 { value } else { random(1) };
                Atomic::MaskedCompareSwap {
                    width,
                    compare,
                    compare_mask: random(2),
                    swap: random(1),
                    swap_mask: random(1),
                }
            }
        };
        if !widths.contains(&width) {
            assert_eq!(
                all[0].lane.atomic(&at, &atomic, Token::default()),
                Sent::Invalid
            );
            continue;
        }
        let old = all[0].complete(|lane, token| lane.atomic(&at, &atomic, token));
        assert_eq!(old, bytes(value)[..width], "{atomic:x?}");
        value = by_bits(&atomic, value);
        assert_eq!(
            all[1].memory().take(32).view().to_vec(),
            bytes(value),
            "{atomic:x?}"
        );
    }
    assert_eq!(
        double::count("raw_masked") - before,
        40 * widths.len() as u64
    );
}

#[test]
#[ignore = "needs the mlx5 double"]
fn masked_atomics_follow_a_bit_by_bit_model_in_either_reply_order() {
    double::alone(|| {
        for big_endian in [0, 1] {
            double::set("MASKED_REPLY8_BE", big_endian);
            assert_masked_widths(&[8, 16, 32]);
        }
        assert_eq!(
            fact(&*driver("dc", &[]).unwrap(), "masked atomics"),
            "8, 16, 32 bytes"
        );
    });
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_width_whose_self_check_fails_is_not_offered() {
    let cases: [(_, _, &[usize]); 5] = [
        ("MASKED_WRONG", "16", &[8, 32]),
        ("MASKED_WIDTHS", "4,16", &[16]),
        ("MASKED_WIDTHS", "", &[]),
        ("MASKED_CARRY", "1", &[8]),
        ("MASKED_CARRY", "2", &[8]),
    ];
    for (name, value, widths) in cases {
        double::alone(|| {
            double::set(name, value);
            assert_masked_widths(widths);
        });
    }
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_device_that_fails_the_self_check_has_no_lane_and_says_why() {
    let cases = [
        ("NO_DC", 1, "cannot create a DC target"),
        ("NO_ATOMICS", 1, "no atomics"),
        ("FAIL_NTH", 2, "self-check of a put, a get and a message"),
    ];
    for (name, value, reason) in cases {
        double::alone(|| {
            double::set("DEVICES", 1);
            double::set(name, value);
            // A request fails only once, and the portable path is the last resort.
            let direct = if name == "FAIL_NTH" { "n" } else { "y" };
            let message = refusal("dc", &[("IB_MLX5_DIRECT", direct)]);
            assert!(
                message.contains("mlx5_0:1") && message.contains(reason),
                "{message}"
            );
            assert!(driver("rc_verbs", &[]).is_ok());
        });
    }
}

#[test]
#[ignore = "needs the mlx5 double"]
fn the_read_depth_is_the_most_that_the_device_takes() {
    for most in [16, 4] {
        double::alone(|| {
            double::set("MAX_DC_RD_ATOMIC", most);
            assert_eq!(
                fact(&*driver("dc", &[]).unwrap(), "read depth"),
                most.to_string()
            );
        });
    }
}

#[test]
#[ignore = "needs the mlx5 double"]
fn a_remote_port_is_resolved_once_and_only_when_it_is_used() {
    double::alone(|| {
        double::set("ROCE", 1);
        let mut all = open(1, &[]);
        double::set("HOST", 1);
        all.extend(open(10, &[("RC_RX_QUEUE_LEN", "8")]));
        let before = double::count("resolutions");
        for peer in 1..all.len() {
            let card = all[peer].card();
            all[0].connect(&card, 0);
        }
        assert_eq!(double::count("resolutions"), before);
        (1..all.len()).for_each(|peer| _ = link_to(&mut all, peer, 0));
        // Once in each direction.
        assert_eq!(double::count("resolutions"), before + 2);
    });
}

//! Which of our ports and which of a peer's a link joins. The choice needs nothing but the two
//! addresses, and both ends make the same.

use super::{LaneAddress, PortAddress};
use crate::MAX_RAILS;
use smallvec::SmallVec;
use ucs::{Error, ErrorKind, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rails {
    /// For each rail, the index of our port and of the peer's. Frames take the first.
    pub ends: SmallVec<[(u8, u8); MAX_RAILS]>,
    /// How many of them carry transfers. Any others lead to a first port, which performs the atomics.
    pub striped: usize,
}

impl Rails {
    /// Chooses among the pairs that reach each other and that the transport's check `allows`.
    pub fn choose(
        ours: &LaneAddress,
        theirs: &LaneAddress,
        allows: impl Fn(&PortAddress, &PortAddress) -> Result<()>,
    ) -> Result<Self> {
        // It is worked out from the side of the lower worker.
        let mirrored = ours.worker > theirs.worker;
        let mirror = |(i, j)| if mirrored { (j, i) } else { (i, j) };
        let (mut pairs, mut refusals) = (Vec::new(), Vec::new());
        for (i, one) in (0u8..).zip(&ours.ports) {
            // A link of a worker to itself has one queue pair for each rail.
            let others = (0u8..).zip(&theirs.ports);
            for (j, other) in others.filter(|&(j, _)| i == j || ours.worker != theirs.worker) {
                let way = one.way_to(other);
                match way.and_then(|way| allows(one, other).map(|()| way)) {
                    Ok(routed) => {
                        let class = (one.class().max(other.class()), routed);
                        let far = u8::from(one.far) + u8::from(other.far);
                        let place = (far, one.name != other.name, i.min(j), i + j);
                        pairs.push((class, place, mirror((i, j))));
                    }
                    Err(cause) if !refusals.contains(&cause.to_string()) => {
                        refusals.push(cause.to_string())
                    }
                    Err(_) => {}
                }
            }
        }
        pairs.sort_unstable();
        let Some(&(best, ..)) = pairs.first() else {
            return Err(Error::new(ErrorKind::Unreachable, refusals.join(", and ")));
        };
        let mut ends = SmallVec::<[_; MAX_RAILS]>::new();
        // Stripes are equal, so a slower rail would hold the others back.
        for &(_, _, (i, j)) in pairs.iter().filter(|pair| pair.0 == best) {
            let unused = ends.iter().all(|&(k, l)| i != k && j != l);
            if unused && ends.len() < ours.stripes.min(theirs.stripes).into() {
                ends.push((i, j));
            }
        }
        let striped = ends.len();
        for side in 0..2 {
            let is_first = |&(i, j): &(u8, u8)| [i, j][side] == 0;
            if !ends.iter().any(is_first) && ends.len() < MAX_RAILS {
                ends.extend(pairs.iter().map(|pair| pair.2).find(is_first));
            }
        }
        let ends = ends.into_iter().map(mirror).collect();
        Ok(Self { ends, striped })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::wire::Network;
    use crate::verbs::wire::tests::{lane, port};

    fn choose(ours: &[PortAddress], theirs: &[PortAddress]) -> Result<Vec<(u8, u8)>> {
        let rails = Rails::choose(&lane(1, ours), &lane(2, theirs), |_, _| Ok(()))?;
        Ok(rails.ends[..rails.striped].to_vec())
    }

    fn roce(address: &str, routed: bool) -> PortAddress {
        PortAddress {
            gid: address.parse::<std::net::Ipv6Addr>().unwrap().octets(),
            network: Network::RoceV2,
            prefix: 24,
            routed,
            ..port(9, 0)
        }
    }

    #[test]
    fn rails_join_ports_of_one_subnet_name_and_speed() {
        let (a, b) = (port(0, 0), port(1, 0));
        assert_eq!(choose(&[a, b], &[a, b]).unwrap(), [(0, 0), (1, 1)]);
        assert_eq!(choose(&[a, b], &[b, a]).unwrap(), [(0, 1), (1, 0)]);
        assert_eq!(choose(&[a, b], &[port(0, 5), b]).unwrap(), [(1, 1)]);
        let speed = 250.into();
        let slow = PortAddress { speed, ..b };
        assert_eq!(choose(&[a, slow], &[a, slow]).unwrap(), [(0, 0)]);
        let far = |port| PortAddress { far: true, ..port };
        assert_eq!(choose(&[a, far(b)], &[b, far(a)]).unwrap()[0], (0, 0));
        let near = roce("fe80::1", true);
        assert_eq!(choose(&[near, far(a)], &[near, far(a)]).unwrap(), [(1, 1)]);
    }

    #[test]
    fn ports_that_cannot_reach_each_other_are_refused_with_the_reason() {
        let (one, other) = ("::ffff:192.0.2.1", "::ffff:198.51.100.1");
        let keyed = |key: u16| PortAddress {
            pkey: key.into(),
            ..port(0, 0)
        };
        let (v2, ipv6) = (roce(one, true), roce("2001:db8::1", true));
        let network = Network::RoceV1;
        let v1 = PortAddress { network, ..v2 };
        for (ours, theirs, reason) in [
            (port(0, 0), port(0, 1), "subnets"),
            (keyed(0x7fff), keyed(0x7fff), "UCX_IB_PKEY"),
            (keyed(0x8001), keyed(0x8002), "UCX_IB_PKEY"),
            (port(0, 0), v2, "InfiniBand does not reach RoCE v2"),
            (v1, v2, "RoCE v1 does not reach RoCE v2"),
            (v2, ipv6, "UCX_IB_GID_INDEX"),
            (v2, roce(other, false), "no route"),
        ] {
            let cause = choose(&[ours], &[theirs]).unwrap_err();
            assert!(cause.to_string().contains(reason), "{cause}");
        }
        assert!(choose(&[keyed(0x7fff)], &[keyed(0xffff)]).is_ok());
        assert!(choose(&[roce(one, true)], &[roce(other, true)]).is_ok());
    }

    #[test]
    fn both_ends_choose_alike_and_reach_each_others_first_port_if_they_can() {
        let mut dice = fastrand::Rng::with_seed(14);
        for _ in 0..5000 {
            let [ours, theirs] = [1, 2].map(|worker| {
                let (count, stripes) = (dice.usize(1..=MAX_RAILS), dice.u8(1..=2));
                let any = |_| PortAddress {
                    far: dice.bool(),
                    speed: dice.u16(1..3).into(),
                    ..port(dice.u16(..4), dice.u8(..2))
                };
                let ports = Vec::from_iter((0..count).map(any));
                LaneAddress {
                    stripes,
                    ..lane(worker, &ports)
                }
            });
            let choose = |from, to| Rails::choose(from, to, |_, _| Ok(())).ok();
            let (there, mut back) = (choose(&ours, &theirs), choose(&theirs, &ours));
            (back.iter_mut().flat_map(|it| &mut it.ends)).for_each(|it| *it = (it.1, it.0));
            assert_eq!(there, back);
            let reaches_first = |it: &PortAddress| it.way_to(&theirs.ports[0]).is_ok();
            let has_first = there.is_some_and(|it| it.ends.iter().any(|ends| ends.1 == 0));
            assert_eq!(has_first, ours.ports.iter().any(reaches_first));
            let to_itself = choose(&ours, &ours).unwrap();
            assert!(to_itself.ends.iter().all(|(i, j)| i == j));
        }
    }
}

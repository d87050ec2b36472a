//! Recognises a launcher by the variables that it sets.

use super::{Meeting, Way, check_place, pmi::Server};
use crate::Result;
use std::{num::NonZeroU16, str::FromStr};
use ucs::error;

/// The variables that hold a rank and a size, the innermost launcher first.
const PLACES: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A variable of this process, without the spaces around it. An empty one is not set.
pub(super) fn variable(name: &str) -> Option<String> {
    let text = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(text).filter(|text| !text.is_empty())
}

/// The error for a variable whose value is not `what` it should be.
pub(super) fn expected(name: &str, text: &str, what: &str) -> crate::Error {
    error!(InvalidInput, "{name}={text:?}: expected {what}")
}

/// The value of `name`, which must be set because `beside` is.
fn required<T: FromStr>(lookup: Lookup<'_>, name: &str, beside: &str, what: &str) -> Result<T> {
    let unset = || error!(InvalidInput, "{beside} is set, so {name} must be set too");
    let text = lookup(name).ok_or_else(unset)?;
    text.parse().map_err(|_| expected(name, &text, what))
}

/// Whether this process's PMI variables are older than the variables `others`: their descriptor has been
/// closed, or its ancestors had them before they had those.
pub(super) fn is_pmi_outer(others: [&str; 2]) -> bool {
    /// Wrappers between a launcher and its ranks are few.
    const ANCESTORS: usize = 16;
    let descriptor = variable("PMI_FD").and_then(|text| text.parse::<i32>().ok());
    // SAFETY: the call takes no pointer, and changes nothing.
    let is_inherited = |fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0;
    if descriptor.is_some_and(|fd| !is_inherited(fd)) {
        return true;
    }
    let parent = |pid: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let ancestors = std::iter::successors(Some(std::os::unix::process::parent_id()), parent);
    let environments =
        ancestors.map_while(|pid| std::fs::read(format!("/proc/{pid}/environ")).ok());
    let shares = |environment: Vec<u8>| {
        let is_same = |name: &&str| {
            let prefix = format!("{name}=");
            let theirs = environment
                .split(|&byte| byte == 0)
                .find_map(|it| it.strip_prefix(prefix.as_bytes()));
            theirs
                == std::env::var_os(name)
                    .as_ref()
                    .map(|ours| ours.as_encoded_bytes())
        };
        (
            ["PMI_FD", "PMI_RANK", "PMI_PORT", "PMI_ID"]
                .iter()
                .all(is_same),
            others.iter().all(is_same),
        )
    };
    environments
        .take(ANCESTORS)
        .map(shares)
        .find(|&both| both != (true, true))
        == Some((true, false))
}

pub(super) fn detect(
    lookup: Lookup<'_>,
    is_pmi_outer: fn([&str; 2]) -> bool,
) -> Result<Option<Way>> {
    let has = |name| lookup(name).is_some();
    let count = |name, beside| required::<usize>(lookup, name, beside, "a whole number");
    // A batch script has Slurm's variables too, though it is the only process.
    let counts = |size| size != "SLURM_NTASKS" || has("MASTER_ADDR");
    let names = PLACES
        .into_iter()
        .find(|&(rank, size)| has(rank) && has(size) && counts(size));
    let can_meet = has("MASTER_ADDR") && has("MASTER_PORT");
    // A wrapper may only have copied PMI's own place.
    let is_inner = |(rank, size)| {
        let is_copy =
            rank == "RANK" && [rank, size].map(lookup) == ["PMI_RANK", "PMI_SIZE"].map(lookup);
        (can_meet || has("PMIX_NAMESPACE")) && !is_copy && is_pmi_outer([rank, size])
    };
    // The PMI variables around torchrun belong to the launcher that started torchrun itself.
    if (has("PMI_FD") || has("PMI_PORT"))
        && !has("TORCHELASTIC_RUN_ID")
        && !names.is_some_and(is_inner)
    {
        if has("PMI_FD") {
            return Ok(Some(Way::Pmi(Server::Inherited {
                fd: required(lookup, "PMI_FD", "PMI_FD", "a descriptor")?,
                rank: count("PMI_RANK", "PMI_FD")?,
                size: count("PMI_SIZE", "PMI_FD")?,
            })));
        }
        if let Some(address) = lookup("PMI_PORT") {
            let id = count("PMI_ID", "PMI_PORT")?;
            return Ok(Some(Way::Pmi(Server::Listening { address, id })));
        }
    }
    let Some(names) = names else {
        // Half of the pair is a mistake only where a job is clearly meant.
        for (one, other) in [("RANK", "WORLD_SIZE"), ("WORLD_SIZE", "RANK")] {
            if has(one) && has("MASTER_ADDR") {
                required::<String>(lookup, other, one, "a value")?;
            }
        }
        return Ok(None);
    };
    let (rank, size) = (count(names.0, names.1)?, count(names.1, names.0)?);
    check_place(rank, size)
        .map_err(|cause| error!(InvalidInput, "{} and {}: {cause}", names.0, names.1))?;
    if size == 1 {
        return Ok(Some(Way::Spawn(1)));
    }
    if !can_meet && has("PMIX_NAMESPACE") && lookup("PMIX_RANK") == lookup(names.0) {
        return Ok(Some(Way::Pmix(rank, size)));
    }
    let host: String = required(lookup, "MASTER_ADDR", names.0, "a host")?;
    let port: NonZeroU16 = required(lookup, "MASTER_PORT", names.0, "a port from 1 to 65535")?;
    let mut meeting = Meeting::new(&host, port.get(), rank, size);
    // The launcher's own store may hold the port, and torchrun says when it does.
    let spare = port.get().checked_add(1).unwrap_or(u16::MAX - 1);
    if lookup("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
        meeting.ports.clear();
    }
    meeting.ports.push(spare);
    Ok(Some(Way::Meet(meeting)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(variables: &str) -> String {
        let lookup = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        };
        match detect(&lookup, |_| false) {
            Ok(Some(Way::Meet(it))) => {
                format!("{} of {} at {} {:?}", it.rank, it.size, it.host, it.ports)
            }
            Ok(other) => format!("{other:?}"),
            Err(cause) => cause.to_string(),
        }
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let pmi = "PMI_FD=5 PMI_RANK=0 PMI_SIZE=2";
        let torchrun = "TORCHELASTIC_RUN_ID=x TORCHELASTIC_USE_AGENT_STORE=True";
        let (slurm, step) = ("SLURM_PROCID=3 SLURM_NTASKS=4", "SLURM_STEP_NUM_TASKS=5");
        let open_mpi = "OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=7";
        let inherited = "Some(Pmi(Inherited { fd: 5, rank: 0, size: 2 }))";
        for (variables, expected) in [
            (&["RANK=1 WORLD_SIZE=2"][..], "1 of 2 at ::1 [70, 71]"),
            (&[slurm], "3 of 4 at ::1 [70, 71]"),
            (&[slurm, step], "3 of 5 at ::1 [70, 71]"),
            (&[slurm, open_mpi], "6 of 7 at ::1 [70, 71]"),
            (
                &[pmi, torchrun, "RANK=1 WORLD_SIZE=8"],
                "1 of 8 at ::1 [71]",
            ),
            (&[pmi, slurm], inherited),
        ] {
            let variables = variables.join(" ") + " MASTER_ADDR=[::1] MASTER_PORT=70";
            assert_eq!(found(&variables), expected);
        }
    }

    #[test]
    fn open_mpi_needs_no_further_variable_but_honours_a_meeting_place() {
        let open_mpi = "OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=7 PMIX_NAMESPACE=a PMIX_RANK=6";
        assert_eq!(found(open_mpi), "Some(Pmix(6, 7))");
        assert_eq!(
            found(&format!("{open_mpi} MASTER_ADDR=a MASTER_PORT=7")),
            "6 of 7 at a [7, 8]"
        );
    }

    #[test]
    fn a_batch_script_and_a_stray_variable_are_no_launcher() {
        for variables in ["", "SLURM_PROCID=0 SLURM_NTASKS=4", "RANK=captain"] {
            assert_eq!(found(variables), "None");
        }
    }

    #[test]
    fn a_bad_or_missing_variable_is_named() {
        for (variables, expected) in [
            ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR must be set"),
            ("RANK=0 MASTER_ADDR=a", "WORLD_SIZE must be set"),
            (
                "RANK=-1 WORLD_SIZE=2",
                "RANK=\"-1\": expected a whole number",
            ),
            ("RANK=2 WORLD_SIZE=2", "no rank 2 in a job of 2"),
            ("RANK=0 WORLD_SIZE=0", "not 0"),
            (
                "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=0",
                "MASTER_PORT=\"0\"",
            ),
            ("PMI_FD=5 PMI_RANK=0", "PMI_SIZE must be set"),
        ] {
            assert!(found(variables).contains(expected), "{}", found(variables));
        }
    }
}

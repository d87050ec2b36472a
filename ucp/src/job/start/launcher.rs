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
fn required<T: FromStr>(name: &str, beside: &str, what: &str) -> Result<T> {
    let unset = || error!(InvalidInput, "{beside} is set, so {name} must be set too");
    let text = variable(name).ok_or_else(unset)?;
    text.parse().map_err(|_| expected(name, &text, what))
}

/// Whether this process's PMI variables are older than the variables `others`: their descriptor has been
/// closed, or its ancestors had them before they had those.
fn is_pmi_outer(others: [&str; 2]) -> bool {
    /// Wrappers between a launcher and its ranks are few.
    const ANCESTORS: usize = 16;
    const PMI: [&str; 4] = ["PMI_FD", "PMI_RANK", "PMI_PORT", "PMI_ID"];
    let descriptor = variable("PMI_FD").and_then(|text| text.parse::<i32>().ok());
    // SAFETY: the call takes no pointer, and changes nothing.
    let is_inherited = |fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0;
    if descriptor.is_some_and(|fd| !is_inherited(fd)) {
        return true;
    }
    let parent = |pid: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let line = status.lines().find_map(|it| it.strip_prefix("PPid:"))?;
        line.trim().parse().ok()
    };
    let ancestors = std::iter::successors(Some(std::os::unix::process::parent_id()), parent);
    let environment = |pid| std::fs::read(format!("/proc/{pid}/environ")).ok();
    for environment in ancestors.take(ANCESTORS).map_while(environment) {
        let is_same = |name: &str| {
            let (prefix, ours) = (format!("{name}="), std::env::var_os(name));
            let mut entries = environment.split(|&byte| byte == 0);
            let theirs = entries.find_map(|it| it.strip_prefix(prefix.as_bytes()));
            theirs == ours.as_ref().map(|ours| ours.as_encoded_bytes())
        };
        if !PMI.into_iter().all(is_same) {
            return false;
        } else if !others.into_iter().all(is_same) {
            return true;
        }
    }
    false
}

/// The way in that this process's variables name, if any.
pub(super) fn detect() -> Result<Option<Way>> {
    let has = |name| variable(name).is_some();
    let count = |name, beside| required::<usize>(name, beside, "a whole number");
    // A batch script has Slurm's variables too, though it is the only process.
    let counts = |size| size != "SLURM_NTASKS" || has("MASTER_ADDR");
    let names = PLACES
        .into_iter()
        .find(|&(rank, size)| has(rank) && has(size) && counts(size));
    let can_meet = has("MASTER_ADDR") && has("MASTER_PORT");
    // A wrapper may only have copied PMI's own place.
    let is_inner = |(rank, size)| {
        let is_copy =
            rank == "RANK" && [rank, size].map(variable) == ["PMI_RANK", "PMI_SIZE"].map(variable);
        (can_meet || has("PMIX_NAMESPACE")) && !is_copy && is_pmi_outer([rank, size])
    };
    // The PMI variables around torchrun belong to the launcher that started torchrun itself.
    if (has("PMI_FD") || has("PMI_PORT"))
        && !has("TORCHELASTIC_RUN_ID")
        && !names.is_some_and(is_inner)
    {
        if has("PMI_FD") {
            return Ok(Some(Way::Pmi(Server::Inherited {
                fd: required("PMI_FD", "PMI_FD", "a descriptor")?,
                rank: count("PMI_RANK", "PMI_FD")?,
                size: count("PMI_SIZE", "PMI_FD")?,
            })));
        }
        if let Some(address) = variable("PMI_PORT") {
            let id = count("PMI_ID", "PMI_PORT")?;
            return Ok(Some(Way::Pmi(Server::Listening { address, id })));
        }
    }
    let Some(names) = names else {
        // Half of the pair is a mistake only where a job is clearly meant.
        for (one, other) in [("RANK", "WORLD_SIZE"), ("WORLD_SIZE", "RANK")] {
            if has(one) && has("MASTER_ADDR") {
                required::<String>(other, one, "a value")?;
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
    if !can_meet && has("PMIX_NAMESPACE") && variable("PMIX_RANK") == variable(names.0) {
        return Ok(Some(Way::Pmix(rank, size)));
    }
    let host: String = required("MASTER_ADDR", names.0, "a host")?;
    let port: NonZeroU16 = required("MASTER_PORT", names.0, "a port from 1 to 65535")?;
    let mut meeting = Meeting::new(&host, port.get(), rank, size);
    // The launcher's own store may hold the port, and torchrun says when it does.
    let spare = port.get().checked_add(1).unwrap_or(u16::MAX - 1);
    if variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
        meeting.ports.clear();
    }
    meeting.ports.push(spare);
    Ok(Some(Way::Meet(meeting)))
}

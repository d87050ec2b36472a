//! What `UCX_TLS` says of each of UCX's transports.

use super::Settings;

/// Each transport, and the other names that stand for it.
const TRANSPORTS: [&[&str]; 12] = [
    &["self"],
    &["tcp"],
    &["posix", "mm", "sm", "shm"],
    &["sysv", "mm", "sm", "shm"],
    &["xpmem", "mm", "sm", "shm"],
    &["cma", "sm", "shm"],
    &["rc_verbs", "rc_v", "rc", "ib"],
    &["rc_mlx5", "rc_x", "rc", "ib"],
    &["dc_mlx5", "dc_x", "dc", "ib"],
    &["ud_verbs", "ud_v", "ud", "ib"],
    &["ud_mlx5", "ud_x", "ud", "ib"],
    &["knem", "sm", "shm"],
];

/// The names for hardware that rucx does not drive, and for what older versions had.
const ELSEWHERE: &str = "cm cuda cuda_copy cuda_ipc gaudi gaudi_gdr gdr_copy gga gga_mlx5 rc_gda rdmacm rocm \
    rocm_copy rocm_gdr rocm_ipc sockcm srd ugni ugni_rdma ugni_smsg ugni_udt ze ze_copy ze_gdr ze_ipc";

/// A backslash says that a name is no alias. No name here is both.
fn plain(item: &str) -> String {
    item.trim_start_matches('\\').to_lowercase()
}

#[doc(hidden)]
impl Settings {
    /// Whether `UCX_TLS` allows a transport of UCX's. An item such as `ud:aux` names it only for connecting.
    pub fn allows_transport(&self, transport: &str) -> bool {
        let names = TRANSPORTS.iter().find(|names| names[0] == transport);
        let stands_for_it = |item: &str| names.is_some_and(|it| it.contains(&&*plain(item)));
        self.lanes.allows(stands_for_it)
    }

    /// The items of `UCX_TLS` that are no name of UCX's.
    pub(super) fn unknown_transports(&self) -> impl Iterator<Item = &String> {
        self.lanes.items().iter().filter(|item| {
            let (name, ours) = (plain(item), TRANSPORTS.into_iter().flatten().copied());
            let mut all = ours.chain(ELSEWHERE.split(' '));
            !all.any(|known| known == name.trim_end_matches(":aux"))
        })
    }
}

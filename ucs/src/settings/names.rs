//! The names of settings: ours, UCX's other names for them, and those of UCX's that mean nothing here.

use super::NAMES;
use std::sync::LazyLock;

/// The three lists of `ucx_names.txt`.
static UCX: LazyLock<[Vec<&str>; 3]> = LazyLock::new(|| {
    let mut lists = include_str!("ucx_names.txt").split("\n\n").skip(1);
    [(); 3].map(|()| lists.next().unwrap_or("").split_whitespace().collect())
});

/// UCX has a setting of its RDMA transports once for each, and for each family. The last one given counts.
const RDMA_PREFIXES: [&str; 6] = ["IB", "DC", "RC", "DC_MLX5", "RC_VERBS", "RC_MLX5"];

/// Ours, and an older or another name of UCX's, which gives way to ours.
const SYNONYMS: [(&str, &str); 6] = [
    ("UCX_MAX_RMA_RAILS", "UCX_MAX_RMA_LANES"),
    ("UCX_MAX_RNDV_RAILS", "UCX_MAX_RNDV_LANES"),
    ("UCX_RCACHE_MAX_SIZE", "UCX_IB_RCACHE_MAX_SIZE"),
    ("UCX_RCACHE_MAX_REGIONS", "UCX_IB_RCACHE_MAX_REGIONS"),
    ("UCX_IB_MLX5_DIRECT", "UCX_IB_MLX5_DV"),
    ("UCX_TCP_PORT_RANGE", "UCX_PORT_RANGE"),
];

/// With `UCX_` and in capitals.
pub(super) fn full(name: &str) -> String {
    let name = name.trim().to_ascii_uppercase();
    format!("UCX_{}", name.strip_prefix("UCX_").unwrap_or(&name))
}

/// Every name of our setting `ours`, the one that counts most last.
pub(super) fn spellings(ours: &str) -> Vec<String> {
    let synonyms = SYNONYMS.iter().filter(|pair| pair.0 == ours);
    let mut names = Vec::from_iter(synonyms.map(|pair| pair.1.to_string()));
    let families = ["UCX_IB_", "UCX_RC_", "UCX_DC_MLX5_"];
    match families.iter().find_map(|family| ours.strip_prefix(family)) {
        Some(own) => names.extend(RDMA_PREFIXES.map(|prefix| format!("UCX_{prefix}_{own}"))),
        None => names.push(ours.into()),
    }
    names
}

/// The setting of ours that `name` stands for.
pub(super) fn ours(name: &str) -> Option<&'static str> {
    let is_it = |ours: &&str| spellings(ours).iter().any(|it| it == name);
    NAMES.iter().copied().find(is_it)
}

/// Whether some version of UCX has this setting.
pub(super) fn is_of_ucx(name: &str) -> bool {
    let ([general, prefixes, of_transports], name) = (&*UCX, name.trim_start_matches("UCX_"));
    let tails = (prefixes.iter()).filter_map(|it| name.strip_prefix(it)?.strip_prefix('_'));
    general.contains(&name) || tails.chain([name]).any(|it| of_transports.contains(&it))
}

/// Names the setting that is nearest to an unknown name.
pub(super) fn suggestion(name: &str) -> String {
    let all = NAMES.iter().chain(&UCX[0]).map(|known| full(known));
    let nearest = all.min_by_key(|known| strsim::damerau_levenshtein(name, known));
    nearest.map_or(String::new(), |known| format!("; the nearest is {known}"))
}

/// What to say of a variable that looks like a setting and is none.
pub(super) fn complaint(name: &str) -> Option<String> {
    // `UCX_MPI_TLS` is meant for the context whose prefix is `MPI`.
    let bare = name.strip_prefix("UCX_")?;
    let (_, unprefixed) = bare.split_once('_').unwrap_or_default();
    let known = is_of_ucx(name) || ours(name).or_else(|| ours(&full(unprefixed))).is_some();
    (!known).then(|| format!("{name} is no setting and is ignored{}", suggestion(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_misspelt_name_draws_a_complaint_which_suggests_the_nearest() {
        assert!(complaint("UCX_TSL").unwrap().ends_with("UCX_TLS"));
        let longer = complaint("UCX_RNDV_SHEME").unwrap();
        assert!(longer.ends_with("UCX_RNDV_SCHEME"));
        let ours = "UCX_TLS UCX_MPI_TLS UCX_RC_MLX5_TIMEOUT PATH";
        let theirs = "UCX_MEMTYPE_CACHE UCX_CUDA_IPC_CACHE UCX_CM_REUSEADDR";
        for name in ours.split(' ').chain(theirs.split(' ')) {
            assert_eq!(complaint(name), None);
        }
    }

    #[test]
    fn each_name_stands_for_one_setting() {
        for name in NAMES {
            assert!(spellings(name).iter().any(|it| it == name));
            assert!(spellings(name).iter().all(|it| ours(it) == Some(name)));
        }
    }
}

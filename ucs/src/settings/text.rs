//! Sets settings from names and texts, and warns of those that are none.

use super::sources::Variables;
use super::value::Value;
use super::{NAMES, Settings, names};
use crate::log::warn_once;
use crate::{Result, error};
use std::path::Path;

const RNDV_THRESH: &str = "UCX_RNDV_THRESH";

impl Settings {
    /// The defaults, changed by the `ucx.conf` files and then by this process's `UCX_*` variables.
    pub fn from_env() -> Result<Self> {
        Self::read("", None)
    }

    /// The same with a prefix, and with a further file between the two.
    #[doc(hidden)]
    pub fn read(prefix: &str, file: Option<&Path>) -> Result<Self> {
        let (mut settings, mut variables) = (Self::default(), Variables::default());
        variables.add_site_files()?;
        file.map(|file| variables.add_file(file)).transpose()?;
        variables.add_environment();
        settings.apply(variables, prefix).map(|()| settings)
    }

    /// Applies this process's `UCX_*` variables, and then those that carry `prefix`: `UCX_MPI_TLS`
    /// and `MPI_UCX_TLS` override `UCX_TLS` if the prefix is `MPI`.
    pub fn apply_env(&mut self, prefix: &str) -> Result<()> {
        let mut variables = Variables::default();
        variables.add_environment();
        self.apply(variables, prefix)
    }

    fn apply(&mut self, Variables { given, faults }: Variables, prefix: &str) -> Result<()> {
        let prefixed =
            (!prefix.is_empty()).then(|| [format!("UCX_{prefix}"), format!("{prefix}_UCX")]);
        for prefix in ["UCX".into()].iter().chain(prefixed.iter().flatten()) {
            for name in NAMES {
                for variable in names::spellings(name) {
                    let variable = variable.replacen("UCX", prefix, 1);
                    if let Some((text, origin)) = given.get(&variable) {
                        self.set_as(&format!("{origin}{variable}"), name, text)?;
                    }
                }
            }
        }
        for (name, (text, origin)) in given {
            if name.starts_with("UCX_") && !Self::knows(&name) {
                self.pass_over(name, &text, &origin);
            }
        }
        self.complaints.extend(faults);
        Ok(())
    }

    #[cfg(any(test, fuzzing))]
    #[doc(hidden)]
    pub fn from_file_text(text: &str) -> Result<Self> {
        let (mut settings, mut variables) = (Self::default(), Variables::default());
        variables.faults = variables.parse("ucx.conf", text);
        settings.apply(variables, "MPI").map(|()| settings)
    }

    fn pass_over(&mut self, name: String, text: &str, origin: &str) {
        if names::is_of_ucx(&name) {
            self.idle.insert(name, text.into());
        } else if let Some(complaint) = names::complaint(&name) {
            self.complaints.push(format!("{origin}{complaint}"));
        }
    }

    /// Whether `name`, with or without `UCX_`, is a setting.
    pub fn knows(name: &str) -> bool {
        names::ours(&names::full(name)).is_some()
    }

    /// Sets `name`, with or without `UCX_`, from text. Empty text and `auto` restore the default. A
    /// setting of UCX's that means nothing here is accepted.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let name = names::full(name);
        if !names::is_of_ucx(&name) && !Self::knows(&name) {
            let why = format!("no such setting{}", names::suggestion(&name));
            return Err(error!(InvalidInput, "{name}={text:?}: {why}"));
        }
        self.set_or_complain(&name, text)
    }

    /// The same, but a name that is no setting only draws a warning later.
    #[doc(hidden)]
    pub fn set_or_complain(&mut self, name: &str, text: &str) -> Result<()> {
        let name = names::full(name);
        match names::ours(&name) {
            Some(ours) => return self.set_as(&name, ours, text),
            None => self.pass_over(name, text, ""),
        }
        Ok(())
    }

    fn set_as(&mut self, variable: &str, name: &str, text: &str) -> Result<()> {
        let bare = text.trim().trim_matches(['"', '\'']).trim();
        let given = Some(bare).filter(|it| !it.is_empty() && !it.eq_ignore_ascii_case("auto"));
        match name {
            RNDV_THRESH => thresholds(given.unwrap_or("auto")).map(|[intra, inter]| {
                (self.rndv_thresh, self.rndv_thresh_intra) =
                    (inter, Some(intra).filter(|&it| it != inter))
            }),
            "UCX_SHM_DEVICES" | "UCX_SELF_DEVICES" if bare.is_empty() => {
                self.assign(name, Some(""))
            }
            _ => self.assign(name, given),
        }
        .map_err(|why| error!(InvalidInput, "{variable}={text:?}: {why}"))
    }

    /// The text of the setting `name`, if that is a threshold with two values.
    pub(super) fn both_thresholds(&self, name: &str) -> Option<String> {
        let intra = self.rndv_thresh_intra.filter(|_| name == RNDV_THRESH)?;
        let (intra, inter) = (intra.show(), self.rndv_thresh.show());
        Some(format!("intra:{intra},inter:{inter}"))
    }

    /// The settings of UCX's that were given and mean nothing here, with their texts.
    #[doc(hidden)]
    pub fn idle(&self) -> impl Iterator<Item = (&String, &String)> {
        self.idle.iter()
    }

    /// Logs a warning for each `UCX_*` variable that is no setting, once per process.
    pub fn warn_of_unknown_variables() {
        Self::from_env().iter().for_each(Self::warn_of_mistakes);
    }

    /// Logs a warning for each name or transport that is unknown, once per process.
    #[doc(hidden)]
    pub fn warn_of_mistakes(&self) {
        if self.warn_unused_env_vars {
            self.complaints.iter().for_each(|it| warn_once(it));
        }
        let unknown = self.unknown_transports();
        for name in unknown.filter(|_| self.warn_invalid_config) {
            warn_once(&format!("UCX_TLS names {name}, which is no transport"));
        }
    }
}

/// The two sizes of `8k`, `intra:8k,inter:64k` or `auto,inter:64k`.
fn thresholds(text: &str) -> Result<[Option<usize>; 2], String> {
    const KEYS: [&str; 3] = ["intra", "inter", ""];
    let mut given = [None; 3];
    for item in text.to_lowercase().split(',') {
        let (key, size) = item.split_once(':').unwrap_or(("", item));
        let place = KEYS.iter().position(|it| *it == key.trim());
        let place = place.ok_or("expected a size, or the like of intra:8k,inter:64k")?;
        if given[place].replace(Value::parse(size.trim())?).is_some() {
            return Err("expected one size for intra and one for inter".into());
        }
    }
    let [intra, inter, both] = given;
    Ok([intra, inter].map(|size| size.or(both).flatten()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_value_in_a_file_names_its_line() {
        let cause = Settings::from_file_text("\nUCX_ZCOPY_THRESH=lots").unwrap_err();
        let start = "ucx.conf, line 2: UCX_ZCOPY_THRESH";
        assert!(cause.to_string().starts_with(start), "{cause}");
    }

    #[test]
    fn the_name_for_one_transport_or_one_context_counts_most() {
        let text = "RC_MLX5_SL=2\nIB_SL=1\nIB_TX_QUEUE_LEN=8\nMPI_UCX_TLS=tcp\nTLS=sm";
        let settings = Settings::from_file_text(text).unwrap();
        assert_eq!((settings.ib_sl, settings.rc_tx_queue_len), (Some(2), 8));
        assert_eq!(settings.lanes.items(), ["tcp"]);
    }

    #[test]
    fn only_what_ucx_does_not_know_either_is_a_mistake() {
        let text = "SEG_SIZE=3M\nUCX_TSL=tcp\nTLS=rc,cuda_ipc,ud:aux,\\tcp,tpc";
        let settings = Settings::from_file_text(text).unwrap();
        assert_eq!(settings.idle["UCX_SEG_SIZE"], "3M");
        assert!(matches!(&settings.complaints[..], [it] if it.contains("line 2: UCX_TSL")));
        assert_eq!(Vec::from_iter(settings.unknown_transports()), ["tpc"]);
    }
}

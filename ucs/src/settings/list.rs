//! Lists that pick lanes and devices: `all`, `a,b` or `^a,b`.

use super::value::Value;

/// A choice among named things.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    only: bool,
    items: Vec<String>,
}

impl Filter {
    /// Whether a thing is chosen, given a test of whether an item of the list names it.
    pub fn allows(&self, names_it: impl Fn(&str) -> bool) -> bool {
        self.items.iter().any(|item| names_it(item)) == self.only
    }

    /// The items as typed, whether they are wanted or left out.
    pub fn items(&self) -> &[String] {
        &self.items
    }

    /// Whether only the listed things are chosen.
    pub fn is_explicit(&self) -> bool {
        self.only
    }
}

impl std::fmt::Display for Filter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.only, self.items.join(",")) {
            (true, items) => f.write_str(&items),
            (false, items) if items.is_empty() => f.write_str("all"),
            (false, items) => write!(f, "^{items}"),
        }
    }
}

impl Value for Filter {
    fn parse(text: &str) -> Result<Self, String> {
        let only = !text.starts_with('^');
        let items = text.split_whitespace().flat_map(|word| word.split(','));
        // People put the mark before each name that they leave out.
        let items = items.map(|it| if only { it } else { it.trim_start_matches('^') });
        let items: Vec<String> = items.filter(|it| !it.is_empty()).map(Into::into).collect();
        let all = items.iter().any(|item| item.eq_ignore_ascii_case("all"));
        if !only && (items.is_empty() || all) {
            return Err(
                "expected all, a list such as a,b, or a list to leave out such as ^a,b".into(),
            );
        }
        match all {
            true => Ok(Self::default()),
            false => Ok(Self { only, items }),
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

/// Whether `name` matches the shell pattern, with its `*`, `?` and `[...]`.
pub fn glob(pattern: &str, name: &str) -> bool {
    let [Ok(pattern), Ok(name)] = [pattern, name].map(std::ffi::CString::new) else {
        return false;
    };
    // SAFETY: both are C strings.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}

/// Whether an item of `UCX_NET_DEVICES` names an interface or a port, or the device of a port. In place
/// of a pattern it may have one range of numbers, as in `mlx5_[8-11]`.
pub fn names_device(item: &str, name: &str) -> bool {
    let in_range = |name: &str| {
        let (before, rest) = item.split_once('[')?;
        let (range, after) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let number = name.strip_prefix(before)?.strip_suffix(after)?;
        let [first, last, number] = [first, last, number].map(|it| it.parse::<u64>().ok());
        (first?..=last?).contains(&number?).then_some(())
    };
    let device = name.rsplit_once(':').map_or(name, |(device, _)| device);
    ([name, device].iter()).any(|name| glob(item, name) || in_range(name).is_some())
}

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
        let (only, list) = (!text.starts_with('^'), text.strip_prefix('^'));
        let words = list.unwrap_or(text).split_whitespace();
        let items = words.flat_map(|word| word.split(','));
        let items: Vec<String> = items.filter(|it| !it.is_empty()).map(Into::into).collect();
        let all = items.iter().any(|item| item.eq_ignore_ascii_case("all"));
        if items.is_empty() || (all && !only) || items.iter().any(|item| item.contains('^')) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_choose_and_leave_out() {
        for (text, chosen) in [
            ("all", [true, true]),
            ("eth*, ib0", [true, false]),
            ("^eth[01]", [false, true]),
        ] {
            let filter = Filter::parse(text).unwrap();
            let allowed = ["eth0", "lo"].map(|name| filter.allows(|item| glob(item, name)));
            assert_eq!(allowed, chosen, "{text}");
        }
    }
}

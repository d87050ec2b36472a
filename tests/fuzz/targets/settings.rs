//! Any text as the name of a setting, as the value of each, and as a file. What is accepted reads back.
#![no_main]

use std::sync::LazyLock;
use ucs::Settings;
use ucs::settings::Entry;

static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| Settings::default().entries());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&index, text)) = bytes.split_first() else {
        return;
    };
    Settings::from_file_text(&String::from_utf8_lossy(bytes))
        .iter()
        .for_each(|it| it.validate().unwrap());
    let (index, text) = (
        usize::from(index) % (ENTRIES.len() + 1),
        String::from_utf8_lossy(text),
    );
    let name = ENTRIES.get(index).map_or(&*text, |entry| entry.name);
    let mut settings = Settings::default();
    if settings.set(name, &text).is_err() {
        return assert_eq!(settings, Settings::default());
    }
    settings.validate().unwrap();
    if let Some(shown) = settings.entries().get(index) {
        Settings::default().set(name, &shown.value).unwrap();
    }
});

//! The manual says what the code does.

#[test]
fn the_settings_page_lists_every_setting_with_its_default_and_meaning() {
    let page = include_str!("../../docs/settings.md");
    let rows: Vec<_> = page
        .lines()
        .filter(|row| row.starts_with("| `UCX_"))
        .collect();
    let defaults = ucp::Settings::default();
    assert_eq!(rows.len(), defaults.entries().len());
    for (row, entry) in rows.into_iter().zip(defaults.entries()) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        assert_eq!(
            (cells[1].trim_matches('`'), cells[3]),
            (entry.name, &entry.meaning[..])
        );
        let mut listed = defaults.clone();
        listed.set(entry.name, cells[2].trim_matches('`')).unwrap();
        assert_eq!(listed, defaults, "{row}");
    }
}

#[test]
fn the_readme_shows_the_put_example() {
    let example = include_str!("../../ucp/examples/put.rs");
    let program = &example[example.find("use ").unwrap()..];
    assert!(include_str!("../../README.md").contains(program));
}

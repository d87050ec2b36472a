//! The network file: which host runs which rank. Whatever is wrong or ambiguous in it is named with
//! its line.

use crate::{Error, Result};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::{Value, error::Category, value::RawValue};
use std::collections::HashMap;
use std::io::Read;
use std::{net::IpAddr, path::Path};
use ucs::error;

const MAX_FILE: u64 = 256 << 20;

/// One rank's entry in a [`NetworkFile`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Host {
    /// A name or an IP address.
    pub hostname: String,
    /// Its port for start-up. Only rank 0 listens.
    pub port: u16,
    /// The RDMA device to use, such as `mlx5_0`.
    pub ibdev: Option<String>,
    /// A note for people.
    pub comment: Option<String>,
}

/// The hosts of a job, in the JSON format of ibverbs-rs.
///
/// ```
/// let file = ucp::job::NetworkFile::parse(br#"{"hosts": [
///     {"hostname": "b", "port": 7000, "rankid": 1},
///     {"hostname": "a", "port": 7000, "ibdev": "mlx5_0", "rankid": 0}
/// ]}"#)?;
/// assert_eq!(file.hosts()[0].hostname, "a");
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkFile {
    hosts: Vec<Host>,
}

impl NetworkFile {
    /// Reads and checks the file at `path`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
            .map_err(|cause| Error::os(format_args!("read {}", path.display()), cause))?;
        Self::parse(&bytes).map_err(|cause| error!(InvalidInput, "{}: {cause}", path.display()))
    }

    /// Checks a file's contents, which are UTF-8, or UTF-16 with its byte-order mark.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() as u64 > MAX_FILE {
            return Err(error!(InvalidInput, "a network file has at most 256 MiB"));
        }
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        if text.contains('\0') {
            let remedy = "save it as UTF-8, or as UTF-16 with a byte-order mark";
            return Err(error!(InvalidInput, "the file has NUL bytes; {remedy}"));
        }
        // Places are counted in line feeds, and text from a web page is indented with no-break spaces.
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let text = text.replace('\u{a0}', " ");
        let top: Fields<'_> = serde_json::from_str(&text).map_err(|cause| {
            let why = match cause.classify() {
                Category::Syntax => "this is not plain JSON, which has no comments: ",
                Category::Eof => "the file is empty or cut short: ",
                Category::Data | Category::Io => "",
            };
            error!(InvalidInput, "{why}{cause}")
        })?;
        let source = Source(&text);
        let list = top.get("hosts", source)?;
        let list = list.ok_or_else(|| error!(InvalidInput, "there is no list of \"hosts\""))?;
        let entries: Vec<&RawValue> = serde_json::from_str(list.get())
            .map_err(|_| source.fault(list, "\"hosts\" must be a list in [ ]"))?;
        if entries.is_empty() {
            return Err(source.fault(list, "there are no hosts"));
        }

        let (mut ranked, mut sockets) = (Vec::new(), HashMap::new());
        for entry in entries {
            let (rank, host) = source.host(entry)?;
            let name = host.hostname.trim_end_matches('.').to_lowercase();
            let name = name.parse().map_or(name, |ip: IpAddr| ip.to_string());
            if let Some(first) = sockets.insert((name, host.port), entry) {
                let (Host { hostname, port, .. }, first) = (host, source.place(first));
                let fault = format!("host {hostname} with port {port} is already at {first}");
                return Err(source.fault(entry, fault));
            }
            ranked.push((rank, entry, host));
        }
        ranked.sort_by_key(|&(rank, ..)| rank);
        for (expected, &(rank, entry, _)) in ranked.iter().enumerate() {
            if rank < expected {
                let first = source.place(ranked[rank].1);
                return Err(source.fault(entry, format!("rank {rank} is already at {first}")));
            }
            if rank > expected {
                let fault =
                    format!("there is a rank {rank} but no rank {expected}; ranks count from 0");
                return Err(source.fault(entry, fault));
            }
        }
        let hosts = ranked.into_iter().map(|(.., host)| host).collect();
        Ok(Self { hosts })
    }

    /// The hosts by rank. There is at least one.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }
}

/// An object's fields as they were written, repeats included.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Fields(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object such as {\"hosts\": [...]}")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}

impl<'a> Fields<'a> {
    /// The field `name`, in any case and with any spaces around it. Null counts as absent.
    fn get(&self, name: &str, source: Source<'_>) -> Result<Option<&'a RawValue>> {
        let is_it = |field: &&(String, _)| field.0.trim().eq_ignore_ascii_case(name);
        let mut found = self.0.iter().filter(is_it);
        match (found.next(), found.next()) {
            (_, Some((_, again))) => Err(source.fault(again, format!("{name:?} is given twice"))),
            (first, None) => Ok(first.map(|field| field.1).filter(|it| it.get() != "null")),
        }
    }
}

/// The whole text, in which each raw value has its place.
#[derive(Clone, Copy)]
struct Source<'a>(&'a str);

impl Source<'_> {
    fn place(self, value: &RawValue) -> String {
        let offset = value.get().as_ptr().addr() - self.0.as_ptr().addr();
        let before = self.0.get(..offset).unwrap_or_default();
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        format!("line {} column {column}", before.matches('\n').count() + 1)
    }

    fn fault(self, value: &RawValue, what: impl std::fmt::Display) -> Error {
        error!(InvalidInput, "{}: {what}", self.place(value))
    }

    fn host(self, entry: &RawValue) -> Result<(usize, Host)> {
        let fields: Fields<'_> = serde_json::from_str(entry.get())
            .map_err(|_| self.fault(entry, "a host must be an object in { }"))?;
        let required = |name| {
            let value = fields.get(name, self)?;
            value.ok_or_else(|| self.fault(entry, format!("this host has no {name:?}")))
        };
        let wrong = |name: &str, value: &RawValue, expected: &str| {
            let fault = format!("{name:?} is {value}, but must be {expected}");
            self.fault(value, fault)
        };
        let [rank, port, name] = ["rankid", "port", "hostname"].map(required);
        let (rank, port, name) = (rank?, port?, name?);
        let is_word = |text: &str| !text.contains(|c: char| !c.is_ascii_graphic() || c == ',');
        let hostname = text(name)
            .map(|text| text.trim_matches(['[', ']']).to_owned())
            // One colon would be a port, which has a field of its own.
            .filter(|text| !text.is_empty() && is_word(text) && text.matches(':').count() != 1)
            .ok_or_else(|| wrong("hostname", name, "a host's name or IP address"))?;
        let ibdev = fields.get("ibdev", self)?.map(|value| {
            let device = text(value).filter(|text| is_word(text));
            device.ok_or_else(|| wrong("ibdev", value, "a device's name"))
        });
        let bad_port = || wrong("port", port, "a whole number from 1 to 65535");
        let filled = |text: Option<String>| text.filter(|text| !text.is_empty());
        let host = Host {
            hostname,
            port: whole(port).filter(|&it| it != 0).ok_or_else(bad_port)?,
            ibdev: filled(ibdev.transpose()?),
            comment: filled(fields.get("comment", self)?.and_then(text)),
        };
        let rank = whole(rank).ok_or_else(|| wrong("rankid", rank, "a whole number from 0"))?;
        Ok((rank, host))
    }
}

/// A string or a number as text, without the spaces around it.
fn text(value: &RawValue) -> Option<String> {
    match serde_json::from_str(value.get()).ok()? {
        Value::String(text) => Some(text.trim().into()),
        Value::Number(_) => Some(value.get().into()),
        _ => None,
    }
}

/// A whole number, in quotes or not. A spreadsheet's `7000.0` is one, but `7.000` may be 7000 or 7.
fn whole<T: std::str::FromStr>(value: &RawValue) -> Option<T> {
    let text = text(value)?;
    let bare = text.strip_suffix(".0").or(text.strip_suffix(".00"));
    bare.unwrap_or(&text).parse().ok()
}

/// Reads `bytes` as a network file.
#[cfg(fuzzing)]
pub fn fuzz_network_file(bytes: &[u8]) {
    if let Ok(file) = NetworkFile::parse(bytes) {
        assert!(!file.hosts().is_empty() && file.hosts().iter().all(|host| host.port != 0));
    }
}

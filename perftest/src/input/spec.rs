//! The options that describe one test. The command line, batch files and the server all read them
//! through [`Draft::set`], and a [`Spec`] has passed every check that needs no lane.

use super::catalog::{Layer, Operation, Pattern, TESTS, Test};
use super::{choice, expected, number, refuse, size, value};
use ucs::{Error, ErrorKind, Result, error};

/// The most threads on one side.
pub const MAX_THREADS: usize = 256;
const MAX_PIECES: usize = 4096;
const MAX_COUNT: u64 = 1 << 50;
const VERIFY_BYTES: usize = 4 << 20;
const VERIFY_PIECES: usize = 1 << 16;
const WITH_VALUE: &str = "tsnwORxdDHTMErimWAaLFYgG";
const WITHOUT_VALUE: &str = "CUIeyzoB";
/// Stands for `--verify` among the letters.
pub const VERIFY: char = '✓';

/// How a lane-level test hands its data to the lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Short,
    Bcopy,
    Zcopy,
}

impl Form {
    pub const ALL: [Self; 3] = [Self::Short, Self::Bcopy, Self::Zcopy];

    /// As `-D` spells it.
    pub fn name(self) -> &'static str {
        ["short", "bcopy", "zcopy"][self as usize]
    }
}

/// Options as given so far. Later ones override earlier ones.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    /// Every letter and value that counts, from which the server builds the same draft.
    pub given: Vec<(char, String)>,
    /// The test's name on its line of each batch file.
    pub names: Vec<String>,
    /// Those lines, as `FILE, line N`.
    pub lines: Vec<String>,
}

impl Draft {
    /// `cause`, with the lines that led to it in front.
    pub fn blame(&self, cause: Error) -> Error {
        if self.lines.is_empty() {
            return cause;
        }
        let lines = self.lines.join(" with ");
        Error::new(cause.kind(), format_args!("{lines}: {cause}"))
    }

    /// Whether `letter` is an option of a test.
    pub fn has(letter: char) -> bool {
        WITH_VALUE.contains(letter) || WITHOUT_VALUE.contains(letter)
    }

    /// Whether the option `letter` was given.
    pub fn sets(&self, letter: char) -> bool {
        self.given.iter().any(|option| option.0 == letter)
    }

    /// Sets the option `letter`, taking its value from `parser`.
    pub fn read(&mut self, letter: char, parser: &mut lexopt::Parser) -> Result<()> {
        let text = WITH_VALUE.contains(letter).then(|| value(parser));
        self.set(letter, &text.transpose()?.unwrap_or_default())
    }

    /// Sets the option `letter`. What rucx lacks is no error yet, since a later option may undo it.
    pub fn set(&mut self, letter: char, text: &str) -> Result<()> {
        match Spec::default().apply(letter, text) {
            Err(cause) if cause.kind() != ErrorKind::Unsupported => return Err(cause),
            _ => {}
        }
        // Only `-D` sets different things with different values.
        let stays = |old: &(char, String)| old.0 != letter || letter == 'D' && old.1 != "shortiov";
        self.given.retain(stays);
        self.given.push((letter, text.into()));
        Ok(())
    }

    /// Sets each of the options that another draft was `given`.
    pub fn extend(&mut self, given: &[(char, String)]) -> Result<()> {
        given.iter().try_for_each(|it| self.set(it.0, &it.1))
    }

    /// Checks the options against each other. What rucx lacks is an error of kind `Unsupported`.
    pub fn finish(&self) -> Result<Spec> {
        if !self.sets('t') {
            return refuse("no test is named; give -t, as in -t tag_lat (-h lists the tests)");
        }
        let mut spec = Spec {
            draft: self.clone(),
            pieces: vec![8],
            warmup: 10_000,
            rank: 50.0,
            threads: 1,
            ..Spec::default()
        };
        for (letter, text) in &self.given {
            spec.apply(*letter, text)?;
        }
        spec.size = spec.pieces.iter().sum();
        spec.window = match (spec.window, spec.test.pattern) {
            (_, Pattern::PingPong) | (0, Pattern::Serial) => 1,
            (0, Pattern::Burst) => 32,
            (window, _) => window,
        };
        if spec.test.layer == Layer::Lane && !self.sets('H') {
            spec.header = 8;
        }
        spec.check().map(|()| spec)
    }
}

/// One test, ready to run.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    pub draft: Draft,
    /// The tests of one sweep share this number.
    pub series: usize,
    pub test: Test,
    /// The bytes in one message.
    pub size: usize,
    /// The lengths in its scatter-gather list, which add up to `size`.
    pub pieces: Vec<usize>,
    /// `-n`.
    pub iterations: Option<u64>,
    /// `-w`.
    pub warmup: u64,
    /// The most operations in flight.
    pub window: usize,
    /// The percentile to report.
    pub rank: f64,
    /// `-x`.
    pub lane: Option<String>,
    /// `-d`.
    pub device: Option<String>,
    /// `-D`, for lane-level tests.
    pub form: Option<Form>,
    /// `-D`: whether the sender and the receiver use scatter-gather lists.
    pub lists: [bool; 2],
    /// `-i`, or zero.
    pub piece_distance: usize,
    /// The bytes in an active message's header.
    pub header: usize,
    pub threads: usize,
    /// `-M serialized` or `-M multi`.
    pub shared_worker: bool,
    /// `-C`.
    pub wildcard: bool,
    /// `-U`.
    pub probe: bool,
    /// `-E sleep`.
    pub sleep: bool,
    /// `-r recv_data`.
    pub stream_in_place: bool,
    /// `-y`.
    pub copy_out: bool,
    /// `-z`.
    pub registered: bool,
    /// `-o`: the target never calls its worker.
    pub absent_target: bool,
    /// `--verify`.
    pub verify: bool,
}

impl Spec {
    fn apply(&mut self, letter: char, text: &str) -> Result<()> {
        let name = &format!("-{letter}");
        let option = format!("{name} {text}");
        let option = option.trim_end();
        let lack = |what| Err(error!(Unsupported, "{option}: rucx has no {what}"));
        match letter {
            't' => {
                let tests: Vec<_> = TESTS.iter().map(|&test| (test.name, test)).collect();
                self.test = choice(name, text, &tests)?;
            }
            's' => self.pieces = pieces(text)?,
            'n' => self.iterations = Some(number(name, text, 1..=MAX_COUNT)?),
            'w' => self.warmup = number(name, text, 0..=MAX_COUNT)?,
            'O' => self.window = number(name, text, 0..=1 << 20)?,
            'R' => self.rank = rank(text)?,
            'x' => self.lane = Some(text.into()),
            'd' => self.device = Some(text.into()),
            'D' if text == "shortiov" => lack("lists at the lane level; use -D short")?,
            'D' => match Form::ALL.into_iter().find(|form| form.name() == text) {
                None => self.lists = lists(text)?,
                form => self.form = form,
            },
            'i' => self.piece_distance = size(name, text)?,
            'H' => self.header = size(name, text)?,
            'T' => self.threads = number(name, text, 1..=MAX_THREADS)?,
            'M' => {
                let modes = [("single", false), ("serialized", true), ("multi", true)];
                self.shared_worker = choice(name, text, &modes)?;
            }
            'E' => self.sleep = choice(name, text, &[("poll", false), ("sleep", true)])?,
            'r' => {
                let modes = [("recv", false), ("recv_data", true)];
                self.stream_in_place = choice(name, text, &modes)?;
            }
            'C' => self.wildcard = true,
            'U' => self.probe = true,
            'y' => self.copy_out = true,
            'z' => self.registered = true,
            'o' => self.absent_target = true,
            VERIFY => self.verify = true,
            // Every worker can sleep, and every endpoint handles errors.
            'I' | 'e' => {}
            'm' if text.split(',').all(|kind| kind == "host") => {}
            'm' => lack("GPU or device memory, only -m host")?,
            'a' | 'L' | 'F' | 'Y' => lack("tests that run on a GPU")?,
            'g' | 'G' => lack("offload daemon")?,
            'A' => lack("choice of asynchronous mode; see UCX_HELPER_THREAD")?,
            'W' => lack("such window: lanes control their own flow")?,
            'B' => lack("on-demand registration")?,
            _ => return refuse(format!("{name} is not an option of a test")),
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let (name, operation, size) = (self.test.name, self.test.operation, self.size);
        let (distance, header) = (self.piece_distance, self.header);
        let longest = self.pieces.iter().copied().max().unwrap_or(0);
        if operation.is_atomic() && size != 4 && size != 8 {
            return refuse(format!("{name} needs -s 4 or -s 8, not {size}"));
        }
        let watched = operation == Operation::Put && self.test.pattern == Pattern::PingPong;
        if size == 0 && (watched || operation == Operation::Stream) {
            return refuse(format!("{name} needs -s 1 or more, to see data arrive"));
        }
        if distance != 0 && distance < longest {
            return refuse(format!(
                "-i {distance} is less than the longest piece of -s, {longest}"
            ));
        }
        let one_sided = self.test.layer == Layer::Protocol
            && self.test.pattern != Pattern::PingPong
            && (operation.is_atomic() || matches!(operation, Operation::Put | Operation::Get));
        match self.test.layer {
            _ if self.absent_target && !one_sided => Err(error!(
                Unsupported,
                "-o: {name} needs its target; -o is for ucp_put_bw, ucp_get, their _blocks forms and ucp's atomics"
            )),
            Layer::Lane if self.lane.is_none() => refuse(format!(
                "{name} tests one lane: name it with -x, as in -x shm (rucx_info -d lists them)"
            )),
            Layer::Lane if self.sleep => refuse(format!("{name} polls: -E is for ucp tests")),
            Layer::Protocol if operation.is_atomic() && self.lists != [false; 2] => {
                refuse(format!("{name} acts on one word, so it takes no -D iov"))
            }
            Layer::Protocol if self.test.moves_blocks() && self.lists != [false; 2] => refuse(
                format!("{name} makes blocks of the pieces of -s, so it takes no -D iov"),
            ),
            Layer::Protocol if header > ucp::MAX_AM_HEADER => {
                refuse(format!("-H {header}: at most {}", ucp::MAX_AM_HEADER))
            }
            _ => Ok(()),
        }
    }

    /// Its name in the batch files, or else its test's.
    pub fn title(&self) -> String {
        match self.draft.names.is_empty() {
            true => self.test.name.into(),
            false => self.draft.names.join("/"),
        }
    }

    /// How `-s` was read, if its comma could have been meant as part of one number.
    pub fn reading_of_size(&self) -> Option<String> {
        let is_a_list = self.lists != [false; 2] || self.test.moves_blocks();
        let mut options = self.draft.given.iter();
        let (_, text) = options.find(|it| it.0 == 's' && it.1.contains(',') && !is_a_list)?;
        let name = |run: &[usize]| match run.len() {
            1 => run[0].to_string(),
            count => format!("{count} x {}", run[0]),
        };
        let runs = self.pieces.chunk_by(|a, b| a == b).map(name);
        let (runs, size) = (runs.collect::<Vec<_>>().join(" + "), self.size);
        Some(format!(
            "-s {text} is read as a list of pieces, {runs} = {size} bytes; a comma is no decimal point"
        ))
    }

    /// The bytes that a message spans, with the gaps that `-i` leaves between its pieces.
    pub fn extent(&self) -> usize {
        self.size.max(self.piece_distance * self.pieces.len())
    }

    /// How many messages a buffer holds.
    pub fn places(&self) -> usize {
        let fitting = (VERIFY_BYTES / self.extent().max(1)).min(VERIFY_PIECES / self.pieces.len());
        if self.verify { fitting.max(1) } else { 1 }
    }

    /// The bytes in a buffer.
    pub fn span(&self) -> usize {
        self.size * self.places()
    }

    /// Whether an iteration's time is a latency, rather than its share of a burst.
    pub fn measures_latency(&self) -> bool {
        self.window == 1 && self.test.pattern != Pattern::Burst
    }
}

/// Reads `-s`: a size, a list of them, and `SIZE:COUNT` for a repeated one.
fn pieces(text: &str) -> Result<Vec<usize>> {
    let mut pieces = Vec::new();
    for item in text.split(',') {
        let (length, count) = item.split_once(':').unwrap_or((item, "1"));
        if !pieces.is_empty() && length.len() == 3 && length.starts_with('0') {
            return refuse(format!(
                "-s {text:?}: a comma separates the pieces of a list; write a size without commas"
            ));
        }
        let count = number("the count in -s", count, 1..=MAX_PIECES)?;
        pieces.extend(std::iter::repeat_n(size("-s", length)?, count));
        if pieces.len() > MAX_PIECES {
            return refuse(format!("-s: at most {MAX_PIECES} pieces"));
        }
    }
    Ok(pieces)
}

/// Reads `-D` as the layouts of the sender and the receiver.
fn lists(text: &str) -> Result<[bool; 2]> {
    let (send, receive) = text.split_once(',').unwrap_or((text, "contig"));
    let wanted = "short, bcopy or zcopy, or contig or iov for each side, as in iov,contig";
    match [send, receive].map(|side| choice("-D", side, &[("contig", false), ("iov", true)])) {
        [Ok(send), Ok(receive)] => Ok([send, receive]),
        _ => expected("-D", text, wanted),
    }
}

fn rank(text: &str) -> Result<f64> {
    match text.trim().trim_end_matches('%').parse() {
        Ok(rank @ 0.0..=100.0) => Ok(rank),
        _ => expected("-R", text, "a number from 0 to 100"),
    }
}

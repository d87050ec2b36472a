//! The tests, under `ucx_perftest`'s names.

/// The API that a test calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layer {
    /// One lane of `uct`.
    Lane,
    /// `ucp`.
    #[default]
    Protocol,
}

/// What one iteration sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    #[default]
    Put,
    Get,
    Add,
    FetchAdd,
    Swap,
    CompareSwap,
    Tag,
    TagSync,
    ActiveMessage,
    Stream,
}

impl Operation {
    /// Whether it acts on one word of 4 or 8 bytes.
    pub fn is_atomic(self) -> bool {
        [Self::Add, Self::FetchAdd, Self::Swap, Self::CompareSwap].contains(&self)
    }
}

/// How iterations follow each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pattern {
    /// The target answers each with the same. Half a round trip is reported.
    #[default]
    PingPong,
    /// Each completes before the next starts, unless `-O` says otherwise.
    Serial,
    /// A window of them is in flight.
    Burst,
}

/// One value of `-t`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Test {
    pub name: &'static str,
    pub layer: Layer,
    pub operation: Operation,
    pub pattern: Pattern,
    pub title: &'static str,
}

impl Test {
    /// Whether the pieces of `-s` are blocks, which one operation visits in a shuffled order.
    pub fn moves_blocks(&self) -> bool {
        self.name.ends_with("_blocks")
    }
}

macro_rules! tests {
    ($($name:ident $layer:ident $operation:ident $pattern:ident $title:literal)+) => {
        /// Every test.
        pub static TESTS: &[Test] = &[$(Test {
            name: stringify!($name),
            layer: Layer::$layer,
            operation: Operation::$operation,
            pattern: Pattern::$pattern,
            title: $title,
        }),+];
    };
}

tests! {
    ucp_put_lat  Protocol Put           PingPong "put latency"
    ucp_put_bw   Protocol Put           Burst    "put bandwidth"
    ucp_get      Protocol Get           Serial   "get latency and bandwidth"
    ucp_put_blocks Protocol Put         Burst    "put of scattered blocks"
    ucp_get_blocks Protocol Get         Serial   "get of scattered blocks"
    ucp_add      Protocol Add           Burst    "atomic add rate"
    ucp_fadd     Protocol FetchAdd      Serial   "atomic fetch-and-add latency"
    ucp_swap     Protocol Swap          Serial   "atomic swap latency"
    ucp_cswap    Protocol CompareSwap   Serial   "atomic compare-and-swap latency"
    tag_lat      Protocol Tag           PingPong "tagged message latency"
    tag_bw       Protocol Tag           Burst    "tagged message bandwidth"
    tag_sync_lat Protocol TagSync       PingPong "synchronous tagged message latency"
    tag_sync_bw  Protocol TagSync       Burst    "synchronous tagged message bandwidth"
    ucp_am_lat   Protocol ActiveMessage PingPong "active message latency"
    ucp_am_bw    Protocol ActiveMessage Burst    "active message bandwidth"
    stream_lat   Protocol Stream        PingPong "stream latency"
    stream_bw    Protocol Stream        Burst    "stream bandwidth"
    put_lat      Lane     Put           PingPong "put latency"
    put_bw       Lane     Put           Burst    "put bandwidth"
    get          Lane     Get           Serial   "get latency"
    get_bw       Lane     Get           Burst    "get bandwidth"
    am_lat       Lane     ActiveMessage PingPong "active message latency"
    am_bw        Lane     ActiveMessage Burst    "active message bandwidth"
    add_lat      Lane     Add           PingPong "atomic add latency"
    add_mr       Lane     Add           Burst    "atomic add rate"
    fadd         Lane     FetchAdd      Serial   "atomic fetch-and-add latency"
    swap         Lane     Swap          Serial   "atomic swap latency"
    cswap        Lane     CompareSwap   Serial   "atomic compare-and-swap latency"
}

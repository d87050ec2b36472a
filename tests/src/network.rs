//! Network namespaces that belong to one test. They have no name, so nothing is left behind
//! however it ends. Making one needs root, `ip` and `nsenter`.

use crate::Ranks;
use crate::ranks::is_replaying;
use std::cell::RefCell;
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::process::Command;

/// Tells ranks the paths of the test's namespaces, in the order made.
const PATHS: &str = "RUCX_TEST_NAMESPACES";

thread_local! {
    static MADE: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn variable() -> [(&'static str, String); 1] {
    [(PATHS, MADE.with_borrow(|paths| paths.join(" ")))]
}

/// A network with nothing but loopback. Made before [`Ranks::run`], it is the same one in every rank.
#[derive(Debug)]
pub struct Namespace {
    path: String,
    _held: Option<File>,
}

impl Namespace {
    /// A new namespace whose loopback is up.
    pub fn create() -> Self {
        let (path, _held) = if is_replaying() {
            let paths = std::env::var(PATHS).expect("set for every rank");
            let path = paths.split(' ').nth(MADE.with_borrow(Vec::len));
            (path.expect("the test made it too").into(), None)
        } else {
            let file = std::thread::spawn(unshare).join().expect("a namespace");
            let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
            (path, Some(file))
        };
        MADE.with_borrow_mut(|paths| paths.push(path.clone()));
        let namespace = Self { path, _held };
        namespace.shell("ip link set lo up");
        namespace
    }

    /// What `ip link ... netns` takes for it.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The words that run a command in it, for [`Ranks::wrap`].
    pub fn wrapper(&self) -> [String; 2] {
        ["nsenter".into(), format!("--net={}", self.path)]
    }

    /// Runs shell commands in it, which must succeed. Before [`Ranks::run`] they run once, not
    /// once for each rank.
    #[track_caller]
    pub fn shell(&self, script: &str) {
        if is_replaying() {
            return;
        }
        let [program, option] = self.wrapper();
        let mut command = Command::new(program);
        let output = command.args([&option, "sh", "-ec", script]).output();
        let output = output.expect("nsenter is installed");
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script}: {complaint}");
    }
}

/// Moves the calling thread to a new namespace, and opens that.
fn unshare() -> File {
    // SAFETY: the call takes no pointer.
    let status = unsafe { libc::unshare(libc::CLONE_NEWNET) };
    let cause = std::io::Error::last_os_error();
    assert!(status == 0, "cannot make a network namespace: {cause}");
    File::open("/proc/thread-self/ns/net").expect("/proc is mounted")
}

/// Hosts on one bridge, with no way out. Each has an `eth0` at its [`Network::address`].
#[derive(Debug)]
pub struct Network {
    /// Holds the bridge `br0`, whose port to host N is `portN`.
    pub switch: Namespace,
    /// The hosts.
    pub hosts: Vec<Namespace>,
}

impl Network {
    /// A network of `count` hosts.
    pub fn create(count: usize) -> Self {
        let switch = Namespace::create();
        switch.shell("ip link add br0 up type bridge");
        let plug_in = |index| {
            let (host, address) = (Namespace::create(), Self::address(index));
            switch.shell(&format!(
                "ip link add port{index} up master br0 type veth peer name eth0 netns {}",
                host.path
            ));
            host.shell(&format!(
                "ip address add {address}/24 dev eth0; ip link set eth0 up"
            ));
            host
        };
        let hosts: Vec<_> = (0..count).map(plug_in).collect();
        // The kernel reports a carrier late, and until then the interface does not count as running.
        for host in &hosts {
            host.shell("for _ in $(seq 500); do ip link show eth0 | grep -q 'state UP' && exit; sleep 0.02; done; false");
        }
        Self { switch, hosts }
    }

    /// The address of a host.
    pub fn address(host: usize) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, host as u8 + 1)
    }

    /// One rank on each host.
    pub fn ranks(&self) -> Ranks {
        let hosts = self.hosts.iter().enumerate();
        hosts.fold(Ranks::new(self.hosts.len()), |ranks, (rank, host)| {
            ranks.wrap(rank, host.wrapper())
        })
    }
}

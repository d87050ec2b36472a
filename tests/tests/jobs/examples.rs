//! The examples, under each way of starting a job. They check their own results.

use crate::Ports;
use rucx_tests::{Namespace, Network, PATIENCE};
use std::net::TcpListener;
use std::process::{Command, Output, Stdio};

const GATHER: &str = env!("CARGO_BIN_EXE_job-gather");
const JACOBI: &str = env!("CARGO_BIN_EXE_job-jacobi");
const GATHERED: &str = "[1, 1, 1, 1, 2, 2, 2, 2]\n";
/// Each program, and how what it prints ends.
const EXAMPLES: [(&str, &str); 4] = [
    (GATHER, GATHERED),
    (env!("CARGO_BIN_EXE_job-histogram"), " updates per second\n"),
    (env!("CARGO_BIN_EXE_job-ring-allreduce"), " MB/s\n"),
    (JACOBI, "on 3 ranks agree with a serial run\n"),
];

/// A command that is ended, with all that it has started, if it takes too long.
fn command(wrapper: &[String], words: &[&str]) -> Command {
    let mut command = Command::new("timeout");
    command.args(["-sKILL", &(2 * PATIENCE).as_secs().to_string()]);
    command.args(wrapper).args(words).stdin(Stdio::null());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(commands: impl IntoIterator<Item = Command>) -> Vec<Output> {
    let start = |mut command: Command| command.spawn().unwrap();
    let children: Vec<_> = commands.into_iter().map(start).collect();
    let outputs = children.into_iter().map(|child| child.wait_with_output());
    outputs.collect::<Result<_, _>>().unwrap()
}

/// Checks that all succeed and print one line between them, and returns what they logged.
#[track_caller]
fn expect(commands: impl IntoIterator<Item = Command>, ending: &str) -> String {
    let outputs = run(commands);
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let printed: String = outputs.iter().map(|it| text(&it.stdout)).collect();
    let right = printed.ends_with(ending) && printed.lines().count() == 1;
    let succeeded = outputs.iter().all(|it| it.status.success());
    assert!(right && succeeded, "{outputs:#?}");
    outputs.iter().map(|it| text(&it.stderr)).collect()
}

/// Runs each example from a file of three hosts, rank 0 last, and returns what each logged.
#[track_caller]
fn from_a_file(
    host: impl Fn(usize) -> (String, u16, String),
    wrapper: impl Fn(usize) -> Vec<String>,
) -> [String; 4] {
    let hosts = [2, 0, 1].map(|rank| {
        let (hostname, port, ibdev) = host(rank);
        serde_json::json!({"hostname": hostname, "port": port, "ibdev": ibdev, "rankid": rank})
    });
    let name = format!("rucx-network-{:x}.json", ucs::random::id().unwrap());
    let path = std::env::temp_dir().join(name);
    std::fs::write(&path, serde_json::json!({"hosts": hosts}).to_string()).unwrap();
    let logs = EXAMPLES.map(|(program, ending)| {
        let path = path.to_str().unwrap();
        let start = |rank: usize| command(&wrapper(rank), &[program, path, &rank.to_string()]);
        expect([2, 1, 0].map(start), ending)
    });
    std::fs::remove_file(path).unwrap();
    logs
}

fn with_variables(program: &str, names: [&str; 2], ports: &Ports) -> [Command; 3] {
    [2, 1, 0].map(|rank| {
        let mut command = command(&[], &[program]);
        command.env(names[0], rank.to_string()).env(names[1], "3");
        command.env("MASTER_ADDR", "127.0.0.1");
        command.env("MASTER_PORT", ports.first.to_string());
        command
    })
}

#[test]
fn with_no_launcher_they_start_three_local_ranks() {
    for (program, ending) in EXAMPLES {
        assert_eq!(expect([command(&[], &[program])], ending), "");
    }
}

#[test]
fn they_run_from_a_file_whose_device_is_absent() {
    let ports = Ports::reserve();
    let host = |rank| ("localhost".into(), ports.first - rank as u16, "no_0".into());
    for log in from_a_file(host, |_| Vec::new()) {
        assert_eq!(log.matches("ibdev no_0 is absent").count(), 3, "{log}");
    }
}

#[test]
fn they_run_from_each_launcher_s_variables() {
    let names = [
        ["RANK", "WORLD_SIZE"],
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["SLURM_PROCID", "SLURM_NTASKS"],
    ];
    for ((program, ending), names) in EXAMPLES.into_iter().zip(names) {
        expect(with_variables(program, names, &Ports::reserve()), ending);
    }
}

#[test]
fn the_launcher_s_own_store_may_hold_the_port() {
    let ports = Ports::reserve();
    let store = TcpListener::bind(("127.0.0.1", ports.first)).unwrap();
    store.set_nonblocking(true).unwrap();
    for announced in [true, false] {
        let mut commands = with_variables(GATHER, ["RANK", "WORLD_SIZE"], &ports);
        for command in &mut commands {
            command.env("TORCHELASTIC_USE_AGENT_STORE", announced.to_string());
        }
        expect(commands, GATHERED);
        assert_eq!(store.accept().is_ok(), !announced);
    }
}

#[test]
fn bad_arguments_and_variables_are_named() {
    for (words, expected) in [
        (&[GATHER, "network.json"][..], "NETWORK.json RANK"),
        (&["env", "RUCX_JOB_TIMEOUT=soon", GATHER], "seconds"),
        (
            &["env", "PMI_FD=99", "PMI_RANK=0", "PMI_SIZE=1", GATHER],
            "PMI_FD=99",
        ),
    ] {
        let output = run([command(&[], words)]).remove(0);
        let named = String::from_utf8_lossy(&output.stderr).contains(expected);
        assert!(named && output.status.code() == Some(1), "{output:?}");
    }
}

const PMIX: &str = "OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=7 PMIX_NAMESPACE=a PMIX_RANK=6";

/// Why a program with these variables gives up at once.
#[track_caller]
fn refusal(variables: &str) -> String {
    let words = format!("env RUCX_JOB_TIMEOUT=0 {variables}");
    let words: Vec<_> = words.split(' ').chain([GATHER]).collect();
    let output = run([command(&[], &words)]).remove(0);
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8_lossy(&output.stderr).into()
}

#[test]
fn a_bad_or_missing_variable_of_a_launcher_is_named() {
    for (variables, expected) in [
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR must be set"),
        ("RANK=0 MASTER_ADDR=a", "WORLD_SIZE must be set"),
        ("RANK=-1 WORLD_SIZE=2", "RANK=\"-1\": expected a whole"),
        ("RANK=2 WORLD_SIZE=2", "no rank 2 in a job of 2"),
        ("RANK=0 WORLD_SIZE=0", "not 0"),
        (
            "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=0",
            "MASTER_PORT=\"0\"",
        ),
        ("PMI_FD=5 PMI_RANK=0", "PMI_SIZE must be set"),
    ] {
        let refusal = refusal(variables);
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn the_innermost_launcher_wins() {
    // Each launcher's rank lies outside its job, so the refusal shows whose was taken.
    let ports = Ports::reserve();
    let meeting = format!("MASTER_ADDR=[127.0.0.1] MASTER_PORT={}", ports.first);
    let pmi = "PMI_FD=0 PMI_RANK=10 PMI_SIZE=2";
    let torchrun = "TORCHELASTIC_RUN_ID=x RANK=11 WORLD_SIZE=8";
    let (slurm, step) = ("SLURM_PROCID=13 SLURM_NTASKS=4", "SLURM_STEP_NUM_TASKS=5");
    let open_mpi = "OMPI_COMM_WORLD_RANK=16 OMPI_COMM_WORLD_SIZE=7";
    // A meeting place counts over PMIx.
    let dialled = format!("of 7 on 127.0.0.1 (127.0.0.1:{}: ", ports.first);
    for (variables, expected) in [
        (&[slurm][..], "rank 13 in a job of 4"),
        (&[slurm, step], "rank 13 in a job of 5"),
        (&[slurm, open_mpi], "rank 16 in a job of 7"),
        (&[pmi, torchrun], "rank 11 in a job of 8"),
        (&[pmi, slurm], "rank 10 in a job of 2"),
        (&[PMIX], &dialled),
    ] {
        let refusal = refusal(&format!("{} {meeting}", variables.join(" ")));
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn open_mpi_needs_no_further_variable() {
    // This library cannot be loaded, so the refusal shows that PMIx was chosen.
    let name = format!("rucx-pmix-{:x}", ucs::random::id().unwrap());
    let folder = std::env::temp_dir().join(name);
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(folder.join("libpmix.so.2"), "").unwrap();
    let path = format!("LD_LIBRARY_PATH={}", folder.display());
    let refusal = refusal(&format!("RUCX_JOB_TIMEOUT=60 {path} {PMIX}"));
    std::fs::remove_dir_all(folder).unwrap();
    assert!(refusal.contains("the launcher's PMIx"), "{refusal}");
}

#[test]
fn a_batch_script_and_a_stray_variable_are_no_launcher() {
    for words in [
        &["env", "SLURM_PROCID=0", "SLURM_NTASKS=4", GATHER][..],
        &["env", "RANK=captain", GATHER],
    ] {
        expect([command(&[], words)], GATHERED);
    }
}

const HYDRA: &str = "mpiexec.hydra -hosts 127.0.0.1 -localhost 127.0.0.1";
/// PMIx's shared store crashes `mpirun` now and then.
const OPEN_MPI: &str =
    "env PMIX_MCA_gds=hash mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none";

/// Launchers listen on every interface and dial their own host's name, so each gets a namespace.
#[track_caller]
fn launch(launcher: &str, program: &[&str], ending: &str) {
    let (namespace, words) = (Namespace::create(), launcher.split(' '));
    let words: Vec<_> = words.chain(program.iter().copied()).collect();
    expect([command(&namespace.wrapper(), &words)], ending);
}

#[test]
#[ignore = "needs root, mpiexec.hydra and mpirun.openmpi"]
fn they_run_under_hydra_and_open_mpi() {
    for (program, ending) in EXAMPLES {
        launch(&format!("{HYDRA} -n 3"), &[program], ending);
        launch(&format!("{OPEN_MPI} -n 3"), &[program], ending);
    }
    launch(&format!("{HYDRA} -pmi-port -n 3"), &[GATHER], GATHERED);
    launch(
        &format!("{OPEN_MPI} -n 1"),
        &[JACOBI],
        "on 1 ranks agree with a serial run\n",
    );
}

#[test]
#[ignore = "needs root, mpiexec.hydra and mpirun.openmpi"]
fn an_outer_launcher_does_not_mislead_an_inner_one() {
    let (program, ending) = EXAMPLES[3];
    for launchers in [
        format!("{HYDRA} -n 1 {OPEN_MPI} -n 3"),
        format!("{HYDRA} -pmi-port -n 1 {OPEN_MPI} -n 3"),
        format!("{OPEN_MPI} -n 1 {HYDRA} -n 3"),
        format!("env RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=7000 {HYDRA} -n 3"),
    ] {
        launch(&launchers, &[program], ending);
    }
    // A script leaves the outer launcher's descriptor open.
    let script = "for rank in 0 1 2; do RANK=$rank WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=7000 $0 & done; wait";
    launch(&format!("{HYDRA} -n 1 sh -c"), &[script, program], ending);
}

#[test]
#[ignore = "needs root"]
fn they_run_across_three_network_namespaces() {
    let network = Network::create(3);
    let host = |rank| (Network::address(rank).to_string(), 7000, String::new());
    for (lanes, lane) in [("UCX_TLS=all", "shm"), ("UCX_TLS=^sm", "tcp")] {
        let settings = ["env", "UCX_LOG_LEVEL=info", lanes].map(String::from);
        let wrapper = |rank: usize| [&network.hosts[rank].wrapper()[..], &settings].concat();
        for log in from_a_file(host, wrapper) {
            assert!(log.contains(&format!("uses the lane {lane}")), "{log}");
        }
    }
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod rc_verbs {
    use super::*;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn they_run_on_the_device_that_the_file_names() {
        let driver = rucx_tests::rdma::driver("rc_verbs", &[("MAX_RMA_RAILS", "4")]);
        let (devices, ports) = (driver.unwrap().devices(), Ports::reserve());
        let host = |rank: usize| {
            let (device, _) = devices[rank % devices.len()].name.split_once(':').unwrap();
            ("localhost".into(), ports.first - rank as u16, device.into())
        };
        let settings = ["env", "UCX_TLS=rc_verbs", "UCX_LOG_LEVEL=info"];
        for log in from_a_file(host, |_| settings.map(String::from).into()) {
            let right = log.contains("uses the lane rc_verbs") && !log.contains("ibdev");
            assert!(right, "{log}");
        }
    }
}

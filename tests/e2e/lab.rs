//! The lab's own commands.

use std::fs;
use std::path::Path;
use std::process::Command;

use fairlead_lab::wait_until;

/// Runs `fairlead-lab` with all its files below `directory`.
fn lab(directory: &Path, arguments: &str) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_fairlead-lab"))
        .args(arguments.split(' '))
        .env("TMPDIR", directory)
        .env("FAIRLEAD_LAB_STATE", directory.join("state"))
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}

/// The processes that were started with this directory.
fn processes(directory: &Path) -> usize {
    let variable = format!("TMPDIR={}\0", directory.display());
    let environments = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| fs::read(entry.path().join("environ")));
    environments
        .flatten()
        .filter(|bytes| String::from_utf8_lossy(bytes).contains(&variable))
        .count()
}

#[test]
fn the_demo_shows_traffic_follow_and_cleans_up() {
    let directory = tempfile::tempdir().unwrap();
    let output = lab(directory.path(), "demo").unwrap();
    let (before, after) = output.split_once("Removing web-2").expect(&output);
    let idle = "web-2 on node2    0";
    assert!(
        before.contains("web-2 on node2") && !before.contains(idle),
        "{output}"
    );
    assert!(after.contains(idle), "{output}");
    for words in ["It was given 192.168.10.200", "took the address over"] {
        assert!(after.contains(words), "{output}");
    }
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    assert_eq!(processes(directory.path()), 0);
}

/// `down` kills the process that holds the lab, which runs no clean-up of its own.
#[test]
fn a_lab_stays_up_and_leaves_nothing_when_killed() {
    let directory = tempfile::tempdir().unwrap();
    let lab = |arguments| lab(directory.path(), arguments);
    assert!(lab("exec node1 true").unwrap_err().contains("no lab is up"));

    lab("up --nodes 2").unwrap();
    let second = lab("up");
    let slices = lab("exec router kubectl get endpointslices");
    let services = lab("exec node2 fairlead service list");
    let running = processes(directory.path());
    lab("down").unwrap();

    assert!(second.unwrap_err().contains("up already"));
    assert!(slices.unwrap().contains("10.244.2."));
    assert!(services.unwrap().contains("web"));
    assert!(running >= 6, "{running}");
    wait_until("the lab's processes to end", || {
        processes(directory.path()) == 0
    });
    let left: Vec<_> = directory
        .path()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    assert_eq!(left, ["state"]);
}

//! `cargo xtask`: the one entry point for working on Fairlead.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use xtask::cargo::{self, Profile};
use xtask::paths;
use xtask::process::{is_root, shell_line};
use xtask::setup::{self, Need};
use xtask::vm::{Kernel, Vm};

const USAGE: &str = "\
Usage: cargo xtask COMMAND

Each command first installs what it needs. Those marked * need root.

  demo               * Show traffic being balanced in a three-node lab
  build                Build target/release/fairlead and fairlead-cni
  test [FILTER]      * Run rustfmt, clippy and every test, or only the tests that match
  lint                 Run rustfmt and clippy
  bench [ARGS]       * Measure Fairlead beside its peers
  lab up|down|exec   * Keep a lab cluster running, for use with kubectl
  vm [--kernel 6.1|6.12] -- COMMAND...
                     * Run a command on an older kernel, under QEMU

Tools go to $FAIRLEAD_TOOLS (default: ~/.cache/fairlead).
";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    dispatch(&arguments).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn dispatch(arguments: &[String]) -> Result<ExitCode> {
    use Need::*;
    let words: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match words[..] {
        [] | ["help" | "--help" | "-h"] => print!("{USAGE}"),
        ["build"] => {
            setup::ensure(&[BpfToolchain])?;
            cargo::build_product()?;
        }
        ["lint"] => {
            setup::ensure(&[BpfToolchain, Linters])?;
            cargo::lint()?;
        }
        ["test", ..] => test(&arguments[1..])?,
        ["demo", ..] => lab(&[BpfToolchain, Network], Profile::Debug, arguments)?,
        ["bench", ..] => {
            let needs = [BpfToolchain, Network, Peers, Kubernetes];
            lab(&needs, Profile::Release, arguments)?;
        }
        ["lab", "up", ..] => {
            let needs = [BpfToolchain, Network, Kubernetes];
            lab(&needs, Profile::Debug, &arguments[1..])?;
        }
        ["lab", "down" | "exec", ..] => {
            require_root()?;
            // A build that is broken just now must not keep anyone from stopping a lab.
            if !Profile::Debug.directory().join(LAB).exists() {
                setup::ensure(&[BpfToolchain])?;
                cargo::build_workspace(Profile::Debug)?;
            }
            hand_over(Profile::Debug, &arguments[1..])?;
        }
        ["vm", "--", _, ..] => return vm(Kernel::V6_1, &arguments[2..]),
        ["vm", "--kernel", kernel, "--", _, ..] => return vm(kernel.parse()?, &arguments[4..]),
        _ => {
            eprint!("error: cannot understand `{}`\n\n{USAGE}", words.join(" "));
            return Ok(ExitCode::from(2));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn test(filter: &[String]) -> Result<()> {
    use Need::*;
    require_root()?;
    setup::ensure(&[
        BpfToolchain,
        Linters,
        Network,
        Peers,
        Kubernetes,
        Kubelets,
        Vm(Kernel::V6_1),
    ])?;
    if filter.is_empty() {
        cargo::lint()?;
    }
    cargo::test(filter)
}

const LAB: &str = "fairlead-lab";

fn lab(needs: &[Need], profile: Profile, arguments: &[String]) -> Result<()> {
    require_root()?;
    setup::ensure(needs)?;
    cargo::build_workspace(profile)?;
    hand_over(profile, arguments)
}

/// Becomes the lab's binary, so that signals and the exit status are its own.
fn hand_over(profile: Profile, arguments: &[String]) -> Result<()> {
    let lab = profile.directory().join(LAB);
    let error = Command::new(&lab)
        .args(arguments)
        .env("PATH", paths::search_path())
        .exec();
    Err(error).with_context(|| format!("cannot start {}", lab.display()))
}

fn vm(kernel: Kernel, command: &[String]) -> Result<ExitCode> {
    require_root()?;
    setup::ensure(&[Need::Vm(kernel)])?;
    let status = Vm::new(kernel).run(command, &mut std::io::stdout())?;
    Ok(ExitCode::from(status))
}

fn require_root() -> Result<()> {
    ensure!(
        is_root(),
        "this command makes network namespaces, which needs root. Run:\n\n    \
         sudo -E env \"PATH=$PATH\" \"HOME=$HOME\" cargo xtask {}",
        shell_line(env::args_os().skip(1))
    );
    Ok(())
}

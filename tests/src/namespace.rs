//! Anonymous namespaces. Only descriptors and processes hold them, so nothing outlives the lab.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::{env, panic, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use crate::programs;

/// A network namespace, with a mount namespace in which `/sys` and `/sys/fs/bpf` are its own.
#[derive(Clone, Debug)]
pub struct Namespace(Arc<Handles>);

#[derive(Debug)]
struct Handles {
    network: File,
    mounts: File,
}

impl Handles {
    fn create() -> io::Result<Self> {
        const NONE: Option<&str> = None;
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), NONE)?;
        mount(
            Some("bpf"),
            "/sys/fs/bpf",
            Some("bpf"),
            MsFlags::empty(),
            NONE,
        )?;
        Ok(Self {
            network: File::open("/proc/thread-self/ns/net")?,
            mounts: File::open("/proc/thread-self/ns/mnt")?,
        })
    }

    fn join(&self) -> nix::Result<()> {
        // A thread that shares its root directory with others cannot change mount namespace.
        unshare(CloneFlags::CLONE_FS)?;
        setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
        setns(&self.network, CloneFlags::CLONE_NEWNET)
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}

impl Namespace {
    /// A new namespace that holds only `lo`, still down.
    #[track_caller]
    pub fn create() -> Self {
        match on_own_thread(Handles::create) {
            Ok(handles) => Self(Arc::new(handles)),
            Err(error) => panic!("cannot make a network namespace ({error}): the lab needs root"),
        }
    }

    /// Opens the namespace of another process, from its [`Self::paths`].
    pub fn open([network, mounts]: &[PathBuf; 2]) -> io::Result<Self> {
        Ok(Self(Arc::new(Handles {
            network: File::open(network)?,
            mounts: File::open(mounts)?,
        })))
    }

    /// Names the network and the mount namespace to other processes.
    pub fn paths(&self) -> [PathBuf; 2] {
        [&self.0.network, &self.0.mounts]
            .map(|file| format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()).into())
    }

    /// Names the network namespace to other processes, as in `ip link set X netns PATH`.
    pub fn path(&self) -> PathBuf {
        let [network, _] = self.paths();
        network
    }

    /// Runs `work` on a thread inside. Sockets that it opens stay in the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            self.0.join().expect("entering a namespace");
            work()
        })
    }

    /// A command that runs inside, and is killed when the thread that spawned it ends.
    /// For one that is to run for longer, see [`Daemon`](crate::Daemon).
    #[allow(unsafe_code)]
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("PATH", xtask::paths::search_path());
        // A proxy of the machine's cannot be reached from a lab.
        for proxy in ["http_proxy", "https_proxy", "all_proxy"] {
            command.env_remove(proxy).env_remove(proxy.to_uppercase());
        }
        let handles = Arc::clone(&self.0);
        let directory = env::current_dir().unwrap_or_else(|_| "/".into());
        let prepare = move || {
            handles.join()?;
            // Joining moved us to the root, which will do if the directory is gone.
            let _ = nix::unistd::chdir(&directory);
            Ok(set_pdeathsig(Signal::SIGKILL)?)
        };
        // SAFETY: between fork and exec the closure only makes system calls; it takes no lock.
        unsafe { command.pre_exec(prepare) };
        command
    }

    /// Runs a command line, split at spaces, and returns its output. It must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.run_with_input(line, "")
    }

    #[track_caller]
    pub fn run_with_input(&self, line: &str, input: &str) -> String {
        let mut words = line.split_whitespace();
        let program = programs::tool(words.next().expect("an empty command"));
        let output = output_with_input(self.command(program).args(words), input);
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "`{line}` failed: {errors}{input}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Runs `ip` commands, one a line.
    #[track_caller]
    pub fn configure(&self, commands: &str) -> String {
        self.run_with_input("ip -batch -", &format!("{commands}\n"))
    }

    /// Loads nftables rules.
    #[track_caller]
    pub fn nft(&self, rules: &str) {
        self.run_with_input("nft -f -", &format!("{rules}\n"));
    }

    /// Sets one of this namespace's sysctls, named below `net`, as in `ipv4/ip_forward`.
    #[track_caller]
    pub fn sysctl(&self, name: &str, value: &str) {
        let path = Path::new("/proc/sys/net").join(name);
        if let Err(error) = self.enter(|| fs::write(&path, format!("{value}\n"))) {
            panic!("setting {}: {error}", path.display());
        }
    }

    /// Lets the kernel send every ICMP error, where it would send only a few each second.
    #[track_caller]
    pub fn unlimit_icmp(&self) {
        self.sysctl("ipv4/icmp_ratemask", "0");
        self.sysctl("ipv6/icmp/ratemask", "");
    }

    /// Makes a device send real checksums and no oversized packets, which a veth otherwise skips.
    #[track_caller]
    pub fn offload_off(&self, device: &str) {
        self.run(&format!("ethtool -K {device} tx off tso off gso off"));
    }

    /// A veth receives its peer's `XDP_TX` and redirects only with GRO on.
    #[track_caller]
    pub fn gro_on(&self, device: &str) {
        self.run(&format!("ethtool -K {device} gro on"));
    }
}

#[track_caller]
pub(crate) fn output_with_input(command: &mut Command, input: &str) -> process::Output {
    let spawned = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let mut child = match spawned {
        Ok(child) => child,
        Err(error) => panic!("starting {}: {error}", command.get_program().display()),
    };
    let mut stdin = child.stdin.take().expect("the input is piped");
    thread::scope(|scope| {
        // A program that exits without reading says why in its own output.
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output().expect("waiting for a command")
    })
}

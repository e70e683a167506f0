//! Injects faults into a node under load, and fails at the first request that is lost.

mod api_server;
mod damage;
mod flood;
mod kills;
mod load;
mod migration;
mod ports;
mod soak;
mod testbed;
mod upgrade;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use fastrand::Rng;

pub use self::load::Load;
pub use self::testbed::Testbed;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// Send SYNs and one-way UDP, ten times what the flow table holds.
    Flood,
    /// Use up source ports, with DNS queries and with short connections.
    Ports,
    /// SIGKILL the agent while it starts, syncs and adds pods.
    Kills,
    /// Swap the programs for others and back, with TCX and with clsact. See also --from.
    Upgrade,
    /// Restart with other values of --max-flows, and SIGKILL the agent half way.
    Resize,
    /// Detach programs, and delete routes, map entries and devices.
    Repair,
    /// Damage the stored state, and start a second agent.
    State,
    /// Apply more Services than a table has room for.
    FullTable,
    /// Stop the API server, cut it off, and answer 410, 429 and 403 in its place.
    ApiServer,
    /// Churn pods, Services and policies, then look for leaks. Runs only when named.
    Soak,
}

#[derive(Clone, Debug, clap::Args)]
pub struct Arguments {
    /// What to run [default: all but soak]
    pub scenarios: Vec<Scenario>,
    /// Repeats the choices of an earlier run, though not its timing [default: random]
    #[arg(long)]
    pub seed: Option<u64>,
    /// Fewer rounds of everything, as in CI
    #[arg(long)]
    pub short: bool,
    /// How long the soak churns
    #[arg(long, value_name = "SECONDS", default_value_t = 1800)]
    pub duration: u64,
    /// Makes `upgrade` start from this commit's binaries, which are built from the git history
    #[arg(long, value_name = "COMMIT")]
    pub from: Option<String>,
    /// Saves that commit's pinned maps, for the test that needs no history
    #[arg(long, value_name = "FILE", requires = "from")]
    pub record: Option<PathBuf>,
}

/// What a scenario may vary.
struct Run {
    rng: Rng,
    short: bool,
}

impl Run {
    fn pick<T>(&self, short: T, long: T) -> T {
        if self.short { short } else { long }
    }
}

/// Prints what each scenario did, and panics at the first failure.
pub fn run(arguments: &Arguments) {
    let seed = arguments.seed.unwrap_or_else(|| fastrand::u64(..));
    println!("seed {seed}");
    let mut scenarios = arguments.scenarios.clone();
    if scenarios.is_empty() {
        let all = Scenario::value_variants().iter();
        scenarios.extend(all.filter(|&&it| it != Scenario::Soak));
    }
    // These share a lab, so each also starts from what the others left behind.
    let shared = std::cell::LazyCell::new(testbed::Testbed::with_manifests);
    for scenario in scenarios {
        println!("{scenario:?}");
        let began = Instant::now();
        let run = &mut Run {
            rng: Rng::with_seed(seed),
            short: arguments.short,
        };
        match scenario {
            Scenario::Kills => kills::run(&shared, run),
            Scenario::Upgrade => match &arguments.from {
                Some(commit) => migration::run(run, commit, arguments.record.as_deref()),
                None => upgrade::swap_programs(&shared, run),
            },
            Scenario::Ports => ports::run(&shared, run),
            Scenario::Resize => upgrade::resize(&shared, run),
            Scenario::Flood => flood::run(&shared, run),
            Scenario::Repair => damage::repair(&shared, run),
            Scenario::State => damage::stored_state(&shared),
            Scenario::FullTable => damage::full_table(),
            Scenario::ApiServer => api_server::run(),
            Scenario::Soak => soak::run(&shared, run, Duration::from_secs(arguments.duration)),
        }
        println!("  passed in {:.1?}", began.elapsed());
    }
}

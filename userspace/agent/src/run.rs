//! Starts the agent's parts, and joins them up.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use fairlead_core::Core;
use fairlead_core::input::Input;
use fairlead_kernel::hooks::Hooks;
use fairlead_kernel::network::Network;
use fairlead_kernel::pod::PodWiring;
use fairlead_kernel::{Datapath, Pins, Sysctls};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::debug::Debugger;
use crate::driver::{self, Driver};
use crate::history::Recorder;
use crate::node::datapath::{check_requirements, load_programs, open_datapath};
use crate::node::prober::ProbeTargets;
use crate::node::{self, families, monitors};
use crate::observer::Observer;
use crate::options::{Mode, Options, PolicyMode};
use crate::pods::{self, Conflist, PodFiles, other_cni};
use crate::servers::Servers;
use crate::source::{self, kube::Handles};
use crate::threads::Worker;
use crate::writers::{NetworkWriter, PodWriter, PolicyWriter, ReportWriter, ServiceWriter};
use crate::{config, queries};

/// Runs the agent until SIGTERM or SIGINT. The data path keeps running after it returns.
pub fn run(options: Options) -> Result<()> {
    crate::allocator::tune_allocator();
    // This thread runs the driver, and may block on the kernel. The worker reads the sources.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("sources")
        .enable_all()
        .build()
        .context("cannot start the agent's threads")?;
    let outcome = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::select! {
            outcome = serve(&options) => return outcome,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("exiting; the data path keeps running");
        Ok(())
    });
    runtime.shutdown_background();
    outcome
}

async fn serve(options: &Options) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(version, node = options.node_name, "starting");
    check_requirements(options)?;
    let (queries, clients) = queries::channel();
    // Not even a map is pinned on a node that may be another CNI's.
    let mut started = None;
    if other_cni::may_have_pods(options)? {
        let servers = started.insert(Servers::start(options, queries.clone())?);
        let Observer {
            health, metrics, ..
        } = &*servers.observer;
        other_cni::wait_for_its_pods_to_go(options, health, metrics).await?;
    }
    let unused_families = families::unused(options)?;
    let datapath = open_datapath(options, &unused_families)?;
    let servers = started.map_or_else(|| Servers::start(options, queries.clone()), Ok)?;
    let Observer {
        health, metrics, ..
    } = &*servers.observer;

    let (sender, updates) = mpsc::channel(driver::QUEUE);
    tokio::spawn(driver::watch_backlog(sender.downgrade(), health.clone()));
    tokio::spawn(health.heartbeat("sources").keep_beating());
    let api = match &options.manifests {
        Some(path) => {
            source::files::watch(
                path,
                &options.state_dir,
                sender,
                health.clone(),
                metrics.clone(),
            )?;
            Handles::default()
        }
        None => {
            let has_rules = datapath.maps().rules.entries().next().is_some();
            source::kube::spawn(options, has_rules, sender, health.clone(), metrics.clone()).await?
        }
    };

    // The verifier takes a while, in which the source reads on.
    load_programs(options, &datapath)?;
    let (sender, inputs) = mpsc::channel(driver::QUEUE);
    let driver = assemble(options, &datapath, &servers, api, sender)?;
    node::sweeps::start(&datapath, queries.clone(), health, metrics);
    let history = Recorder::start(options, datapath.maps(), queries.clone(), health, metrics)?;
    let _ = (servers.debugger).set(Debugger::new(options, &datapath, queries, history));
    tokio::select! {
        outcome = driver.run(updates, inputs, clients) => outcome,
        // It shares this task with the driver, and so stops whenever that blocks.
        never = health.heartbeat("Service").keep_beating() => match never {},
        change = config::until_changed(options, health) => Err(change),
        error = families::restart_when_used(&unused_families, datapath.maps()) => Err(error),
    }
}

/// Adopts what an earlier agent left, and starts the writers and the kernel monitors. Maps, hooks
/// and routes stay as they are until the core asks for a write.
fn assemble(
    options: &Options,
    datapath: &Datapath,
    servers: &Servers,
    api: Handles,
    inputs: mpsc::Sender<Input>,
) -> Result<Driver> {
    let (health, metrics) = (&servers.observer.health, &servers.observer.metrics);
    let (maps, pins) = (datapath.maps(), Pins::at(&options.bpffs));
    let mechanism = node::config::tc_mechanism(options);
    let hooks = Arc::new(Hooks::new(datapath.programs(), &pins, mechanism));
    let sysctls = Sysctls::new(&options.sysctl_dir, &options.state_dir);
    let conflist = Conflist::new(&options.cni_conf_dir, &options.state_dir)?;

    let (services, policy) = (ServiceWriter::adopt(maps)?, PolicyWriter::adopt(maps)?);
    let network = Network::new(
        maps,
        hooks.clone(),
        sysctls.clone(),
        node::config::xdp(options),
    )?;
    let network = NetworkWriter::new(
        options,
        network,
        conflist.clone(),
        api.wireguard_key,
        health.clone(),
    )?;
    let pods = PodWriter {
        wiring: Arc::new(PodWiring::new(maps, hooks.clone(), sysctls)),
        files: PodFiles::at(&options.state_dir),
        conflist,
    };
    let load_balancers =
        crate::load_balancers::start(&servers.observer, maps, api.allocation, &api.events)?;
    let reports = ReportWriter {
        health: health.clone(),
        metrics: metrics.clone(),
        health_checks: servers.health_checks.clone(),
        events: api.events,
        condition: api.condition,
    };
    reports.publish_health_check_failures(&options.node_name);

    // Listen before the first look at the node, so that no change falls between.
    monitors::watch_host(&inputs, &maps.generation, health)?;
    let restored = if options.mode == Mode::Full {
        if options.policy_mode == PolicyMode::Audit {
            tracing::warn!("--policy-mode is audit: what network policy denies is let through");
        }
        monitors::watch_pod_devices(&inputs, health)?;
        pods::restore(&pods.files)?
    } else {
        // Left over from full mode, it would send new pods to an agent that refuses them.
        let problem = (pods.conflist.remove().err())
            .map(|error| format!("{error:#}; remove it by hand, or no pod starts on this node"));
        health.set_problem("cni-configuration", problem);
        Default::default()
    };
    let maps = maps.clone();
    let read = move |counting| node::status::read(&maps, &hooks, counting);
    let _ = servers.observer.read_datapath.set(Arc::new(read));

    Ok(Driver {
        core: Core::new(&node::config::core(options), restored, Instant::now()),
        services,
        policy: Worker::spawn("policy", health.heartbeat("policy"), policy)?,
        network: Worker::spawn("node", health.heartbeat("node network"), network)?,
        cni_writer: pods.clone(),
        pods: Worker::spawn("pods", health.heartbeat("pod"), pods)?,
        probe_targets: ProbeTargets::start(
            node::config::tunnel_port(options),
            health,
            metrics,
            inputs.clone(),
        )?,
        load_balancers,
        reports,
        pod_reader: api.pods,
        results: inputs,
        replies: Default::default(),
        last_request: Default::default(),
    })
}

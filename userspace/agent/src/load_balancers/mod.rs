//! Load balancers on bare metal. Allocation, L2 and BGP each run one of the model's state machines
//! with a clock and sockets, from the core's view of the cluster. None runs without a pool.

mod allocator;
mod bgp;
mod bgp_peer;
mod l2;
mod leader;
mod status;

use std::sync::Arc;

use anyhow::{Context, Result};
use fairlead_kernel::Maps;
use fairlead_kernel::load_balancers::Responders;
use fairlead_model::load_balancers::View;
use tokio::sync::watch;

pub use bgp::STATE_FILE;
pub use status::SharedStatus;

use crate::observer::Observer;
use crate::source::kube::{AllocationApi, Events};

/// Holds None until the node's Service maps are complete.
pub type ViewSender = watch::Sender<Option<Arc<View>>>;
type Views = watch::Receiver<Option<Arc<View>>>;

/// `api` is None with `--manifests`. Addresses that are in the files are still announced.
pub fn start(
    observer: &Arc<Observer>,
    maps: &Maps,
    api: Option<AllocationApi>,
    events: &Events,
) -> Result<ViewSender> {
    let (options, sender) = (&observer.options, observer.load_balancers.view_sender());
    let config = &options.load_balancers.config;
    if let Some(api) = api.filter(|_| !config.pools.is_empty()) {
        tokio::spawn(leader::run(
            observer.clone(),
            api,
            events.clone(),
            sender.subscribe(),
        ));
    }
    if config.pools.iter().any(|pool| config.announce(pool).l2) {
        let responders = Responders::open(maps)?;
        let work = l2::run(
            observer.clone(),
            responders,
            events.clone(),
            sender.subscribe(),
        );
        spawn("l2", work)?;
    } else {
        Responders::remove_all(maps)?;
    }
    if let Some(config) = options.load_balancers.bgp.clone() {
        let settings = maps.settings.get(&0)?;
        let is_forwarding = settings.is_some_and(|it| it.host_device.0 != 0);
        spawn(
            "bgp",
            bgp::run(observer.clone(), config, is_forwarding, sender.subscribe()),
        )?;
    } else {
        crate::pods::remove_file(&options.state_dir.join(STATE_FILE))?;
    }
    Ok(sender)
}

/// On a thread of its own, because a late heartbeat or keepalive would move traffic.
fn spawn(name: &str, work: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.with_context(|| format!("cannot start the {name} thread"))?;
    crate::threads::spawn(name, move || runtime.block_on(work))
}

/// The next view that this receiver has not seen.
async fn next_view(views: &mut Views) -> Arc<View> {
    while views.changed().await.is_ok() {
        if let Some(view) = views.borrow_and_update().clone() {
            return view;
        }
    }
    std::future::pending().await
}

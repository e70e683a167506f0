//! Repeats a connection until it has taken every path that it can.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::Path;

use fairlead_abi::{
    Action, AffinityKey, BackendKey, Choice, Event, EventFlags, Learned, LearnedName, LocalFlags,
    NameId, Port, SettingsFlags, Tick,
};

use super::trace::{Connection, Trace, TraceResult};
use super::walk::{Instance, Walker};
use crate::dns_tables::DnsTable;
use crate::error::Result;
use crate::events::EventSource;
use crate::hooks::PinnedLinks;
use crate::loader::Loader;
use crate::maps::Maps;
use crate::pins::Pins;
use crate::programs::Programs;

/// Each attempt has a port of its own, so that none meets an earlier one's flow.
const SOURCE_PORTS: std::ops::RangeInclusive<u16> = 32768..=65535;
/// Emptying the flow tables takes longer than most traces, so it waits until this many ports are used.
const PORTS_BETWEEN_CLEARS: u16 = 1024;
/// With this many attempts for each backend, the odds of missing one are one in 10^13.
const ATTEMPTS_PER_BACKEND: usize = 30;

pub struct Tracer {
    instance: Instance,
    /// The maps that this instance of the programs uses.
    own: Maps,
    last_port: u16,
}

impl Tracer {
    /// Each program is verified when a packet first needs it.
    pub fn load(object: &[u8], bpffs: &Path) -> Result<Self> {
        let live = Maps::open_pinned(bpffs)?;
        let pins = Pins::at(bpffs);
        let mut loader = Loader::read_only(&pins.maps());
        let settings = live.settings.get(&0)?;
        loader.constants.encrypts = settings
            .is_some_and(|it| it.flags.has(SettingsFlags::ENCRYPTION))
            .into();
        let (ebpf, own) = loader.create_maps(object)?;
        Ok(Self {
            own,
            last_port: *SOURCE_PORTS.start(),
            instance: Instance {
                events: EventSource::of(&ebpf)?.listen()?,
                programs: Programs::new(ebpf, None),
                links: PinnedLinks::of(&pins),
                live,
            },
        })
    }

    /// Opens connections until the programs have picked every backend that they can. If there are
    /// `names`, the client is taken to have just got the destination for those.
    pub fn trace(&mut self, connection: Connection, names: &[NameId]) -> Result<TraceResult> {
        self.lend_dns_table(connection, names)?;
        if self.last_port - SOURCE_PORTS.start() > PORTS_BETWEEN_CLEARS {
            self.own.flows_v4.clear()?;
            self.own.flows_v6.clear()?;
            self.last_port = *SOURCE_PORTS.start();
        }
        self.own.affinity.clear()?;
        if let Some(mut settings) = self.instance.live.settings.get(&0)? {
            // A probe of prerouting would really be sent.
            settings.flags = (settings.flags).with(SettingsFlags::PROBES_PREROUTING, false);
            self.own.settings.insert(&0, &settings)?;
        }
        let (own, live) = (&self.own, self.instance.live.clone());
        let mut walker = Walker::new(&mut self.instance, connection)?;
        let source = walker.source();
        self.last_port += 1;
        let mut first = walker.walk(Port::new(self.last_port))?;
        let ports = (self.last_port + 1..=*SOURCE_PORTS.end()).inspect(|&it| self.last_port = it);
        let mut result = TraceResult {
            source,
            traces: Vec::new(),
            is_sticky: false,
            untried: 0,
        };
        let frontend_event = first.frontend_event().copied();
        let forwards =
            |it: &Event| it.flags.has(EventFlags::CHOICE) && it.choice.action == Action::FORWARD;
        let Some(event) = frontend_event.filter(forwards) else {
            walker.find_listener(&mut first)?;
            result.traces.push(first);
            return Ok(result);
        };

        let mut unseen = backends(&live, event.choice)?;
        let client = AffinityKey {
            service_port: event.service_port,
            client: source.into(),
        };
        let affinity = live.affinity.get(&client)?;
        let sticky_backend = affinity.map(|it| it.backend.socket_address());
        let mut traces = HashMap::new();
        for (attempts, port) in ports
            .take(ATTEMPTS_PER_BACKEND * unseen.len().max(1))
            .enumerate()
        {
            match &affinity {
                Some(affinity) => own.affinity.insert(&client, affinity)?,
                None => drop(own.affinity.remove(&client)?),
            }
            let trace = walker.walk(Port::new(port))?;
            unseen.remove(&trace.backend());
            traces.entry(trace.backend()).or_insert(trace);
            result.is_sticky = attempts >= ATTEMPTS_PER_BACKEND
                && sticky_backend.is_some()
                && traces.keys().eq([&sticky_backend]);
            if unseen.is_empty() || result.is_sticky {
                break;
            }
        }
        result.untried = if result.is_sticky { 0 } else { unseen.len() };
        result.traces.extend(traces.into_values());
        result.traces.sort_by_key(Trace::backend);
        (result.traces.iter_mut()).try_for_each(|trace| walker.find_listener(trace))?;
        Ok(result)
    }

    fn lend_dns_table(&self, connection: Connection, names: &[NameId]) -> Result<()> {
        let live = &self.instance.live;
        let local = connection.source.map(|ip| live.locals.get(&ip.into()));
        let local = local.transpose()?.flatten();
        let Some(pod) = local.filter(|it| it.flags.has(LocalFlags::DOMAIN_NAMES)) else {
            return Ok(());
        };
        if names.is_empty() {
            return (self.own.dns()).set(pod.device, live.dns().open(pod.device)?.as_ref());
        }
        let (table, mut learned) = (DnsTable::create()?, Learned::default());
        for (slot, &name) in learned.0.iter_mut().zip(names) {
            *slot = LearnedName::new(name, Tick(u32::MAX));
        }
        table.insert(connection.destination.ip(), &learned)?;
        self.own.dns().set(pod.device, Some(&table))
    }
}

/// None stands for an empty slot.
fn backends(maps: &Maps, Choice { set, count, .. }: Choice) -> Result<HashSet<Option<SocketAddr>>> {
    let read = |slot| {
        Ok(maps
            .backends
            .get(&BackendKey { set, slot })?
            .map(|it| it.socket_address()))
    };
    (0..count.min(maps.backends.capacity())).map(read).collect()
}

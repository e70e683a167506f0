//! A `KubeProxyConfiguration` file fills in the flags that were not given.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::choices::spelling;
use super::flags::{Given, ProxyMode};
use super::node_ports::NodePortAddresses;
use super::values;
use fairlead_documents::{self as documents, Document, ParseError};

use crate::disk;

const KIND: &str = "KubeProxyConfiguration";
const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
const MAX_BYTES: u64 = 1 << 20;

/// Returns the file's settings, and the names of those that have no meaning here.
pub fn load(path: &Path, given: &mut Given) -> Result<(Value, Vec<String>)> {
    let shown = path.display();
    let bytes =
        disk::read(path, MAX_BYTES).with_context(|| format!("cannot read --config {shown}"))?;
    let document = match find(&bytes) {
        Ok(Some(document)) => document,
        Ok(None) => bail!("{shown} holds no document with `kind: {KIND}`"),
        Err(ParseError { line, message }) => bail!("{shown}:{line}: {message}"),
    };
    let mut fields = Fields(document.value.clone());
    fields
        .fill(given)
        .with_context(|| format!("{shown}:{}", document.line))?;
    let mut ignored = Vec::new();
    list_unused("", &fields.0, &mut ignored);
    Ok((document.value, ignored))
}

/// The configuration may stand among kubeadm's other documents, or inside its ConfigMap.
fn find(bytes: &[u8]) -> Result<Option<Document>, ParseError> {
    let mut found = Vec::new();
    let mut errors = documents::read(bytes, |document| match document.text("kind") {
        KIND => found.push(Ok(document)),
        "ConfigMap" => {
            let text = document.value["data"]["config.conf"]
                .as_str()
                .unwrap_or_default();
            let errors = documents::read(text.as_bytes(), |inner| {
                if inner.text("kind") == KIND {
                    found.push(Ok(Document {
                        line: document.line,
                        ..inner
                    }));
                }
            });
            found.extend(errors.iter().map(|ParseError { line, message }| {
                Err(document.error(format!("line {line} of config.conf: {message}")))
            }));
        }
        _ => {}
    });
    if !errors.is_empty() {
        return Err(errors.remove(0));
    }
    let mut found = found.into_iter().collect::<Result<Vec<_>, _>>()?;
    match &found[..] {
        [_, second, ..] => Err(second.error(format!("a second {KIND}: keep one"))),
        [only] if only.text("apiVersion") != API_VERSION => {
            Err(only.error(format!("apiVersion must be {API_VERSION}")))
        }
        _ => Ok(found.pop()),
    }
}

/// The fields that nothing has taken yet.
struct Fields(Value);

impl Fields {
    fn fill(&mut self, given: &mut Given) -> Result<()> {
        self.take::<String>("kind")?;
        self.take::<String>("apiVersion")?;
        let mode = self.parse("mode", choice)?.unwrap_or(ProxyMode::Iptables);
        given.proxy_mode.get_or_insert(mode);
        self.fill_addresses(given)?;
        self.fill_servers(given)?;
        self.fill_conntrack(given)?;
        // kube-proxy reads the section of its mode, except that ipvs shares iptables' masquerade.
        let (period, masquerade) = match mode {
            ProxyMode::Iptables => ("iptables.syncPeriod", "iptables.masqueradeAll"),
            ProxyMode::Ipvs => ("ipvs.syncPeriod", "iptables.masqueradeAll"),
            ProxyMode::Nftables => ("nftables.syncPeriod", "nftables.masqueradeAll"),
        };
        or(
            &mut given.sync_period,
            self.parse(period, values::duration)?,
        );
        or(&mut given.masquerade_all, self.take(masquerade)?);
        or(
            &mut given.kubeconfig,
            self.take("clientConnection.kubeconfig")?,
        );
        or(&mut given.node_name, self.take("hostnameOverride")?);
        or(
            &mut given.external_ips,
            self.take("featureGates.AllowServiceExternalIPs")?,
        );
        Ok(())
    }

    fn fill_addresses(&mut self, given: &mut Given) -> Result<()> {
        or(
            &mut given.bind_address,
            self.parse("bindAddress", values::address)?,
        );
        or(
            &mut given.detect_local_mode,
            self.parse("detectLocalMode", choice)?,
        );
        or(
            &mut given.pod_bridge_interface,
            self.take("detectLocal.bridgeInterface")?,
        );
        or(
            &mut given.pod_interface_name_prefix,
            self.take("detectLocal.interfaceNamePrefix")?,
        );
        or(
            &mut given.iptables_localhost_nodeports,
            self.take("iptables.localhostNodePorts")?,
        );
        let cluster = self.parse("clusterCIDR", values::cidrs)?;
        if given.cluster_cidr.is_empty() {
            given.cluster_cidr.extend(cluster);
        }
        let listed: Vec<String> = self.take("nodePortAddresses")?.unwrap_or_default();
        NodePortAddresses::parse(&listed).map_err(|why| anyhow!("nodePortAddresses: {why}"))?;
        if given.nodeport_addresses.is_empty() {
            given.nodeport_addresses.push(listed);
        }
        Ok(())
    }

    fn fill_servers(&mut self, given: &mut Given) -> Result<()> {
        or(
            &mut given.healthz_bind_address,
            self.parse("healthzBindAddress", values::listen)?,
        );
        or(
            &mut given.metrics_bind_address,
            self.parse("metricsBindAddress", values::listen)?,
        );
        or(
            &mut given.bind_address_hard_fail,
            self.take("bindAddressHardFail")?,
        );
        or(&mut given.profiling, self.take("enableProfiling")?);
        or(
            &mut given.logging_format,
            self.parse("logging.format", choice)?,
        );
        or(&mut given.verbosity, self.take("logging.verbosity")?);
        Ok(())
    }

    fn fill_conntrack(&mut self, given: &mut Given) -> Result<()> {
        or(
            &mut given.conntrack_max_per_core,
            self.take("conntrack.maxPerCore")?,
        );
        or(&mut given.conntrack_min, self.take("conntrack.min")?);
        for (flag, field) in [
            (
                &mut given.conntrack_tcp_timeout_established,
                "conntrack.tcpEstablishedTimeout",
            ),
            (
                &mut given.conntrack_tcp_timeout_close_wait,
                "conntrack.tcpCloseWaitTimeout",
            ),
            (&mut given.conntrack_udp_timeout, "conntrack.udpTimeout"),
            (
                &mut given.conntrack_udp_timeout_stream,
                "conntrack.udpStreamTimeout",
            ),
        ] {
            or(flag, self.parse(field, values::duration)?);
        }
        Ok(())
    }

    /// An empty string means the default, as `null` does.
    fn take<T: DeserializeOwned>(&mut self, field: &str) -> Result<Option<T>> {
        let value = self.0.pointer_mut(&format!("/{}", field.replace('.', "/")));
        match value.map(Value::take).filter(|value| value != "") {
            Some(value) => serde_json::from_value(value).context(field.to_owned()),
            None => Ok(None),
        }
    }

    fn parse<T>(
        &mut self,
        field: &str,
        parser: fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let parsed = self.take::<String>(field)?.map(|text| parser(&text));
        parsed.transpose().map_err(|why| anyhow!("{field}: {why}"))
    }
}

fn or<T>(flag: &mut Option<T>, field: Option<T>) {
    *flag = flag.take().or(field);
}

fn choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text, true).map_err(|_| {
        let choices: Vec<_> = T::value_variants().iter().cloned().map(spelling).collect();
        format!("{text:?} is not one of {}", choices.join(", "))
    })
}

/// Names the fields that were not taken, except the zero values that kubeadm writes for unset ones.
fn list_unused(path: &str, value: &Value, names: &mut Vec<String>) {
    let unset = match value {
        Value::Object(fields) => {
            for (key, value) in fields {
                let dot = if path.is_empty() { "" } else { "." };
                list_unused(&format!("{path}{dot}{key}"), value, names);
            }
            true
        }
        Value::Null => true,
        Value::Bool(on) => !on && !path.starts_with("featureGates."),
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => matches!(text.as_str(), "" | "0" | "0s"),
        Value::Array(items) => items.is_empty(),
    };
    if !unset {
        names.push(path.to_owned());
    }
}

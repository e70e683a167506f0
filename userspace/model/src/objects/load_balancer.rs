//! What a Service of type LoadBalancer asks of whoever gives it addresses.

use std::net::IpAddr;

use serde_json::Value;

use super::key::Name;
use super::labels::LabelSet;
use super::wire::Annotations;
use crate::address::{Family, parse_ip};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadBalancerRequest {
    /// The Service's `resourceVersion`.
    pub version: Box<str>,
    pub class: Option<Name>,
    /// The primary one first.
    pub families: Box<[Family]>,
    /// It prefers both families, and makes do with one.
    pub accepts_one_family: bool,
    /// At most one for each family. The error says why they cannot be read.
    pub addresses: Result<Box<[IpAddr]>, String>,
    pub pool: Option<Box<str>>,
    pub sharing_key: Option<Box<str>>,
    pub selector: LabelSet,
    /// The addresses in its status, whatever their `ipMode`.
    pub assigned: Box<[IpAddr]>,
    /// Its status has an entry without an address, which only another controller writes.
    pub has_hostname: bool,
}

/// MetalLB's annotations are read under its present prefix, and then under its earlier one.
impl Annotations {
    pub fn pool(&self) -> Option<Box<str>> {
        text(&self.pool).or_else(|| text(&self.old_pool))
    }

    pub fn sharing_key(&self) -> Option<Box<str>> {
        text(&self.sharing_key).or_else(|| text(&self.old_sharing_key))
    }

    /// `field` is `spec.loadBalancerIP`.
    pub fn addresses(&self, field: Option<&str>) -> Result<Box<[IpAddr]>, String> {
        let annotation = text(&self.addresses).or_else(|| text(&self.old_addresses));
        let list = match (annotation.as_deref(), field.filter(|it| !it.is_empty())) {
            (None, None) => return Ok(Box::default()),
            (Some(list), None) | (None, Some(list)) => list,
            (Some(_), Some(_)) => {
                return Err("it has both spec.loadBalancerIP and the annotation \
                            loadBalancerIPs. Remove one"
                    .into());
            }
        };
        let mut ips = Vec::new();
        for entry in list.split(',').map(str::trim) {
            let shown = || format!("{entry:?}");
            let ip = parse_ip(entry)
                .ok_or_else(|| format!("it asks for {:.80}, which is no IP address", shown()))?;
            if ips.iter().any(|&other| Family::of(other) == Family::of(ip)) {
                return Err(format!("it asks for two {} addresses", Family::of(ip)));
            }
            ips.push(ip);
        }
        Ok(ips.into())
    }
}

/// In a file, a key such as `1` is a number.
fn text(value: &Option<Value>) -> Option<Box<str>> {
    match value.as_ref()? {
        Value::String(text) => (!text.is_empty()).then(|| text.as_str().into()),
        other => Some(other.to_string().into()),
    }
}

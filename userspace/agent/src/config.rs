//! `KubeProxyConfiguration`: read from `--config`, and shown at `/configz`.

mod configz;

pub(crate) use configz::{PROXY_MODE, configz};

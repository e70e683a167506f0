//! How far a node has come with encryption.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct EncryptionStatus {
    /// `accept`, `send` or `strict`.
    pub step: String,
    /// None while there is no device.
    pub public_key: Option<String>,
    pub peers: usize,
    /// At `accept`, how many of them have never completed a handshake.
    pub without_handshake: usize,
    /// How many Nodes have pod ranges and are no peers, and the first few.
    pub without_key: usize,
    pub nodes_without_key: Vec<String>,
}

//! The result of one check.

use std::fmt::Display;

use fairlead_api::Severity;

/// The `result`, `detail` and `remedy` of a [`Finding`](fairlead_api::Finding).
pub struct Outcome(pub Severity, pub String, pub Option<String>);

pub fn ok(detail: impl Display) -> Outcome {
    Outcome(Severity::Ok, detail.to_string(), None)
}

pub fn warning(detail: impl Display, remedy: impl Display) -> Outcome {
    Outcome(
        Severity::Warning,
        detail.to_string(),
        Some(remedy.to_string()),
    )
}

pub fn failed(detail: impl Display, remedy: impl Display) -> Outcome {
    Outcome(
        Severity::Failed,
        detail.to_string(),
        Some(remedy.to_string()),
    )
}

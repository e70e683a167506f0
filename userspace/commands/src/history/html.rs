//! `flows -o html`: one file, which fetches nothing.

use anyhow::Result;
use serde_json::json;

use super::flows::FlowSum;
use crate::output::Output;

pub fn write(flows: &[FlowSum], basis: &str, out: &mut Output) -> Result<()> {
    // Without a `<`, no name can end the element that holds the data.
    let data = json!({"flows": flows, "basis": basis})
        .to_string()
        .replace('<', "\\u003c");
    out.text(&format!(
        include_str!("page/index.html"),
        style = include_str!("page/style.css"),
        layout = include_str!("page/layout.js"),
        script = include_str!("page/view.js"),
        data = data,
    ))
}

//! `doctor`'s findings.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use fairlead_api::{Finding, Severity, printable};

use crate::output::{Colour, Output, Palette};

pub fn show(findings: &[Finding], out: &mut Output) -> Result<()> {
    let palette = out.palette;
    out.one(&findings, |text, _| {
        findings.iter().try_for_each(|it| write(it, palette, text))
    })
}

pub fn write(finding: &Finding, palette: Palette, text: &mut dyn Write) -> io::Result<()> {
    let severity = match finding.result {
        Severity::Ok => palette.paint(Colour::Green, "ok", 7),
        Severity::Warning => palette.paint(Colour::Yellow, "warning", 7),
        Severity::Failed => palette.paint(Colour::Red, "failed", 7),
    };
    let (check, detail) = (printable(&finding.check), printable(&finding.detail));
    writeln!(text, "{severity}   {check:<10}   {detail}")?;
    let mut lines = finding.remedy.iter().flat_map(|remedy| remedy.lines());
    lines.try_for_each(|line| writeln!(text, "{:23}-> {}", "", printable(line)))
}

pub fn exit_code<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> ExitCode {
    match findings.into_iter().any(|it| it.result == Severity::Failed) {
        true => ExitCode::FAILURE,
        false => ExitCode::SUCCESS,
    }
}

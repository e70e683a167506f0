//! Runs other programs, with errors that name the command.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Runs to the end on our terminal, and fails unless the command succeeds.
    fn run(&mut self) -> Result<()>;
    /// The same, but returns what the command printed.
    fn read(&mut self) -> Result<String>;
    /// The command as one would type it.
    fn line(&self) -> String;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status();
        let status = status.with_context(|| format!("cannot start `{}`", self.line()))?;
        ensure!(status.success(), "`{}` failed ({status})", self.line());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output();
        let output = output.with_context(|| format!("cannot start `{}`", self.line()))?;
        ensure!(
            output.status.success(),
            "`{}` failed ({}): {}",
            self.line(),
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn line(&self) -> String {
        shell_line([self.get_program()].into_iter().chain(self.get_args()))
    }
}

/// Quotes `words` so that a POSIX shell reads them back unchanged.
pub fn shell_line(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=,+@".contains(c);
    let quoted = words.into_iter().map(|word| {
        let word = word.as_ref().to_string_lossy();
        if !word.is_empty() && word.chars().all(is_plain) {
            word.into_owned()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    });
    quoted.collect::<Vec<_>>().join(" ")
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

pub fn progress(step: impl Display) {
    eprintln!("==> {step}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_quoted_words_back() -> Result<()> {
        let words = ["plain", "", "two words", "it's", "$HOME `id`", "a\nb"];
        let script = format!(r"printf '%s\0' {}", shell_line(words));
        let printed = Command::new("sh").args(["-c", &script]).read()?;
        assert_eq!(printed.split_terminator('\0').collect::<Vec<_>>(), words);
        Ok(())
    }
}

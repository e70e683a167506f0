//! Printing in the format that `-o` names. Listings are printed as they arrive.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use fairlead_api::{Verdict, printable};
use serde::Serialize;

use crate::table::Table;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Wide,
    Json,
    Yaml,
    /// Only for `flows`
    Html,
}

impl Format {
    pub fn check(self, command_draws: bool) -> Result<()> {
        ensure!(
            self != Self::Html || command_draws,
            "only `flows` takes -o html"
        );
        Ok(())
    }
}

/// Runs a command that prints to standard output.
pub fn print(
    format: Format,
    command: impl FnOnce(&mut Output) -> Result<ExitCode>,
) -> Result<ExitCode> {
    let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let mut stdout = BufWriter::new(io::stdout().lock());
    let mut out = Output::new(format, &mut stdout);
    out.palette.is_on = io::stdout().is_terminal() && !is_plain;
    let mut code = ExitCode::SUCCESS;
    match command(&mut out)
        .map(|it| code = it)
        .and_then(|()| out.flush())
    {
        Err(error) if !is_closed_pipe(&error) => Err(error),
        _ => Ok(code),
    }
}

/// The reader, such as `head`, has seen enough.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<io::Error>();
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// For output that comes before an exit status, which a closed pipe must not turn into success.
pub fn ignore_closed_pipe(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| {
        if is_closed_pipe(&error) {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// Prints a command's error, if it had one.
pub fn exit_code(outcome: Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        format!("error: {error:#}").lines().for_each(note);
        ExitCode::FAILURE
    })
}

/// A line for people, on standard error.
pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

/// What a listing shows as a table.
pub trait Rows {
    fn header(wide: bool) -> Vec<&'static str>;
    fn rows(&self, wide: bool) -> Vec<Vec<String>>;
}

#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
}

#[derive(Clone, Copy, Default)]
pub struct Palette {
    pub is_on: bool,
}

impl Palette {
    pub fn paint(self, colour: Colour, word: &str, width: usize) -> String {
        match self.is_on {
            true => format!("\x1b[{}m{word:width$}\x1b[0m", colour as u8),
            false => format!("{word:width$}"),
        }
    }

    pub fn verdict(self, verdict: Verdict, width: usize) -> String {
        let colour = match verdict {
            Verdict::Forward => Colour::Green,
            Verdict::Reject | Verdict::Unknown => Colour::Yellow,
            Verdict::Drop => Colour::Red,
        };
        self.paint(colour, verdict.label(), width)
    }
}

pub struct Output<'a> {
    pub palette: Palette,
    pub format: Format,
    out: &'a mut dyn Write,
}

impl<'a> Output<'a> {
    pub fn new(format: Format, out: &'a mut dyn Write) -> Self {
        Self {
            palette: Palette::default(),
            format,
            out,
        }
    }

    pub fn is_text(&self) -> bool {
        matches!(self.format, Format::Table | Format::Wide)
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }

    /// Prints text that is already in its format.
    pub fn text(&mut self, text: &str) -> Result<()> {
        Ok(self.out.write_all(text.as_bytes())?)
    }

    /// A closing sentence. It goes to standard error where it would spoil JSON or YAML.
    pub fn summary(&mut self, sentence: &str) -> Result<()> {
        if self.is_text() {
            return self.text(&(printable(sentence) + "\n"));
        }
        self.flush().map(|()| note(sentence))
    }

    /// Prints one value. `as_text` is told whether to be wide.
    pub fn one(
        &mut self,
        value: &impl Serialize,
        as_text: impl FnOnce(&mut dyn Write, bool) -> io::Result<()>,
    ) -> Result<()> {
        match self.format {
            Format::Table | Format::Wide | Format::Html => {
                as_text(self.out, self.format == Format::Wide)?
            }
            Format::Json => writeln!(self.out, "{}", serde_json::to_string_pretty(value)?)?,
            Format::Yaml => write!(self.out, "{}", serde_saphyr::to_string(value)?)?,
        }
        Ok(())
    }

    /// Prints one value of an endless stream, at once: as a line of JSON or a YAML document.
    pub fn record(
        &mut self,
        value: &impl Serialize,
        as_text: impl FnOnce(&mut dyn Write, bool) -> io::Result<()>,
    ) -> Result<()> {
        match self.format {
            Format::Json => writeln!(self.out, "{}", serde_json::to_string(value)?)?,
            Format::Yaml => write!(self.out, "---\n{}", serde_saphyr::to_string(value)?)?,
            Format::Table | Format::Wide | Format::Html => self.one(value, as_text)?,
        }
        Ok(self.out.flush()?)
    }

    /// Prints a table or an array. After an error the JSON is left open, so that no reader takes
    /// it for the whole.
    pub fn list<T: Serialize + Rows>(
        &mut self,
        items: impl Iterator<Item = Result<T>>,
    ) -> Result<()> {
        let mut empty = true;
        match self.format {
            Format::Table | Format::Wide | Format::Html => {
                let wide = self.format == Format::Wide;
                let mut table = Table::new(self.out, &T::header(wide));
                for item in items {
                    item?
                        .rows(wide)
                        .into_iter()
                        .try_for_each(|row| table.row(row))?;
                }
                table.finish()?;
            }
            Format::Json => {
                for item in items {
                    let text = serde_json::to_string_pretty(&item?)?.replace('\n', "\n  ");
                    write!(self.out, "{}\n  {text}", if empty { '[' } else { ',' })?;
                    empty = false;
                }
                writeln!(self.out, "{}", if empty { "[]" } else { "\n]" })?;
            }
            Format::Yaml => {
                for item in items {
                    write!(self.out, "{}", serde_saphyr::to_string(&vec![item?])?)?;
                    empty = false;
                }
                if empty {
                    writeln!(self.out, "[]")?;
                }
            }
        }
        Ok(())
    }
}

/// What a command prints, for tests.
pub fn printed(format: Format, print: impl FnOnce(&mut Output) -> Result<()>) -> Result<String> {
    let mut text = Vec::new();
    print(&mut Output::new(format, &mut text))?;
    Ok(String::from_utf8(text)?)
}

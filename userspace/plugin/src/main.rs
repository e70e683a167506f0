use std::process::ExitCode;

use clap::Parser;
use kubectl_fairlead::{Arguments, run};

fn main() -> ExitCode {
    fairlead_commands::output::exit_code(run(Arguments::parse()))
}

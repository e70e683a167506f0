//! What the Rust toolchain needs beyond `cargo` and `rustc`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::apt::Package;
use super::{conda, fill_once};
use crate::cargo::cargo;
use crate::paths;
use crate::process::{Run, progress};

const LINKER_VERSION: &str = "0.13.0";
/// The linker reads rustc's bitcode, so its LLVM may not be older than rustc's.
const LLVM_FEATURE: &str = "llvm-22";
const LLVM_PREFIX: &str = "/usr/lib/llvm-22";
const LLVM_PACKAGES: &[Package] = &[
    Package::with_file("llvm-22-dev", "/usr/lib/llvm-22/lib/libLLVMCore.a"),
    Package::with_file("libpolly-22-dev", "/usr/lib/llvm-22/lib/libPolly.a"),
    Package::with_file("libzstd-dev", "/usr/include/zstd.h"),
];

fn has_linker() -> bool {
    // Running it also shows that its LLVM library is still there.
    paths::find_program("bpf-linker")
        .is_some_and(|linker| Command::new(linker).arg("--version").read().is_ok())
}

pub fn linker_packages() -> &'static [Package] {
    if has_linker() || env::var_os("LLVM_PREFIX").is_some() {
        &[]
    } else {
        LLVM_PACKAGES
    }
}

pub fn ensure_linker() -> Result<()> {
    if has_linker() {
        return Ok(());
    }
    progress("Building bpf-linker, which takes a minute or two");
    let llvm = PathBuf::from(env::var_os("LLVM_PREFIX").unwrap_or_else(|| LLVM_PREFIX.into()));
    let mut path = llvm.join("bin:").into_os_string();
    path.push(paths::search_path());
    cargo()
        .env("LLVM_PREFIX", &llvm)
        .env("PATH", path)
        .args(["install", "bpf-linker", "--version", LINKER_VERSION])
        .args(["--locked", "--force", "--no-default-features"])
        .args(["--features", LLVM_FEATURE])
        .run()
}

/// The BPF target has no prebuilt `core`, so it is compiled from `rust-src`.
pub fn ensure_sources() -> Result<()> {
    const TREE: &str = "lib/rustlib/src/rust";
    let sysroot = rustc().args(["--print", "sysroot"]).read()?;
    let sources = Path::new(sysroot.trim()).join(TREE);
    let is_present = || sources.join("library/Cargo.lock").exists();
    if is_present() {
        return Ok(());
    }
    progress("Installing rust-src");
    if rustup_add("rust-src").read().is_ok() && is_present() {
        return Ok(());
    }
    progress("rustup cannot install it; trying conda-forge");

    let version = rustc().arg("--version").read()?;
    let version = version.split(' ').nth(1).context("rustc gave no version")?;
    let download = paths::tools().join(format!("rust-src-{version}"));
    fill_once(&download, |prefix| {
        let package = format!("rust-src={version}");
        conda::create(prefix, &[&package], "run `rustup component add rust-src`")
    })?;
    let tree = download.join(TREE);
    let copied = paths::remove_directory(&sources).and_then(|()| {
        fill_once(&sources, |partial| {
            Command::new("cp").arg("-R").args([&tree, partial]).run()
        })
    });
    copied.with_context(|| {
        let (tree, sources) = (tree.display(), sources.display());
        format!(
            "cannot add rust-src to the toolchain. Run this, then try again:\n\n    \
             sudo mkdir -p {sources} && sudo cp -RT {tree} {sources}\n\ncause"
        )
    })?;
    paths::remove_directory(&download)
}

pub fn ensure_linters() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if cargo().args([subcommand, "--version"]).read().is_err() {
            progress(format_args!("Installing {component}"));
            rustup_add(component).run().with_context(|| {
                format!("{component} is missing; install it from where your Rust came from")
            })?;
        }
    }
    Ok(())
}

fn rustc() -> Command {
    Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()))
}

fn rustup_add(component: &str) -> Command {
    let mut rustup = Command::new("rustup");
    rustup.args(["component", "add", component]);
    rustup
}

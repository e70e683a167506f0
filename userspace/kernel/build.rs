//! Builds the BPF objects that this crate embeds.

use std::env;
use std::error::Error;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use miniz_oxide::deflate::compress_to_vec;
use object::LittleEndian;
use object::elf::{FileHeader64, SHT_NOBITS};
use object::read::elf::{FileHeader, SectionHeader};

const OBJECTS: &[&str] = &["programs", "bench_floor"];

const REMEDY: &str = "\
Fairlead's eBPF programs need bpf-linker and the Rust sources. In a checkout, `cargo xtask build` \
installs both. By hand:
  rustup component add rust-src
  apt-get install llvm-22-dev libpolly-22-dev libzstd-dev
  PATH=/usr/lib/llvm-22/bin:$PATH LLVM_PREFIX=/usr/lib/llvm-22 \\
    cargo install bpf-linker --version 0.13.0 --locked --no-default-features --features llvm-22";

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            for line in message.lines() {
                println!("cargo::error={line}");
            }
            ExitCode::FAILURE
        }
    }
}

fn variable(name: &str) -> Result<PathBuf, String> {
    env::var_os(name)
        .map(PathBuf::from)
        .ok_or(format!("{name} is not set: build with cargo"))
}

fn build() -> Result<(), String> {
    let ebpf = variable("CARGO_MANIFEST_DIR")?.join("../../ebpf");
    let out = variable("OUT_DIR")?;
    println!("cargo::rerun-if-changed={}", ebpf.display());
    check_toolchain()?;

    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. All profiles share one BPF build, in a
    // directory of its own because the outer cargo holds the lock on its one.
    let target = out.ancestors().nth(4).unwrap_or(&out).join("bpf");
    let mut cargo = Command::new(variable("CARGO")?);
    cargo
        .current_dir(ebpf.join("programs"))
        .args(["build", "--release", "--locked", "--target-dir"])
        .arg(&target)
        .env("RUSTC_BOOTSTRAP", "1")
        .stdout(Stdio::null());
    // With the outer build's settings, the verifier may refuse the programs.
    let outer = [
        "RUSTFLAGS",
        "WORKSPACE_WRAPPER",
        "CARGO_BUILD_TARGET",
        "CARGO_PROFILE_",
    ];
    for (name, _) in env::vars_os() {
        if outer.iter().any(|it| name.to_string_lossy().contains(it)) {
            cargo.env_remove(name);
        }
    }
    let status = cargo
        .status()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err("the eBPF programs did not build: see the output below".into());
    }
    for object in OBJECTS {
        let built = target.join("bpfel-unknown-none/release").join(object);
        embed(&built, &out.join(object))
            .map_err(|error| format!("cannot copy {}: {error}", built.display()))?;
    }
    Ok(())
}

fn embed(built: &Path, copy: &Path) -> Result<(), Box<dyn Error>> {
    let object = slimmed(&std::fs::read(built)?)?;
    Ok(std::fs::write(copy, compress_to_vec(&object, 6))?)
}

/// Cuts the line table off `.BTF.ext`. aya keeps room for the whole table with every function,
/// which would cost the agent some 150 MB.
fn without_lines(section: &[u8]) -> Result<Vec<u8>, Box<dyn Error>> {
    /// In `struct btf_ext_header`, the places and lengths of the tables after the functions'.
    const LATER_TABLES: Range<usize> = 16..32;
    let header = section.get(..LATER_TABLES.end).ok_or("a short .BTF.ext")?;
    let word = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]) as usize;
    let (functions_end, relocations) = (word(1) + word(2) + word(3), word(7));
    if relocations != 0 {
        return Err("the programs read kernel structures, which the loader does not expect".into());
    }
    let mut kept = section[..functions_end].to_vec();
    kept[LATER_TABLES].fill(0);
    Ok(kept)
}

/// Empties what the kernel has no use for, which is most of an object. Every section keeps its
/// index, so symbols and relocations stay valid. The object under `target/bpf` keeps its lines,
/// for reading a verifier's log.
fn slimmed(object: &[u8]) -> Result<Vec<u8>, Box<dyn Error>> {
    const ORDER: LittleEndian = LittleEndian;
    let mut file = *FileHeader64::<LittleEndian>::parse(object)?;
    let sections = file.sections(ORDER, object)?;
    let mut headers: Vec<_> = sections.iter().copied().collect();
    let mut bytes = vec![0; size_of_val(&file)];
    // The first header stands for no section, and `.bss` has a size but no bytes.
    for header in (headers.iter_mut().skip(1)).filter(|it| it.sh_type(ORDER) != SHT_NOBITS) {
        let name = sections.section_name(ORDER, header)?;
        let data = header.data(ORDER, object)?;
        let subject = name.strip_prefix(b".rel").unwrap_or(name);
        let kept = match name {
            b".BTF.ext" => without_lines(data)?,
            _ if subject.starts_with(b".debug_") || subject == b".BTF.ext" => Vec::new(),
            _ => data.to_vec(),
        };
        header.sh_offset.set(ORDER, bytes.len() as u64);
        header.sh_size.set(ORDER, kept.len() as u64);
        bytes.extend(kept);
        bytes.resize(bytes.len().next_multiple_of(8), 0);
    }
    file.e_shoff.set(ORDER, bytes.len() as u64);
    bytes.extend(object::bytes_of_slice(&headers));
    bytes[..size_of_val(&file)].copy_from_slice(object::bytes_of(&file));
    Ok(bytes)
}

fn check_toolchain() -> Result<(), String> {
    let sysroot = Command::new(variable("RUSTC")?)
        .args(["--print", "sysroot"])
        .output()
        .map_err(|error| format!("cannot run rustc: {error}"))?;
    let sysroot = String::from_utf8_lossy(&sysroot.stdout);
    if !Path::new(sysroot.trim())
        .join("lib/rustlib/src/rust/library/core")
        .exists()
    {
        return Err(format!("rust-src is not installed.\n{REMEDY}"));
    }
    if Command::new("bpf-linker")
        .arg("--version")
        .output()
        .is_err()
    {
        return Err(format!("bpf-linker is not on PATH.\n{REMEDY}"));
    }
    Ok(())
}

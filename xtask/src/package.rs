//! What users download: the container image and the tarball.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cargo::{self, BINARIES, LAB, Profile};
use crate::image::{self, Image};
use crate::paths;
use crate::process::{Run, progress};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The chart's default `image.repository`.
pub const REPOSITORY: &str = "localhost/fairlead";
const MAX_IMAGE_BYTES: u64 = 30_000_000;
pub(crate) const LICENCES: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "ebpf/LICENSE-GPL2"];

/// Fairlead's image, from the binaries in `directory`.
pub fn product_image(directory: &Path) -> Result<Image> {
    let image = Image::new(&["fairlead"])?;
    for name in BINARIES {
        image.add_program(&directory.join(name), name)?;
    }
    for licence in LICENCES {
        let copy = Path::new("/usr/share/doc/fairlead").join(file_name(licence));
        image.add_file(&paths::checkout().join(licence), &copy)?;
    }
    Ok(image)
}

/// Packs the release binaries as the image `name`.
pub fn image(name: Option<&str>) -> Result<PathBuf> {
    let name = name.map_or_else(|| format!("{REPOSITORY}:{VERSION}"), str::to_owned);
    let archive = output(&format!("{}.oci.tar", stem()))?;
    let size = product_image(&Profile::Release.directory())?.write(&[&name], &archive)?;
    ensure!(
        size < MAX_IMAGE_BYTES,
        "the image unpacks to {size} bytes; the limit is {MAX_IMAGE_BYTES}"
    );
    let megabytes = size as f64 / 1e6;
    progress(format_args!("Packed {name}, {megabytes:.1} MB unpacked"));
    Ok(archive)
}

/// Packs the release binaries as a tarball, and writes its checksum beside it.
pub fn tarball() -> Result<PathBuf> {
    let staging = tempfile::tempdir()?;
    let contents = staging.path().join(stem());
    fs::create_dir(&contents)?;
    for name in BINARIES {
        fs::copy(Profile::Release.directory().join(name), contents.join(name))?;
    }
    for licence in LICENCES {
        fs::copy(
            paths::checkout().join(licence),
            contents.join(file_name(licence)),
        )?;
    }
    let name = format!("{}.tar.gz", stem());
    let archive = output(&name)?;
    image::tar(staging.path(), &archive)?.arg("--gzip").run()?;
    let checksum = format!("{}  {name}\n", image::sha256(&archive)?);
    fs::write(output(&format!("{name}.sha256"))?, checksum)?;
    Ok(archive)
}

/// Runs the demo outside the checkout: with the binaries of `tarball`, then with those that
/// `cargo install` makes of the last commit.
pub fn verify(tarball: &Path) -> Result<()> {
    let outside = tempfile::tempdir()?;
    let outside = outside.path();
    progress("Running the demo with the tarball's binaries");
    let mut unpack = Command::new("tar");
    unpack.arg("-xf").arg(tarball).current_dir(outside).run()?;
    demo_with(&outside.join(stem()))?;

    progress("Running the demo with the binaries of `cargo install`");
    cargo::cargo()
        .current_dir(outside)
        .args(["install", "--locked", "--root", "installed", "--git"])
        .arg(format!("file://{}", paths::checkout().display()))
        // In the checkout's target directory, cargo would take stale crates for the commit's.
        .args(["--target-dir", "target"])
        .args(BINARIES)
        .run()?;
    demo_with(&outside.join("installed/bin"))
}

fn demo_with(directory: &Path) -> Result<()> {
    Command::new(Profile::Debug.directory().join(LAB))
        .arg("demo")
        .current_dir(directory)
        .env("FAIRLEAD_BIN_DIR", directory)
        .env("PATH", paths::search_path())
        .run()
}

fn stem() -> String {
    format!("fairlead-{VERSION}-linux-{}", image::architecture())
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn output(name: &str) -> Result<PathBuf> {
    let directory = paths::target().join("dist");
    fs::create_dir_all(&directory)?;
    Ok(directory.join(name))
}

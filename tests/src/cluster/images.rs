//! The images that every node of a cluster has. Nothing can be pulled in a lab.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xtask::image::Image;
use xtask::package::{REPOSITORY, VERSION, product_image};

use crate::programs;

/// `busybox`, which sleeps unless told otherwise. It is the pods' sandbox image too.
pub const TOOLBOX_IMAGE: &str = "localhost/toolbox:1";
pub const COREDNS_IMAGE: &str = "localhost/coredns:1";
/// A second tag of Fairlead's image, to upgrade to.
pub const NEXT_TAG: &str = "next";

/// Writes the archives into `directory`.
pub(super) fn write(directory: &Path) -> Result<Vec<PathBuf>> {
    let toolbox = Image::new(&["busybox", "sleep", "86400"])?;
    toolbox.add_program(&xtask::paths::busybox(), "busybox")?;
    let coredns = Image::new(&["coredns"])?;
    coredns.add_program(&programs::tool("coredns"), "coredns")?;
    let agent = programs::product("fairlead");
    let product = product_image(agent.parent().context("a program has a directory")?)?;
    let tags = [VERSION, NEXT_TAG].map(|tag| format!("{REPOSITORY}:{tag}"));

    let images = [
        ("toolbox.tar", toolbox, &[TOOLBOX_IMAGE][..]),
        ("coredns.tar", coredns, &[COREDNS_IMAGE]),
        ("fairlead.tar", product, &[&tags[0], &tags[1]]),
    ];
    let write = |(file, image, names): (&str, Image, &[&str])| {
        let archive = directory.join(file);
        image.write(names, &archive).map(|_size| archive)
    };
    images.into_iter().map(write).collect()
}

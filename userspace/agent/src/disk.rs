//! Lists files, and reads one only when it is completely written.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::libc;

pub const MAX_FILE_BYTES: u64 = 64 << 20;
const EXTENSIONS: [&str; 4] = ["yaml", "yml", "json", "kyaml"];

/// Differs whenever a file's content may. None for a file that cannot be reached.
pub type Version = Option<Stamp>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    inode: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

pub fn version(metadata: io::Result<Metadata>) -> Version {
    metadata.ok().map(|file| Stamp {
        inode: (file.dev(), file.ino()),
        size: file.size(),
        changed: (file.ctime(), file.ctime_nsec()),
    })
}

/// The file itself, or a directory's manifests. Hidden names are editors' and the kubelet's.
pub fn list(path: &Path) -> io::Result<BTreeMap<PathBuf, Version>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_dir() {
        return Ok([(path.to_owned(), version(Ok(metadata)))].into());
    }
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let path = entry.path();
        let extension = path.extension().unwrap_or_default();
        if EXTENSIONS
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known))
            && !entry.file_name().as_encoded_bytes().starts_with(b".")
        {
            let metadata = fs::metadata(&path);
            if !metadata.as_ref().is_ok_and(Metadata::is_dir) {
                files.insert(path, version(metadata));
            }
        }
    }
    Ok(files)
}

/// The content of that version of the file, or None if it is being written or has been since.
pub fn read_whole(path: &Path, expected: Version) -> io::Result<Option<Vec<u8>>> {
    if is_being_written(path) {
        return Ok(None);
    }
    let bytes = read(path, MAX_FILE_BYTES)?;
    Ok((version(fs::metadata(path)) == expected).then_some(bytes))
}

/// The content of a regular file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.size() > limit {
        return Err(io::Error::other(format!(
            "it is larger than {} MiB",
            limit >> 20
        )));
    }
    let mut bytes = Vec::with_capacity(metadata.size() as usize);
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn open(path: &Path) -> io::Result<File> {
    // Opening a FIFO would otherwise wait for a writer.
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
}

/// Whether any process has the file open for writing, which is when the kernel refuses a read
/// lease. False where there are no leases, as for another user's file without `CAP_LEASE`.
#[allow(unsafe_code)]
pub fn is_being_written(path: &Path) -> bool {
    let Ok(file) = open(path) else { return false };
    const F_SETSIG: libc::c_int = 10;
    let control = |command, argument: libc::c_int| {
        // SAFETY: the descriptor is open, and these commands take an integer and touch no memory.
        Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) })
    };
    // A writer that comes while the lease is held raises a signal. SIGIO, the default, is fatal.
    let leased = control(F_SETSIG, libc::SIGURG)
        .and_then(|_| control(libc::F_SETLEASE, libc::F_RDLCK))
        .and_then(|_| control(libc::F_SETLEASE, libc::F_UNLCK));
    // NFS gives the same answer whenever it holds no delegation.
    let on_nfs = || {
        use nix::sys::statfs::{NFS_SUPER_MAGIC, fstatfs};
        fstatfs(&file).is_ok_and(|system| system.filesystem_type() == NFS_SUPER_MAGIC)
    };
    leased == Err(Errno::EAGAIN) && !on_nfs()
}

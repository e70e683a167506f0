//! The system call itself, and the commands for any kind of object.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Clone, Copy)]
pub enum Command {
    CreateMap = 0,
    Lookup = 1,
    Update = 2,
    Delete = 3,
    LoadProgram = 5,
    Pin = 6,
    Get = 7,
    TestRun = 10,
    MapWithId = 14,
    Info = 15,
    LookupBatch = 24,
    UpdateBatch = 26,
    LinkCreate = 28,
    LinkUpdate = 29,
    LinkDetach = 34,
}

/// # Safety
/// `attributes` must be the command's layout, and each address in it must be valid for all that
/// the kernel reads or writes there.
pub unsafe fn bpf<T>(command: Command, attributes: &mut T) -> io::Result<i32> {
    let attributes = std::ptr::from_mut(attributes);
    // SAFETY: the caller's promise.
    match unsafe { libc::syscall(libc::SYS_bpf, command as i32, attributes, size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

pub fn address<T>(data: &[T]) -> u64 {
    data.as_ptr().expose_provenance() as u64
}

pub fn address_mut<T>(data: &mut [T]) -> u64 {
    data.as_mut_ptr().expose_provenance() as u64
}

pub fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd() as u32
}

#[repr(C)]
struct PathAttributes {
    path: u64,
    fd: u32,
    flags: u32,
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attributes = PathAttributes {
        path: address(path.as_bytes_with_nul()),
        fd: 0,
        flags: 0,
    };
    // SAFETY: the path outlives the call, which returns a descriptor that nothing else owns.
    unsafe { bpf(Command::Get, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attributes = PathAttributes {
        path: address(path.as_bytes_with_nul()),
        fd: number(object),
        flags: 0,
    };
    // SAFETY: the path outlives the call.
    unsafe { bpf(Command::Pin, &mut attributes) }.map(drop)
}

/// The first words of an object's `bpf_*_info`. No kind of object has an address among them.
pub fn info(fd: BorrowedFd<'_>) -> io::Result<[u32; 6]> {
    #[repr(C)]
    struct Attributes {
        fd: u32,
        length: u32,
        info: u64,
    }
    let mut words = [0; 6];
    let mut attributes = Attributes {
        fd: number(fd),
        length: size_of_val(&words) as u32,
        info: address_mut(&mut words),
    };
    // SAFETY: the kernel writes at most `length` bytes, and follows no address in zeroed words.
    unsafe { bpf(Command::Info, &mut attributes) }?;
    Ok(words)
}

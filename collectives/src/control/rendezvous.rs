//! How ranks find the coordinator: rank 0 writes its address and the job's token to a file that only its user can read.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};

use super::process::Process;
use super::wire::{self, ClientMessage, MAX_HANDSHAKE_BYTES, ServerMessage, Token};
use crate::{Error, Placement, Result};

const FOLDER: &str = "PRIMUS_RT_RENDEZVOUS_DIR";
const INTERFACE: &str = "PRIMUS_RT_INTERFACE";
const MAX_FILE_BYTES: u64 = 1 << 16;
const CONNECT: Duration = Duration::from_secs(1);
/// How long either side waits for the other's first message.
pub(super) const HANDSHAKE: Duration = Duration::from_secs(10);
/// How long a rank looks for the coordinator before it logs what it is waiting for.
const WARN_AFTER: Duration = Duration::from_secs(60);

/// The contents of the rendezvous file.
#[derive(Serialize, Deserialize)]
struct ContactInfo {
    /// Names or addresses of rank 0's host, to try in order.
    hosts: Vec<String>,
    port: u16,
    token: Token,
}

/// Rank 0's listening socket and its rendezvous file. Both are removed once every rank has connected.
pub(super) struct Listener {
    pub socket: TcpListener,
    pub token: Token,
    pub file: TempPath,
}

/// The settings by which one rank finds its job's coordinator.
pub(super) struct Rendezvous {
    pub placement: Placement,
    pub timeout: Duration,
    /// The file goes into the nearest of this folder and its parents that exists, so a refused job creates nothing.
    folder: PathBuf,
}

impl Rendezvous {
    pub fn new(placement: Placement, shared: &Path, timeout: Duration) -> Self {
        let default = || if placement.one_host { env::temp_dir() } else { shared.to_owned() };
        let folder = env::var_os(FOLDER).filter(|folder| !folder.is_empty()).map_or_else(default, PathBuf::from);
        Self { folder: path::absolute(&folder).unwrap_or(folder), placement, timeout }
    }

    fn file_in(&self, folder: &Path) -> PathBuf {
        folder.join(format!(".primus-rt-{:032x}", self.placement.key))
    }

    /// On rank 0: opens the coordinator's port and writes the file, which lasts as long as the listener.
    pub fn publish(&self) -> Result<Listener> {
        let failed = |error: io::Error| Error::Transport(format!("the control channel cannot listen: {error}"));
        let (addresses, hosts) = self.addresses()?;
        let socket = TcpListener::bind(&addresses[..]).map_err(failed)?;
        let mut contact =
            ContactInfo { hosts, port: socket.local_addr().map_err(failed)?.port(), token: Token::default() };
        getrandom::fill(&mut contact.token).map_err(|error| failed(error.into()))?;
        let folder = self.folder.ancestors().find(|folder| folder.is_dir()).unwrap_or(&self.folder);
        let path = self.file_in(folder);
        let write = || {
            let mut file = NamedTempFile::new_in(folder)?;
            file.write_all(&rmp_serde::to_vec(&contact).map_err(io::Error::other)?)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            TempPath::try_from_path(&path)
        };
        let file = write().map_err(|error| {
            Error::Refused(format!(
                "{}: the file by which the ranks meet cannot be written: {error}; \
                 set {FOLDER} to a writable folder that every host shares",
                path.display()
            ))
        })?;
        Ok(Listener { socket, token: contact.token, file })
    }

    /// The addresses that the coordinator may bind, and the host names that peers may connect to.
    fn addresses(&self) -> Result<(Vec<SocketAddr>, Vec<String>)> {
        if self.placement.one_host {
            return Ok((vec![(Ipv4Addr::LOCALHOST, 0).into()], vec![Ipv4Addr::LOCALHOST.to_string()]));
        }
        let mut interfaces = if_addrs::get_if_addrs()
            .map_err(|error| Error::Transport(format!("this host's addresses cannot be listed: {error}")))?;
        if let Some(name) = env::var(INTERFACE).ok().filter(|name| !name.is_empty()) {
            let Some(chosen) = interfaces.iter().find(|interface| interface.name == name) else {
                let mut names: Vec<&str> = interfaces.iter().map(|interface| &*interface.name).collect();
                names.sort_unstable();
                names.dedup();
                let names = names.join(", ");
                return Err(Error::Refused(format!("{INTERFACE} = {name:?}: it has no address; use one of {names}")));
            };
            return Ok((vec![(chosen.ip(), 0).into()], vec![chosen.ip().to_string()]));
        }
        interfaces.sort_by_key(if_addrs::Interface::is_loopback);
        let own = interfaces.iter().map(|interface| interface.ip().to_string());
        let hosts = env::var("MASTER_ADDR").into_iter().chain(own).collect();
        Ok((vec![(Ipv6Addr::UNSPECIFIED, 0).into(), (Ipv4Addr::UNSPECIFIED, 0).into()], hosts))
    }

    /// Waits for a coordinator that accepts this rank, and returns the connection and the coordinator's process. A
    /// stale file from an earlier job is read again until it leads to one.
    pub fn connect(&self) -> Result<(TcpStream, Process)> {
        let start = Instant::now();
        let mut warned = false;
        loop {
            let mut obstacle = format!(
                "its file is not in {} or a parent; set {FOLDER} to a folder that every host shares",
                self.folder.display()
            );
            for contact in self.folder.ancestors().filter_map(|folder| self.read(folder)) {
                match contact.connect(self.placement.rank) {
                    Some(coordinator) => return Ok(coordinator),
                    None => obstacle = contact.unanswered(),
                }
            }
            let waited = start.elapsed();
            if waited > self.timeout {
                return Err(Error::Transport(format!("rank 0 was not found in {} s: {obstacle}", waited.as_secs())));
            }
            if waited > WARN_AFTER && !std::mem::replace(&mut warned, true) {
                tracing::warn!("rank {} is still looking for rank 0: {obstacle}", self.placement.rank);
            }
            thread::sleep((waited / 4).clamp(Duration::from_millis(5), Duration::from_millis(500)));
        }
    }

    fn read(&self, folder: &Path) -> Option<ContactInfo> {
        // Opening the folder makes an NFS client look again, where it would remember that the file was absent.
        let anyone_may_write = File::open(folder).and_then(|folder| folder.metadata()).ok()?.mode() & 0o1000 != 0;
        let path = self.file_in(folder);
        // SAFETY: it takes nothing and cannot fail.
        let user = unsafe { libc::geteuid() };
        if anyone_may_write && fs::symlink_metadata(&path).ok()?.uid() != user {
            return None;
        }
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        rmp_serde::from_slice(&bytes).ok()
    }
}

impl ContactInfo {
    fn connect(&self, rank: usize) -> Option<(TcpStream, Process)> {
        let addresses = self.hosts.iter().filter_map(|host| (&**host, self.port).to_socket_addrs().ok());
        addresses.flatten().find_map(|address| self.handshake(address, rank).ok())
    }

    fn handshake(&self, address: SocketAddr, rank: usize) -> io::Result<(TcpStream, Process)> {
        let stream = TcpStream::connect_timeout(&address, CONNECT)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(HANDSHAKE))?;
        wire::send(&stream, &ClientMessage::Hello { token: self.token, rank, process: Process::own() })?;
        let ServerMessage::Welcome(coordinator) = wire::receive(&stream, MAX_HANDSHAKE_BYTES)? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        stream.set_read_timeout(None)?;
        Ok((stream, coordinator))
    }

    fn unanswered(&self) -> String {
        format!(
            "nothing answers on port {} of {}; set {INTERFACE} to a network interface that joins the hosts",
            self.port,
            self.hosts.join(", ")
        )
    }
}

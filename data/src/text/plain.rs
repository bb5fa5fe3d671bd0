//! Plain text: the whole file is one document, with CRLF read as LF.

use std::io::Read;

use super::chunk::Sink;
use super::decoded::{Decoded, as_text, count_lines, unreadable};
use crate::Result;

/// The approximate size of the chunks in which text is passed on, so that lines may have any length.
const CHUNK_BYTES: u64 = 1 << 16;

pub(super) fn read(mut input: Decoded, sink: Sink) -> Result<()> {
    let mut bytes = Vec::new();
    let mut line = 1;
    loop {
        let read = (&mut input.reader).take(CHUNK_BYTES).read_to_end(&mut bytes);
        let at_end = read.map_err(|cause| unreadable(input.path, line, cause))? == 0;
        // The last character waits for the next chunk: it may be incomplete, or the CR of a CRLF.
        let last = bytes.iter().rposition(|&byte| byte & 0xc0 != 0x80).filter(|last| bytes.len() - last <= 4);
        let ready = last.filter(|&last| !at_end && bytes[last] != b'\n').unwrap_or(bytes.len());
        let text = as_text(&bytes[..ready], input.path, line)?.replace("\r\n", "\n");
        sink(input.chunk(&text, at_end, line))?;
        if at_end {
            return Ok(());
        }
        line += count_lines(&bytes[..ready]);
        bytes.drain(..ready);
    }
}

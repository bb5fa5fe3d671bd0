//! Finds the faults in a CSV file's quoting that the `csv` crate would silently read as other text.

use std::io::{self, Read};
use std::path::Path;

use super::chunk::Place;
use super::decoded::MAX_ROW_BYTES;
use crate::Error;

const UNCLOSED: &str = "a quote in this CSV row is never closed; mend it, or copy the file again";
const BACKSLASH: &str = "a quote is escaped with a backslash, as Spark does by default, but CSV doubles it; write the \
                         file with option(\"escape\", '\"'), or as Parquet";
const TOO_LONG: &str = "this CSV row has 256 MiB or more; check that its quotes are closed";

#[derive(Clone, Copy, PartialEq)]
enum State {
    FieldStart,
    Unquoted,
    Quoted,
    /// After a quote in a quoted field, which either ends the field or is the first of a pair.
    AfterQuote {
        follows_backslash: bool,
    },
}

/// A reader that passes CSV through unchanged, and fails at the first fault.
pub(super) struct QuoteCheck<R> {
    bytes: R,
    delimiter: u8,
    state: State,
    previous: u8,
    line: u64,
    /// The line on which the current row began.
    row_line: u64,
    row_bytes: u64,
    fault: Option<&'static str>,
}

impl<R> QuoteCheck<R> {
    pub fn new(bytes: R, delimiter: u8) -> Self {
        Self {
            bytes,
            delimiter,
            state: State::FieldStart,
            previous: 0,
            line: 1,
            row_line: 1,
            row_bytes: 0,
            fault: None,
        }
    }

    /// The refusal of the file at `path`, if a read has failed because of its quoting.
    pub fn fault(&self, path: &Path) -> Option<Error> {
        self.fault.map(|message| Place::Line(self.row_line).fault(path, message))
    }

    fn advance(&mut self, byte: u8) -> Result<(), &'static str> {
        self.line += u64::from(byte == b'\n');
        self.row_bytes += 1;
        self.state = match (self.state, byte) {
            (State::Quoted, b'"') => State::AfterQuote { follows_backslash: self.previous == b'\\' },
            (State::Quoted, _) | (State::FieldStart | State::AfterQuote { .. }, b'"') => State::Quoted,
            (_, b'\r' | b'\n') => {
                self.row_line = self.line;
                self.row_bytes = 0;
                State::FieldStart
            }
            _ if byte == self.delimiter => State::FieldStart,
            (State::AfterQuote { follows_backslash: true }, _) => return Err(BACKSLASH),
            _ => State::Unquoted,
        };
        self.previous = byte;
        if self.row_bytes < MAX_ROW_BYTES { Ok(()) } else { Err(TOO_LONG) }
    }
}

impl<R: Read> Read for QuoteCheck<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.bytes.read(buffer)?;
        self.fault = if read == 0 && self.state == State::Quoted {
            Some(UNCLOSED)
        } else {
            buffer[..read].iter().try_for_each(|&byte| self.advance(byte)).err()
        };
        self.fault.map_or(Ok(read), |message| Err(io::Error::other(message)))
    }
}

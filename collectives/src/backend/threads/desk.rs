//! What the post knows of one rank: the batch that it is in, and the letters that wait for it.

use std::collections::BTreeMap;

use crate::backend::Label;

#[derive(Default)]
pub(super) struct Desk {
    pub life: Life,
    /// Letters that the rank has not asked for yet, oldest first.
    pub inbox: Vec<Letter>,
    /// Whether it is still in `batch`.
    pub waits: bool,
    pub batch: Batch,
}

#[derive(Default)]
pub(super) struct Batch {
    pub label: Label,
    pub wanted: Vec<Wanted>,
    pub received: Vec<Vec<u8>>,
    /// If strict, the ranks that have yet to take its letters.
    pub readers: Vec<usize>,
    /// If strict, how many letters it sends to each of its peers, and how many it receives.
    pub links: BTreeMap<usize, [usize; 2]>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Life {
    #[default]
    Running,
    Succeeded,
    Failed,
    /// It needed a rank that had failed.
    Aborted,
}

pub(super) struct Letter {
    pub source: usize,
    pub label: Label,
    /// The link that the reader's batch must have to the source.
    pub mirror: Option<[usize; 2]>,
    pub bytes: Vec<u8>,
}

pub(super) struct Wanted {
    pub source: usize,
    pub length: usize,
    /// Its place in `received`.
    pub slot: usize,
}

impl Batch {
    pub fn new(label: Label, outgoing: &[(usize, Vec<u8>)], incoming: &[(usize, usize)], strict: bool) -> Self {
        let wanted =
            incoming.iter().zip(0..).map(|(&(source, length), slot)| Wanted { source, length, slot }).collect();
        let mut batch = Self { label, wanted, received: vec![Vec::new(); incoming.len()], ..Self::default() };
        if strict {
            batch.readers = outgoing.iter().map(|&(reader, _)| reader).collect();
            outgoing.iter().for_each(|&(reader, _)| batch.links.entry(reader).or_default()[0] += 1);
            incoming.iter().for_each(|&(source, _)| batch.links.entry(source).or_default()[1] += 1);
        }
        batch
    }

    pub fn sources(&self) -> impl Iterator<Item = usize> {
        self.wanted.iter().map(|wanted| wanted.source)
    }

    pub fn is_served(&self) -> bool {
        self.wanted.is_empty() && self.readers.is_empty()
    }

    /// Why `letter` is not what `reader`, in this batch, expects.
    pub fn mismatch(&self, reader: usize, length: usize, letter: &Letter) -> Option<String> {
        let (Letter { source, label, .. }, bytes) = (letter, letter.bytes.len());
        if (self.label, length) != (*label, bytes) {
            return Some(format!(
                "the ranks are in different collectives: rank {source} sent {bytes} bytes in {label}, \
                 and rank {reader} expects {length} in {}",
                self.label
            ));
        }
        let (own, expected) = self.links.get(source).zip(letter.mirror).filter(|(own, expected)| *own != expected)?;
        Some(format!(
            "batches do not mirror each other in {label}: rank {reader} has {own:?} sends and receives with \
             rank {source}, whose batch needs {expected:?}"
        ))
    }
}

impl Desk {
    pub fn has_failed(&self) -> bool {
        matches!(self.life, Life::Failed | Life::Aborted)
    }

    pub fn describe(&self, rank: usize) -> String {
        let Batch { label, readers, links, .. } = &self.batch;
        let sources: Vec<usize> = self.batch.sources().collect();
        let need = match (&readers[..], &sources[..]) {
            _ if self.life != Life::Running => return format!("rank {rank} has ended"),
            ([], []) => format!("for the batches of {:?} to end", links.keys()),
            (_, []) => format!("to send to {readers:?}"),
            ([], _) => format!("to receive from {sources:?}"),
            _ => format!("to send to {readers:?} and receive from {sources:?}"),
        };
        format!("rank {rank} waits in {label} {need}")
    }
}

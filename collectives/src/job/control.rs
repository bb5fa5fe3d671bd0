//! What a rank's own code tells the job beside its collectives: what it is doing, and that its part of a save is done.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Call, Error, Result, lock};

/// The most that a rank gives to one [`Control::confirm`], or gets from it.
pub(super) const MOST_PART_BYTES: usize = 64 << 20;

/// A rank's end of the control channel. Cheap to clone, and for any thread.
#[derive(Clone)]
pub struct Control {
    occupation: Arc<Mutex<Occupation>>,
    /// Taken when a confirmation fails, which wakes the ranks that wait for this one.
    tally: Arc<Mutex<Option<Tally>>>,
    /// It has given its part of a confirmation, and the rest is up to other ranks.
    awaits_others: Arc<AtomicBool>,
}

/// What the watchdog may expect of a rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Occupation {
    /// Libraries load their code and connect to peers, which takes long, but not for ever.
    #[default]
    WarmingUp,
    /// Work of any length.
    Busy(String),
    /// Taking steps, as quickly as the other ranks of this pipeline stage.
    Training { stage: usize },
    /// Waiting for the verdict.
    Done,
}

/// Carries bytes to another rank. A receiver that has gone is noticed when it is waited for.
pub(super) type Post = Box<dyn Fn(Vec<u8>) + Send>;

/// One rank's side of confirmations.
pub(super) enum Tally {
    /// `parts` come from ranks 1 and up.
    Lead {
        parts: Vec<Receiver<Vec<u8>>>,
        announce: Post,
    },
    Member {
        submit: Post,
        answers: Receiver<Vec<u8>>,
    },
}

impl Control {
    pub(super) fn new(tally: Tally) -> Self {
        let occupation = Arc::new(Mutex::new(Occupation::Busy("loading".into())));
        Self { occupation, tally: Arc::new(Mutex::new(Some(tally))), awaits_others: Arc::default() }
    }

    /// For a rank that has no peers.
    pub(crate) fn single() -> Self {
        Self::new(Tally::Lead { parts: Vec::new(), announce: Box::new(drop) })
    }

    /// For each of `size` ranks in this process. Dropping one wakes those that wait for it.
    pub(crate) fn for_threads(size: usize) -> Vec<Self> {
        let post = |senders: Vec<Sender<Vec<u8>>>| -> Post {
            Box::new(move |bytes| senders.iter().for_each(|sender| drop(sender.send(bytes.clone()))))
        };
        let (submits, parts): (Vec<_>, _) = (1..size).map(|_| mpsc::channel()).unzip();
        let (announcements, answers): (_, Vec<_>) = (1..size).map(|_| mpsc::channel()).unzip();
        let member = |(submit, answers)| Tally::Member { submit: post(vec![submit]), answers };
        let lead = Tally::Lead { parts, announce: post(announcements) };
        [lead].into_iter().chain(submits.into_iter().zip(answers).map(member)).map(Self::new).collect()
    }

    /// While the result lives, keeping the others waiting for the job's timeout is a failure. Until then the rank is
    /// loading, and may take any time. Its speed is compared with that of the ranks in the same pipeline `stage`.
    pub fn watch(&self, stage: usize) -> Phase {
        let mut phase = self.enter(Occupation::Training { stage });
        phase.afterwards = Occupation::Busy("finishing".into());
        phase
    }

    /// While the result lives, this rank may take any time. `doing` is a word for messages, such as "saving".
    pub fn busy(&self, doing: &str) -> Phase {
        self.enter(Occupation::Busy(doing.into()))
    }

    /// While the result lives, the job has some minutes beyond its timeout, as a first step needs.
    pub fn warm_up(&self) -> Phase {
        self.enter(Occupation::WarmingUp)
    }

    fn enter(&self, occupation: Occupation) -> Phase {
        let afterwards = mem::replace(&mut *lock(&self.occupation), occupation);
        Phase { occupation: self.occupation.clone(), afterwards }
    }

    pub(super) fn occupation(&self) -> Occupation {
        lock(&self.occupation).clone()
    }

    /// The confirmation that a busy rank waits in. As in a collective, it then holds nobody up, and excuses no delay.
    pub(super) fn waiting(&self) -> Option<Call> {
        let is_waiting = matches!(self.occupation(), Occupation::Busy(_)) && self.awaits_others.load(Relaxed);
        is_waiting.then(|| Call { number: 0, kind: "confirmation".into(), group: "world".into() })
    }

    /// Gives every rank's `part`, in rank order, to `decide` on rank 0, and returns its answer on every rank.
    ///
    /// It blocks, but is no collective, so a background thread may call it while the rank trains. All ranks make the
    /// same calls in the same order. If one ends first, the others get [`Error::Aborted`].
    pub fn confirm<P, R>(&self, part: &P, decide: impl FnOnce(Vec<P>) -> R) -> Result<R>
    where
        P: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        let mut slot = lock(&self.tally);
        let (tally, part) = (slot.take().ok_or(Error::Aborted)?, encode(part)?);
        let receive = |from: &Receiver<Vec<u8>>| {
            self.awaits_others.store(true, Relaxed);
            let bytes = from.recv().map_err(|_| Error::Aborted);
            self.awaits_others.store(false, Relaxed);
            bytes
        };
        let answer = match &tally {
            Tally::Lead { parts, announce } => {
                let parts = [Ok(part)].into_iter().chain(parts.iter().map(receive));
                let answer = decide(parts.map(|part| decode(&part?)).collect::<Result<_>>()?);
                announce(encode(&answer)?);
                answer
            }
            Tally::Member { submit, answers } => {
                submit(part);
                decode(&receive(answers)?)?
            }
        };
        *slot = Some(tally);
        Ok(answer)
    }
}

/// A stretch of a rank's work, which ends when this is dropped.
#[must_use = "the phase ends when this is dropped"]
pub struct Phase {
    occupation: Arc<Mutex<Occupation>>,
    afterwards: Occupation,
}

impl Drop for Phase {
    fn drop(&mut self) {
        mem::swap(&mut *lock(&self.occupation), &mut self.afterwards);
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let bytes = rmp_serde::to_vec_named(value).map_err(cannot_cross)?;
    match bytes.len() {
        ..=MOST_PART_BYTES => Ok(bytes),
        length => Err(cannot_cross(format!("its {length} bytes are over the limit of {MOST_PART_BYTES}"))),
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(cannot_cross)
}

fn cannot_cross(error: impl std::fmt::Display) -> Error {
    Error::Misuse(format!("a confirmation cannot cross ranks: {error}"))
}

//! A rank's handle to the control channel: it reports what the rank is doing, and confirms that its part of a save is
//! done.
//!
//! A *confirmation* is a gather to rank 0 and a broadcast of its answer, over the control channel: see
//! [`Control::confirm`].

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Call, Error, Result, lock};

/// The most bytes that a rank gives to one [`Control::confirm`], or gets from it.
pub(super) const MAX_PART_BYTES: usize = 64 << 20;

/// A rank's handle to the control channel. It is cheap to clone, and any thread may use it.
#[derive(Clone)]
pub struct Control {
    activity: Arc<Mutex<Activity>>,
    /// The channel of confirmations. It is dropped when one fails, which wakes the ranks that wait for this one.
    channel: Arc<Mutex<Option<ConfirmChannel>>>,
    /// Whether this rank has given its part of a confirmation, and waits for other ranks.
    awaits_others: Arc<AtomicBool>,
}

/// What a rank is doing, which decides how long the watchdog lets it take.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Activity {
    /// Warming up: libraries load their code and connect to peers, which takes long, but not for ever.
    #[default]
    WarmingUp,
    /// Work that may take any time, with a word for it such as "saving".
    Busy(String),
    /// Training. The rank's speed is compared with that of the other ranks of this pipeline stage.
    Training { stage: usize },
    /// The rank's work has returned, and it waits for the job's outcome.
    Done,
}

/// A function that sends bytes to another rank. A receiver that has gone is noticed when it is waited for.
pub(super) type SendBytes = Box<dyn Fn(Vec<u8>) + Send>;

/// One rank's queues for confirmations, in which every rank sends a part and rank 0 answers.
pub(super) enum ConfirmChannel {
    /// Rank 0 receives the `parts` of ranks 1 and up, and announces the answer.
    Rank0 {
        parts: Vec<Receiver<Vec<u8>>>,
        announce: SendBytes,
    },
    Member {
        submit: SendBytes,
        answers: Receiver<Vec<u8>>,
    },
}

impl Control {
    pub(super) fn new(channel: ConfirmChannel) -> Self {
        let activity = Arc::new(Mutex::new(Activity::Busy("loading".into())));
        Self { activity, channel: Arc::new(Mutex::new(Some(channel))), awaits_others: Arc::default() }
    }

    /// The handle of a rank that has no peers.
    pub(crate) fn single() -> Self {
        Self::new(ConfirmChannel::Rank0 { parts: Vec::new(), announce: Box::new(drop) })
    }

    /// A handle for each of `size` ranks in this process. Dropping one wakes the ranks that wait for it.
    pub(crate) fn for_threads(size: usize) -> Vec<Self> {
        let sender_of = |senders: Vec<Sender<Vec<u8>>>| -> SendBytes {
            Box::new(move |bytes| senders.iter().for_each(|sender| drop(sender.send(bytes.clone()))))
        };
        let (submits, parts): (Vec<_>, _) = (1..size).map(|_| mpsc::channel()).unzip();
        let (announcements, answers): (_, Vec<_>) = (1..size).map(|_| mpsc::channel()).unzip();
        let member = |(submit, answers)| ConfirmChannel::Member { submit: sender_of(vec![submit]), answers };
        let rank_0 = ConfirmChannel::Rank0 { parts, announce: sender_of(announcements) };
        [rank_0].into_iter().chain(submits.into_iter().zip(answers).map(member)).map(Self::new).collect()
    }

    /// Marks the rank as training while the result lives: it fails if it keeps others waiting for the job's timeout.
    ///
    /// Until then the rank is loading, and may take any time. Its speed is compared with that of the ranks in the
    /// same pipeline `stage`.
    pub fn watch(&self, stage: usize) -> Phase {
        let mut phase = self.enter(Activity::Training { stage });
        phase.afterwards = Activity::Busy("finishing".into());
        phase
    }

    /// Lets this rank take any time while the result lives. `doing` is a word for messages, such as "saving".
    pub fn busy(&self, doing: &str) -> Phase {
        self.enter(Activity::Busy(doing.into()))
    }

    /// Gives the job some minutes beyond its timeout while the result lives, as a first step needs.
    pub fn warm_up(&self) -> Phase {
        self.enter(Activity::WarmingUp)
    }

    fn enter(&self, activity: Activity) -> Phase {
        let afterwards = mem::replace(&mut *lock(&self.activity), activity);
        Phase { activity: self.activity.clone(), afterwards }
    }

    pub(super) fn activity(&self) -> Activity {
        lock(&self.activity).clone()
    }

    /// The confirmation that a busy rank is waiting in, if any. A rank that waits there does not suspend the timeout.
    pub(super) fn waiting(&self) -> Option<Call> {
        let is_waiting = matches!(self.activity(), Activity::Busy(_)) && self.awaits_others.load(Relaxed);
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
        let mut slot = lock(&self.channel);
        let channel = slot.take().ok_or(Error::Aborted)?;
        let part = encode(part)?;
        let receive = |from: &Receiver<Vec<u8>>| {
            self.awaits_others.store(true, Relaxed);
            let bytes = from.recv().map_err(|_| Error::Aborted);
            self.awaits_others.store(false, Relaxed);
            bytes
        };
        let answer = match &channel {
            ConfirmChannel::Rank0 { parts, announce } => {
                let parts = [Ok(part)].into_iter().chain(parts.iter().map(receive));
                let answer = decide(parts.map(|part| decode(&part?)).collect::<Result<_>>()?);
                announce(encode(&answer)?);
                answer
            }
            ConfirmChannel::Member { submit, answers } => {
                submit(part);
                decode(&receive(answers)?)?
            }
        };
        *slot = Some(channel);
        Ok(answer)
    }
}

/// A guard for one [`Activity`] of a rank, which ends when the guard is dropped.
#[must_use = "the phase ends when this is dropped"]
pub struct Phase {
    activity: Arc<Mutex<Activity>>,
    afterwards: Activity,
}

impl Drop for Phase {
    fn drop(&mut self) {
        mem::swap(&mut *lock(&self.activity), &mut self.afterwards);
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let bytes = rmp_serde::to_vec_named(value).map_err(cannot_cross)?;
    match bytes.len() {
        ..=MAX_PART_BYTES => Ok(bytes),
        length => Err(cannot_cross(format!("its {length} bytes are over the limit of {MAX_PART_BYTES}"))),
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(cannot_cross)
}

fn cannot_cross(error: impl std::fmt::Display) -> Error {
    Error::Misuse(format!("a confirmation cannot cross ranks: {error}"))
}

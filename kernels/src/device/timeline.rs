//! The timeline of a device's work, for profiles and traces.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

use crate::{Device, Error, Event, Gpu, Result, Stream, lock};

/// The trace's track for a GPU's kernels and library GEMMs.
const KERNELS: &str = "kernels";

/// The time span of one piece of work.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Interval {
    /// The row of the trace that shows the interval.
    pub track: &'static str,
    /// The work's name.
    pub name: String,
    /// The start, in milliseconds after the recording began.
    pub start_ms: f64,
    /// The end, in milliseconds after the recording began.
    pub end_ms: f64,
}

/// The time that all launches of one kernel took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    /// The kernel's name, or a library GEMM's name and shape.
    pub name: String,
    /// The number of launches.
    pub launches: usize,
    /// The launches' total time, in milliseconds.
    pub ms: f64,
}

impl KernelTime {
    /// Adds up the time of each GPU kernel in a [recording](Device::record), slowest first.
    pub fn totals(intervals: Vec<Interval>) -> Vec<Self> {
        let mut totals = BTreeMap::<String, (usize, f64)>::new();
        for interval in intervals.into_iter().filter(|interval| interval.track == KERNELS) {
            let (launches, ms) = totals.entry(interval.name).or_default();
            *launches += 1;
            *ms += interval.end_ms - interval.start_ms;
        }
        let mut times: Vec<_> = totals.into_iter().map(|(name, (launches, ms))| Self { name, launches, ms }).collect();
        times.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        times
    }
}

/// A device's spans, present while it records.
#[derive(Default)]
pub(crate) struct Timeline(Mutex<Option<Vec<Span>>>);

struct Span {
    track: &'static str,
    name: String,
    start: Mark,
    end: Mark,
}

/// A timestamp: the host's time, or an event in a GPU stream.
enum Mark {
    Host(Instant),
    Gpu(Event),
}

impl Mark {
    fn now(stream: Option<&Stream>) -> Result<Self> {
        stream.map_or_else(|| Ok(Self::Host(Instant::now())), |stream| stream.record_time().map(Self::Gpu))
    }

    fn milliseconds_since(&self, start: &Self) -> Result<f64> {
        match (self, start) {
            (Self::Host(end), Self::Host(start)) => Ok(end.duration_since(*start).as_secs_f64() * 1e3),
            (Self::Gpu(end), Self::Gpu(start)) => end.milliseconds_since(start),
            _ => unreachable!("a device has one kind of mark"),
        }
    }
}

impl Timeline {
    fn span<T, E: From<Error>>(
        &self,
        stream: Option<&Stream>,
        track: &'static str,
        name: impl FnOnce() -> String,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        if lock(&self.0).is_none() {
            return work();
        }
        let start = Mark::now(stream)?;
        let result = work()?;
        let span = Span { track, name: name(), start, end: Mark::now(stream)? };
        lock(&self.0).get_or_insert_default().push(span);
        Ok(result)
    }
}

impl Gpu {
    /// As [`Device::timed`], for work that is queued on `stream`.
    pub fn timed_on<T, E: From<Error>>(
        &self,
        stream: &Stream,
        track: &'static str,
        name: impl FnOnce() -> String,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.timeline().span(Some(stream), track, name, work)
    }

    pub(crate) fn timed(&self, name: impl FnOnce() -> String, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        self.timed_on(self.stream(), KERNELS, name, launch)
    }
}

impl Device {
    /// Runs `work`. During a [`record`](Self::record), it also notes when the device started and finished that work.
    pub fn timed<T, E: From<Error>>(
        &self,
        track: &'static str,
        name: impl FnOnce() -> String,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        match self.timeline() {
            Some(timeline) => timeline.span(self.as_gpu().map(Gpu::stream), track, name, work),
            None => work(),
        }
    }

    /// Does `work`, waits for the device, and lists each GPU kernel and all that was [`timed`](Self::timed).
    ///
    /// If `work` fails it waits for nothing, since a collective may then never end.
    pub fn record<T, E: From<Error>>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<(T, Vec<Interval>), E> {
        let Some(timeline) = self.timeline() else { return Ok((work()?, Vec::new())) };
        let stream = self.as_gpu().map(Gpu::stream);
        let origin = Mark::now(stream)?;
        *lock(&timeline.0) = Some(Vec::new());
        let result = work();
        let spans = lock(&timeline.0).take().unwrap_or_default();
        let result = result?;
        for span in &spans {
            if let (Some(stream), Mark::Gpu(end)) = (stream, &span.end) {
                stream.wait(end)?;
            }
        }
        self.synchronize()?;
        let interval = |Span { track, name, start, end }| {
            let start_ms = start.milliseconds_since(&origin)?;
            let end_ms = end.milliseconds_since(&origin)?;
            Ok(Interval { track, name, start_ms, end_ms })
        };
        Ok((result, spans.into_iter().map(interval).collect::<Result<_>>()?))
    }

    /// Does `work`, and adds up the time of each GPU kernel that it launches, slowest first.
    pub fn profile<E: From<Error>>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<Vec<KernelTime>, E> {
        Ok(KernelTime::totals(self.record(work)?.1))
    }

    fn timeline(&self) -> Option<&Timeline> {
        match self {
            Self::Cpu(cpu) => Some(&cpu.timeline),
            Self::Gpu(gpu) => Some(gpu.timeline()),
            Self::Meta(_) => None,
        }
    }
}

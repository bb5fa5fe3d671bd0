//! Finds stragglers: ranks that are always slow. A step takes equally long on all ranks, so a straggler waits least.

use std::collections::BTreeMap;
use std::time::Duration;

use super::handle::Activity;
use super::heartbeat::RankStatus;
use super::names::name_ranks;

/// The shortest window over which ranks are compared, and the number of slow windows in a row that is reported.
const WINDOW: Duration = Duration::from_secs(5);
const WINDOWS_IN_A_ROW: u32 = 4;
/// A rank is slow if its fraction of time outside collectives exceeds its pipeline stage's median by this much.
const MARGIN: f64 = 0.15;

#[derive(Default)]
pub(super) struct StragglerDetector {
    opened: Duration,
    /// Each rank's heartbeat when the window opened.
    before: Vec<RankStatus>,
    /// For how many windows in a row each rank has been slow.
    streaks: Vec<u32>,
}

impl StragglerDetector {
    /// A warning, when a rank has just proved slow. `statuses` are the latest of up to `size` ranks, in order.
    pub fn check<'a>(
        &mut self,
        statuses: impl Iterator<Item = &'a RankStatus>,
        size: usize,
        now: Duration,
    ) -> Option<String> {
        if now - self.opened < WINDOW {
            return None;
        }
        let statuses: Vec<&RankStatus> = statuses.collect();
        // One long wait is one window, however long it lasts.
        if statuses.len() < size
            || statuses
                .iter()
                .zip(&self.before)
                .any(|(status, before)| status.progress.finished == before.progress.finished)
        {
            return None;
        }
        let shares: Vec<_> =
            statuses.iter().zip(&self.before).map(|(status, before)| working_share(before, status)).collect();
        self.opened = now;
        self.before = statuses.into_iter().cloned().collect();
        self.streaks.resize(size, 0);

        let medians = medians(&shares);
        let mut slow = Vec::new();
        for (rank, &share) in shares.iter().enumerate() {
            let Some((stage, share)) = share else { continue };
            self.streaks[rank] = if share > medians[&stage] + MARGIN { self.streaks[rank] + 1 } else { 0 };
            if self.streaks[rank] == WINDOWS_IN_A_ROW {
                slow.push((rank, [share, medians[&stage]].map(|share| share * 100.0)));
            }
        }
        let (_, [share, median]) = slow.first()?;
        Some(format!(
            "{} {} always slow, working {share:.0}% of the time while the others work {median:.0}% and wait; \
             check for a throttled GPU, or other work on the host",
            name_ranks(&slow.iter().map(|&(rank, _)| rank).collect::<Vec<_>>()),
            if slow.len() == 1 { "is" } else { "are" },
        ))
    }
}

/// A rank's stage, and the share of its time between two heartbeats that it spent outside collectives.
fn working_share(before: &RankStatus, status: &RankStatus) -> Option<(usize, f64)> {
    let Activity::Training { stage } = status.activity else { return None };
    let trained = status.trained_ms.checked_sub(before.trained_ms).filter(|&trained| trained > 0)?;
    Some((stage, 1.0 - status.waited_ms.saturating_sub(before.waited_ms) as f64 / trained as f64))
}

/// The median of [`working_share`] in each pipeline stage. With two ranks it is the faster one's.
fn medians(shares: &[Option<(usize, f64)>]) -> BTreeMap<usize, f64> {
    let mut stages: BTreeMap<usize, Vec<f64>> = BTreeMap::new();
    shares.iter().flatten().for_each(|&(stage, share)| stages.entry(stage).or_default().push(share));
    let median = |mut shares: Vec<f64>| {
        shares.sort_by(f64::total_cmp);
        shares[(shares.len() - 1) / 2]
    };
    stages.into_iter().map(|(stage, shares)| (stage, median(shares))).collect()
}

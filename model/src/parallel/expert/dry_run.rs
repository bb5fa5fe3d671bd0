//! The counts of a dry run, which has no real routing.

use std::ops::Range;

use primus_rt_kernels::ops::Router;

use super::counts::Counts;
use super::topology::Topology;
use crate::partition::Partition;

/// The table of ranks that all have these `chunks` of tokens.
///
/// Without a `skew`, tokens choose their experts at random. With one, the table is the worst case for memory: each
/// other rank has that many times its choices, and a token has as few of them at one destination as it can.
pub(super) fn counts<'a>(
    topology: &'a Topology,
    router: &Router,
    chunks: &[Range<usize>],
    skew: Option<usize>,
) -> Counts<'a> {
    let Topology { group, nodes, experts_per_rank, .. } = topology;
    let ranks = group.size();
    let table = |skew: Option<usize>| -> Vec<i32> {
        let row = |tokens: usize| {
            let choices = skew.unwrap_or(1) * tokens * router.top_k;
            let reaching = |share: usize| match skew {
                Some(_) => (choices * share / ranks).min(tokens),
                None => (tokens as f64 * chance_of_any(router, share * experts_per_rank)) as usize,
            };
            let for_nodes = nodes.members.iter().map(|members| reaching(members.len()));
            let of_choices = (0..ranks).map(|rank| Partition { rank, of: ranks }.range(choices).len());
            Vec::from_iter(for_nodes.chain(vec![reaching(1); ranks]).chain(of_choices).map(|count| count as i32))
        };
        chunks.iter().flat_map(|tokens| row(tokens.len())).collect()
    };
    let others = table(skew);
    let own = table(skew.map(|_| 1));
    let sources = Vec::from_iter((0..ranks).map(|source| if source == group.rank() { &own[..] } else { &others }));
    Counts { nodes, values: sources.concat() }
}

/// The chance that a token has a choice among this many consecutive `experts`, if it takes its groups at random, and
/// then its experts.
fn chance_of_any(router: &Router, experts: usize) -> f64 {
    let &Router { top_k, groups, top_groups, .. } = router;
    let group_size = router.experts / groups;
    let spanned = experts.div_ceil(group_size);
    let missed = (0..=spanned.min(top_groups)).map(|taken| {
        let ways = binomial(spanned, taken) * binomial(groups - spanned, top_groups - taken);
        let open = top_groups * group_size;
        ways / binomial(groups, top_groups) * binomial(open - taken * experts / spanned, top_k) / binomial(open, top_k)
    });
    1.0 - missed.sum::<f64>()
}

fn binomial(n: usize, k: usize) -> f64 {
    (0..k).map(|taken| n.saturating_sub(taken) as f64 / (taken + 1) as f64).product()
}

#[cfg(test)]
mod tests {
    use primus_rt_kernels::ops::Scoring;

    use super::*;

    #[test]
    fn a_token_reaches_only_the_nodes_of_its_groups() {
        let scoring = Scoring::Sigmoid;
        let limited = Router { experts: 256, top_k: 8, scoring, groups: 8, top_groups: 4, normalize: true, scale: 1.0 };
        let free = Router { top_groups: 8, ..limited };
        let reached = |router, experts| 256.0 / experts as f64 * chance_of_any(&router, experts);
        let got = [reached(limited, 1), reached(limited, 32), reached(limited, 256), reached(free, 32)];
        // Eight choices among 128 miss 32 of them with a chance of 0.0928, and among 256 with one of 0.3382.
        let want = [8.0, 4.0 * (1.0 - 0.0928), 1.0, 8.0 * (1.0 - 0.3382)];
        assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 2e-3), "{got:?}");
    }
}

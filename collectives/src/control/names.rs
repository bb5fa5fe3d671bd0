//! Lists of ranks in words, for error messages.

/// The most ranks, or collectives, that a message lists.
pub(super) const MAX_LISTED: usize = 8;

/// A clause such as "ranks 0 and 2 wait in the all-reduce on tp".
pub(super) fn name_wait(ranks: &[usize], call: &str) -> String {
    format!("{} {} in the {call}", name_ranks(ranks), if ranks.len() == 1 { "waits" } else { "wait" })
}

/// A phrase such as "ranks 0, 1 and 3".
pub(super) fn name_ranks(ranks: &[usize]) -> String {
    let list = |ranks: &[usize]| ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks {
        [] => "no rank".into(),
        [rank] => format!("rank {rank}"),
        [first @ .., last] if ranks.len() <= MAX_LISTED => format!("ranks {} and {last}", list(first)),
        _ => format!("ranks {} and {} more", list(&ranks[..MAX_LISTED]), ranks.len() - MAX_LISTED),
    }
}

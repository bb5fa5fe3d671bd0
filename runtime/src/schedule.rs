//! The order in which a rank works through a step's micro-batches.

use std::ops::Range;

/// One piece of a step, on the micro-batch of that index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Forward(usize),
    /// `last` says that this pass finishes the gradients, so their reduction can start behind it.
    Backward {
        micro: usize,
        last: bool,
    },
}

/// One forward, one backward, on a pipeline of one stage: one micro-batch's activations live at a time.
pub(crate) fn one_stage(micro_batches: usize) -> impl Iterator<Item = Action> {
    (0..micro_batches)
        .flat_map(move |micro| [Action::Forward(micro), Action::Backward { micro, last: micro + 1 == micro_batches }])
}

/// A rank's `sequences`, cut into runs of `micro_batch`. The last may be shorter.
pub(crate) fn micro_batches(sequences: usize, micro_batch: usize) -> Vec<Range<usize>> {
    (0..sequences).step_by(micro_batch).map(|first| first..sequences.min(first + micro_batch)).collect()
}

#[cfg(test)]
mod tests {
    use super::Action::{Backward, Forward};
    use super::*;

    #[test]
    fn only_the_final_backward_is_last() {
        let want = [Forward(0), Backward { micro: 0, last: false }, Forward(1), Backward { micro: 1, last: true }];
        assert!(one_stage(2).eq(want));
    }

    #[test]
    fn micro_batches_cover_every_sequence_once() {
        assert_eq!(micro_batches(5, 2), [0..2, 2..4, 4..5]);
        assert!(micro_batches(3, 8).into_iter().flatten().eq(0..3));
        assert!(micro_batches(0, 8).is_empty());
    }
}

//! Megatron's flags that say which layers have a feature: a period such as `4`, or a Python list such as `[0]*3+[1]*58`.

use super::flags::whole;

/// The most layers that a list may describe. A config takes fewer.
pub(super) const MOST_LAYERS: usize = 1 << 12;
/// The deepest nesting of parentheses.
const MAX_DEPTH: usize = 16;

pub(super) enum Frequency {
    Period(usize),
    List(Vec<bool>),
}

impl Frequency {
    pub fn parse(text: &str) -> Option<Self> {
        if let Some(period) = whole(text) {
            return (period > 0).then_some(Self::Period(period as usize));
        }
        let text = text.replace([' ', '"', '\''], "");
        sum(&text, 0).and_then(|(list, rest)| rest.is_empty().then_some(Self::List(list)))
    }

    /// The value for each of `layers`. `by_period` gives it from a layer's index and the period. A list of another
    /// length gives `None`.
    pub fn expand(self, layers: usize, by_period: fn(usize, usize) -> bool) -> Option<Vec<bool>> {
        match self {
            Self::Period(period) => Some((0..layers).map(|layer| by_period(layer, period)).collect()),
            Self::List(list) => (list.len() == layers).then_some(list),
        }
    }
}

/// Parses products with `+` between them, and returns the text after them too.
fn sum(text: &str, depth: usize) -> Option<(Vec<bool>, &str)> {
    let (mut list, mut rest) = product(text, depth)?;
    while let Some(after_plus) = rest.strip_prefix('+').filter(|_| list.len() <= MOST_LAYERS) {
        let (more, after) = product(after_plus, depth)?;
        list.extend(more);
        rest = after;
    }
    Some((list, rest))
}

/// Parses a list or a sum in parentheses, and the factors after it.
fn product(text: &str, depth: usize) -> Option<(Vec<bool>, &str)> {
    let (mut list, mut rest) = if let Some(inner) = text.strip_prefix('(').filter(|_| depth < MAX_DEPTH) {
        let (list, rest) = sum(inner, depth + 1)?;
        (list, rest.strip_prefix(')')?)
    } else {
        let (entries, rest) = text.strip_prefix('[')?.split_once(']')?;
        let entry = |digit| ["0", "1"].contains(&digit).then_some(digit == "1");
        (entries.split_terminator(',').map(entry).collect::<Option<Vec<_>>>()?, rest)
    };
    while let Some(after_star) = rest.strip_prefix('*') {
        rest = after_star.trim_start_matches(|c: char| c.is_ascii_digit());
        let factor: usize = after_star[..after_star.len() - rest.len()].parse().ok()?;
        list = (list.len().saturating_mul(factor) <= MOST_LAYERS).then(|| list.repeat(factor))?;
    }
    Some((list, rest))
}

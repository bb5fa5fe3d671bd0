//! Expert parallelism (EP): the uneven all-to-alls that take tokens to the ranks of their experts, and back.
//!
//! A token is sent once to each node that has any of its experts, and from there once to each such rank. Results
//! return the same way, and are summed at each hop. A rank's tokens travel in chunks, so that the experts compute one
//! chunk while others are on the links.
//!
//! | Module | Holds |
//! | --- | --- |
//! | `topology` | The hops between the ranks, and which rank relays for which |
//! | `counts` | Every rank's numbers of tokens, from which the message sizes follow |
//! | `dry_run` | The counts that a dry run assumes |
//! | `plan` | The chunks of one layer and micro-batch, with their message sizes and permutations |
//! | `round_trip` | The pipeline that moves the chunks |

mod counts;
mod dry_run;
mod plan;
mod round_trip;
mod topology;

pub(crate) use self::round_trip::{RoundTrip, Sum};

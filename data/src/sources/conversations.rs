//! Makes the stream of a source of conversations, and describes it in the log.

use std::ops::Range;
use std::sync::Arc;

use super::entry::Entry;
use crate::corpus::Corpus;
use crate::error::refused;
use crate::megatron::Prefix;
use crate::record::Record;
use crate::sampling::{Packing, TokenStream, TrainingSource};
use crate::tokenizer::Tokenizer;
use crate::{DataOptions, Error, Overlong, Result};

/// The most runs of targets or other tokens that the log's example shows, and the most characters of each.
const SHOWN_RUNS: usize = 8;
const SHOWN_CHARS: usize = 400;

/// Packs the conversations that start among `tokens`. `purpose` is "training" or "validation".
pub(super) fn pack(
    entry: &Entry,
    corpus: &Arc<Corpus>,
    tokens: Range<u64>,
    options: &DataOptions,
    purpose: &str,
) -> Result<TokenStream> {
    let seq_len = options.seq_len as u64;
    let mut kept = Vec::new();
    let mut truncated = 0;
    let mut dropped = 0;
    let all = if tokens.is_empty() { Vec::new() } else { corpus.conversations()? };
    for (index, whole) in all.into_iter().enumerate().filter(|(_, whole)| tokens.contains(&whole.start)) {
        let start = whole.start..whole.end.min(whole.start + seq_len);
        match options.overlong {
            _ if start == whole => kept.push(whole),
            Overlong::Refuse => return Err(overlong(entry, index, whole.end - whole.start, options.seq_len)),
            Overlong::Truncate if corpus.targets(start.clone())?.contains(&true) => {
                truncated += 1;
                kept.push(start);
            }
            Overlong::Truncate | Overlong::Drop => dropped += 1,
        }
    }
    let count = kept.len();
    if count == 0 && dropped > 0 {
        return Err(refused!(
            "{entry}: no conversation for {purpose} is left, since data.overlong drops all {dropped}; raise \
             data.seq_len = {seq_len}"
        ));
    }
    let packing = Packing::new(kept, options.seq_len);
    if count > 0 {
        let overlong = match options.overlong {
            Overlong::Refuse => String::new(),
            Overlong::Truncate => format!("; {truncated} truncated, and {dropped} dropped for having no target left"),
            Overlong::Drop => format!("; {dropped} dropped for their length"),
        };
        let samples = packing.samples();
        let fill = 100.0 * packing.tokens() as f64 / packing.positions() as f64;
        tracing::info!("{entry}: {count} conversations for {purpose} fill {fill:.1} % of {samples} samples{overlong}");
    }
    Ok(TokenStream::of_conversations(corpus.clone(), packing))
}

/// The refusal of a conversation in token files. One that is tokenized at the start is refused as it is read.
fn overlong(entry: &Entry, index: usize, tokens: u64, seq_len: usize) -> Error {
    let records = entry.prefixes().iter().filter_map(|prefix| Record::read(&prefix.json()).ok()??.conversations);
    match records.map(|record| record.longest).max_by_key(|longest| longest.tokens) {
        Some(longest) => refused!("{entry}, from {}: {}", longest.place, Overlong::refusal(longest.tokens, seq_len)),
        None => refused!("{entry}, conversation {}: {}", index + 1, Overlong::refusal(tokens, seq_len)),
    }
}

/// Gives the run the template that its token files were prepared with, so that its export prompts the model as
/// training did. A second template is refused.
pub(super) fn adopt_template(tokenizer: &mut Tokenizer, prefixes: &[&Prefix], options: &DataOptions) -> Result<()> {
    let mut chosen_by = options.chat_template.clone();
    for path in prefixes.iter().filter(|prefix| prefix.targets().exists()).map(|prefix| prefix.json()) {
        let Some(recorded) = Record::read(&path)?.and_then(|record| record.conversations?.chat_template) else {
            continue;
        };
        match &chosen_by {
            _ if tokenizer.chat_template(false).as_ref() == Some(&recorded) => {}
            None => {
                tracing::info!("the run takes the chat template that {} records", path.display());
                tokenizer.set_chat_template(recorded);
            }
            Some(other) => {
                return Err(refused!(
                    "{} records another chat template than {}; prepare all conversations with one, and name no \
                     other in data.chat_template",
                    path.display(),
                    other.display()
                ));
            }
        }
        chosen_by.get_or_insert(path);
    }
    Ok(())
}

/// Logs the first conversation of a source as its runs of targets and of other tokens.
pub(super) fn show_example(source: &TrainingSource, tokenizer: &Tokenizer) -> Result<()> {
    let TrainingSource { stream, location, .. } = source;
    let Some(tokens) = stream.packing.as_ref().and_then(Packing::first) else { return Ok(()) };
    let ids = stream.corpus.read(tokens.clone())?;
    let labelled: Vec<(i32, bool)> = ids.into_iter().zip(stream.corpus.targets(tokens)?).collect();
    let runs: Vec<_> = labelled.chunk_by(|a, b| a.1 == b.1).collect();
    tracing::info!("the first conversation of {location}, of which the model learns the targets:");
    for run in runs.iter().take(SHOWN_RUNS) {
        let ids: Vec<u32> = run.iter().map(|&(id, _)| id as u32).collect();
        let text = tokenizer.decode(&ids).unwrap_or_default();
        tracing::info!("  {}  {}", if run[0].1 { "target " } else { "context" }, one_line(&text));
    }
    if runs.len() > SHOWN_RUNS {
        tracing::info!("  ...");
    }
    Ok(())
}

/// `text` in quotes, with its control characters escaped and the middle left out if it is long.
fn one_line(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    let mut chars: Vec<String> = text.chars().map(escape).collect();
    if chars.len() > SHOWN_CHARS {
        chars.splice(SHOWN_CHARS / 2..chars.len() - SHOWN_CHARS / 2, [" [...] ".into()]);
    }
    format!("\"{}\"", chars.concat())
}

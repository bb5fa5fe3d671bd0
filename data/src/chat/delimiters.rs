//! Finds the assistant's replies in a rendered conversation, without `{% generation %}` marks.
//!
//! Rendering a few short conversations shows which header a template writes before a reply, and what ends one. The
//! replies are then searched in the text of the whole conversation. Comparing it with the text of its first messages
//! would fail on a template that rewrites earlier turns, as Qwen3's does.

use std::ops::Range;

use minijinja::context;

use super::Checked;
use super::conversation::Conversation;
use super::probe::{ANSWER, Probe, QUESTION, after, between};
use super::template::Template;

/// The text that a template writes around each of the assistant's messages.
pub(super) struct Delimiters {
    header: String,
    /// The header after a tool's result, if that is another.
    header_after_tool: Option<String>,
    /// Whether that header is what closes a result, so that each of several results has one.
    closes_each_result: bool,
    /// What ends a reply, itself a target. There is one at least.
    ends: Vec<String>,
    /// What ends a last reply without and with tool calls, if the template leaves that to the next turn's header.
    unwritten_ends: Option<[String; 2]>,
}

impl Delimiters {
    /// Probes `template`. `added_tokens` are the tokenizer's, of which one should end a reply.
    pub fn learn(template: &Template, added_tokens: &[String]) -> Checked<Self> {
        let question = context! { role => "user", content => QUESTION };
        let answer = context! { role => "assistant", content => ANSWER };
        let mut probe = Probe { template, added_tokens, start: Vec::new() };
        if probe.render(&[&question, &answer], false).is_err() {
            probe.start.push(context! { role => "system", content => "Be brief." });
        }
        let one_turn = probe.render(&[&question, &answer], false)?;
        let other_question = context! { role => "user", content => "Question2" };
        let other_answer = context! { role => "assistant", content => "Answered2" };
        let two_turns = probe.render(&[&question, &answer, &other_question, &other_answer], false).ok();
        let thoughtful = context! { role => "assistant", reasoning_content => "Hm", content => ANSWER };
        let with_thinking = probe.render(&[&question, &thoughtful], false).ok();
        let replies = [Some(&one_turn), two_turns.as_ref(), with_thinking.as_ref()].into_iter().flatten();
        let before_replies: Vec<&str> = replies.filter_map(|text| between(text, QUESTION, ANSWER)).collect();
        let Some(tail) = after(&one_turn, ANSWER).filter(|_| !before_replies.is_empty()) else {
            return Err(unusable("it does not write a question and then its answer"));
        };
        let header = probe.header(&[&question], &before_replies)?;
        let header = header.ok_or_else(|| unusable("it writes no header before them"))?;

        let before_question = two_turns.as_ref().and_then(|text| between(text, ANSWER, "Question2"));
        // What follows the last reply alone, such as an end-of-text token, does not end a turn.
        let ends_every_turn = before_question.is_some_and(|text| text.starts_with(tail.trim_end()));
        let last_end = probe.last_token(tail).filter(|_| ends_every_turn).or(probe.first_token(tail));
        let last_end = last_end.or(Some(tail.trim()).filter(|tail| !tail.is_empty()));
        let inner = before_question.filter(|text| last_end.is_none_or(|end| !text.contains(end)));
        let inner_end = inner.and_then(|text| probe.first_token(text));
        let Some(end) = last_end.or(inner_end) else {
            return Err(unusable("nothing ends them, so that the model would never learn to stop"));
        };
        let mut ends: Vec<String> = last_end.into_iter().chain(inner_end).map(String::from).collect();
        let (call_end, header_after_tool) = probe.tools(&question, &answer, &header, last_end.is_none(), &ends);
        let unwritten_ends = last_end.is_none().then(|| [end.into(), call_end.as_deref().unwrap_or(end).into()]);
        ends.extend(call_end);
        let closes_each_result =
            header_after_tool.as_ref().is_some_and(|header| probe.follows_each_result(&question, &answer, header));
        Ok(Self { closes_each_result, header_after_tool, header, ends, unwritten_ends })
    }

    pub fn ends(&self) -> &[String] {
        &self.ends
    }

    /// Completes `text`, which `template` made of `conversation`, with the end of its last reply if the template has
    /// left that out. Returns the bytes of the replies that are learned.
    pub fn find_targets(
        &self,
        template: &Template,
        conversation: &Conversation,
        text: &mut String,
    ) -> Checked<Vec<Range<usize>>> {
        let replies = conversation.replies();
        let last_reply = replies.last().filter(|reply| reply.is_last);
        let closing =
            self.unwritten_ends.as_ref().zip(last_reply).map_or("", |(ends, last)| &ends[usize::from(last.has_calls)]);
        text.push_str(closing);
        // A message may spell a delimiter. The search is then in a text of the same length in which none does.
        let mut spells_delimiter = false;
        let blanked = conversation.map_strings(&mut |string| {
            let blanked = self.blank_out(string);
            spells_delimiter |= blanked != string;
            blanked
        });
        let blanked =
            spells_delimiter.then(|| template.render(&blanked, false)).transpose()?.map(|text| text + closing);
        let searched = blanked.as_deref().unwrap_or(text);
        let not_found = || unusable("it does not write one header and one end for each reply of this row");
        if searched.len() != text.len() {
            return Err(not_found());
        }
        let mut targets = Vec::new();
        let mut done = 0;
        for reply in replies {
            let header = self.header_after_tool.as_ref().filter(|_| reply.tool_results > 0).unwrap_or(&self.header);
            if self.closes_each_result && reply.tool_results > 1 {
                done += searched[done..].match_indices(header).nth(reply.tool_results - 1).ok_or_else(not_found)?.0;
            }
            let span = self.next_reply(searched, done, header).ok_or_else(not_found)?;
            done = span.end;
            targets.extend(reply.is_learned.then_some(span));
        }
        // One reply too many shows that an earlier header was no reply's.
        if self.next_reply(searched, done, &self.header).is_some() { Err(not_found()) } else { Ok(targets) }
    }

    /// The first reply in `text` from the byte `from` on.
    fn next_reply(&self, text: &str, from: usize, header: &str) -> Option<Range<usize>> {
        let start = from + text[from..].find(header)? + header.len();
        let (at, len) = self.ends.iter().filter_map(|end| Some((text[start..].find(end)?, end.len()))).min()?;
        Some(start..start + at + len)
    }

    /// Overwrites the delimiters in `text` with as many bytes. What JSON escapes stays, to keep that length too.
    fn blank_out(&self, text: &str) -> String {
        let is_kept = |c: char| c.is_whitespace() || c == '"' || c == '\\';
        let blank = |c: char| if is_kept(c) { c.into() } else { "_".repeat(c.len_utf8()) };
        let delimiters = self.ends.iter().chain([&self.header]).chain(&self.header_after_tool);
        let spelled = delimiters.map(|delimiter| delimiter.trim()).filter(|delimiter| text.contains(delimiter));
        spelled.fold(text.into(), |text, delimiter| {
            text.replace(delimiter, &delimiter.chars().map(blank).collect::<String>())
        })
    }
}

fn unusable(why: &str) -> String {
    format!(
        "the assistant's replies cannot be found in the chat template's text: {why}; name a template in \
         data.chat_template (--chat-template) that writes a header before each reply, and a token such as eos_token \
         after it"
    )
}

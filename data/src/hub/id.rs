//! Hub ids: `OWNER/NAME`, with an optional `@REVISION`.

/// Whether `text` has the form of a hub id, such as `gpt2`, `openai-community/gpt2` or `owner/name@revision`.
pub fn is_id(text: &str) -> bool {
    let (name, revision) = split_id(text);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_part = |part: &str| !part.is_empty() && !part.starts_with(['.', '-']) && part.chars().all(is_allowed);
    name.split('/').count() <= 2 && name.split('/').all(is_part) && stays_inside(revision) && !text.ends_with(".json")
}

/// An id's `OWNER/NAME`, and its branch, tag or commit.
pub fn split_id(id: &str) -> (&str, &str) {
    id.split_once('@').unwrap_or((id, "main"))
}

/// Whether `path`, joined to a folder, names something inside that folder.
pub(super) fn stays_inside(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

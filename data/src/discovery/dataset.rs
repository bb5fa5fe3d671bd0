//! Picks the data files of one split from a folder, much as `datasets.load_dataset` and `pyarrow.dataset` do.
//!
//! Unlike them, it must also take a folder of notes or source code, all of whose files are documents.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::card::Card;
use super::split::{Split, Splits};
use crate::Result;
use crate::format::{Format, classify, lowercase_name};

/// Files that describe a data set, by their name without its extension, if that is `.txt`, `.md`, `.rst` or none.
const DESCRIPTIONS: [&str; 9] =
    ["readme", "license", "licence", "copying", "notice", "citation", "changelog", "requirements", "sha256sums"];
/// Such files also have longer names, such as `LICENSE-MIT` or `README_zh.md`, which begin with one of these.
const DESCRIPTION_STARTS: [&str; 8] =
    ["README", "LICENSE", "LICENCE", "COPYING", "DATASHEET", "DATA_LICENSE", "CONTRIBUTING", "CODE_OF_CONDUCT"];
/// Files that the `datasets` library and others write beside the documents.
const METADATA: [&str; 8] = [
    "config.json",
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
    "manifest.json",
    "metadata.csv",
    "metadata.json",
    "state.json",
];
/// The extensions of the scripts and pictures that come with a data set.
const ACCESSORIES: [&str; 10] = ["py", "pyc", "sh", "ipynb", "png", "jpg", "jpeg", "gif", "svg", "pdf"];

/// The text or tables of `split` among `files`, which are all that `folder` holds.
pub(super) fn select_text(folder: &Path, files: &[PathBuf], split: Split) -> Result<Vec<PathBuf>> {
    let card = Card::read(folder)?;
    let is_published = card.is_some() || folder.join("_SUCCESS").exists();
    let contents = filter(files, |file| !is_metadata(file) && !is_bookkeeping(folder, file));
    let data = filter(&contents, |file| format_of(file) != Format::Unknown);
    let selected = if let Some(splits) = card.map(|card| card.splits(folder, &data)).transpose()?.flatten() {
        in_main_format(splits.take(split, folder)?)
    } else if is_table_set(&contents, &data, is_published) || has_split_tables(folder, &data) {
        select_tables(folder, data, split, is_published)?
    } else {
        let documents = filter(&contents, |file| !is_accessory(file));
        let splits = Splits::by_names(folder, &documents);
        let is_text_set = documents == data && 2 * data.len() >= contents.len();
        if splits.are_evident() && 2 * documents.len() >= contents.len() {
            splits.take(split, folder)?
        } else if is_published && !data.is_empty() {
            data
        } else if (is_published || is_text_set) && !documents.is_empty() {
            documents
        } else {
            files.to_vec()
        }
    };
    log_selection(folder, files, &selected);
    Ok(selected)
}

/// The token files of `split` among `indexes`, which are all the `.idx` files that `folder` holds.
pub(super) fn select_tokens(folder: &Path, indexes: &[PathBuf], split: Split) -> Result<Vec<PathBuf>> {
    let splits = Splits::by_names(folder, indexes);
    let selected = if splits.are_evident() { splits.take(split, folder)? } else { indexes.to_vec() };
    log_selection(folder, indexes, &selected);
    Ok(selected)
}

/// Drops the card, the licence and the like, if `files` has tables besides. A glob such as `set/*` matches them.
pub(super) fn without_metadata(files: Vec<PathBuf>) -> Vec<PathBuf> {
    let is_marker = |file: &Path| lowercase_name(file).starts_with('_') && format_of(file) == Format::Unknown;
    let rest = filter(&files, |file| !is_metadata(file) && !is_marker(file) && !is_accessory(file));
    if rest.iter().any(|file| format_of(file).is_table()) && 2 * count_tables(&rest) >= rest.len() {
        rest
    } else {
        files
    }
}

/// Whether a file describes a data set, and holds none of its documents.
pub(super) fn is_metadata(file: &Path) -> bool {
    let name = lowercase_name(file);
    let stem = [".txt", ".md", ".rst"].iter().find_map(|extension| name.strip_suffix(extension)).unwrap_or(&name);
    let as_spelled = file.file_name().unwrap_or_default().to_string_lossy();
    let is_variant =
        DESCRIPTION_STARTS.iter().any(|start| as_spelled.starts_with(start)) && !format_of(file).is_table();
    DESCRIPTIONS.contains(&stem) || is_variant || METADATA.contains(&&*name)
}

/// Whether a folder is a set of tables, rather than a tree of documents that happens to have a table in it.
fn is_table_set(contents: &[PathBuf], data: &[PathBuf], is_published: bool) -> bool {
    let tables = count_tables(data);
    let unknown = contents.iter().filter(|file| format_of(file) == Format::Unknown && !is_accessory(file)).count();
    let has_parquet = data.iter().any(|file| format_of(file) == Format::Parquet);
    has_parquet || (tables > 0 && 2 * tables >= data.len() && (is_published || tables >= unknown))
}

/// Whether the tables in `folder` and one level below it make up splits, however many other files there are.
fn has_split_tables(folder: &Path, data: &[PathBuf]) -> bool {
    let is_near_top = |file: &Path| file.ancestors().take(3).any(|ancestor| ancestor == folder);
    Splits::by_names(folder, &filter(data, |file| format_of(file).is_table() && is_near_top(file))).are_evident()
}

/// Selects the files of `split` from `data`, which holds tables and perhaps `.txt` files. Only a folder that someone
/// put together by hand mixes formats.
fn select_tables(folder: &Path, data: Vec<PathBuf>, split: Split, is_published: bool) -> Result<Vec<PathBuf>> {
    let splits = Splits::by_names(folder, &filter(&data, |file| format_of(file).is_table()));
    if splits.has_several() || is_published {
        return splits.take(split, folder).map(in_main_format);
    }
    let is_columnar = matches!(main_format(&data), Some(Format::Parquet | Format::Unsupported(_)));
    Ok(if is_columnar { in_main_format(data) } else { data })
}

/// Keeps the files of the most common format. A data set may hold the same rows in several.
fn in_main_format(files: Vec<PathBuf>) -> Vec<PathBuf> {
    let main = main_format(&files);
    filter(&files, |file| Some(format_of(file)) == main)
}

fn main_format(files: &[PathBuf]) -> Option<Format> {
    let mut counts = BTreeMap::new();
    for file in files {
        *counts.entry(format_of(file)).or_insert(0usize) += 1;
    }
    counts.into_iter().max_by_key(|&(format, count)| (count, format)).map(|(format, _)| format)
}

/// Whether a file is one of Spark's or pyarrow's own, such as `_SUCCESS`, `_metadata` or those in `_temporary/`.
fn is_bookkeeping(folder: &Path, file: &Path) -> bool {
    file.strip_prefix(folder).unwrap_or(file).iter().any(|name| name.as_encoded_bytes().starts_with(b"_"))
}

fn is_accessory(file: &Path) -> bool {
    lowercase_name(file).rsplit_once('.').is_some_and(|(_, extension)| ACCESSORIES.contains(&extension))
}

fn format_of(file: &Path) -> Format {
    classify(file).0
}

fn count_tables(files: &[PathBuf]) -> usize {
    files.iter().filter(|file| format_of(file).is_table()).count()
}

fn filter(files: &[PathBuf], keep: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    files.iter().filter(|file| keep(file)).cloned().collect()
}

/// Logs which of `all` files in a folder were left out of `selected`. Both lists are sorted.
fn log_selection(folder: &Path, all: &[PathBuf], selected: &[PathBuf]) {
    const EXAMPLES: usize = 5;
    let mut left_out = filter(all, |file| selected.binary_search_by(|other| other.as_path().cmp(file)).is_err());
    if left_out.is_empty() {
        return;
    }
    // Files that could hold documents are the ones that a user may miss.
    left_out.sort_by_cached_key(|file| is_metadata(file) || format_of(file) == Format::Unknown);
    let name = |file: &PathBuf| file.strip_prefix(folder).unwrap_or(file).display().to_string();
    let examples: Vec<String> = left_out.iter().take(EXAMPLES).map(name).collect();
    tracing::info!(
        "{}: reading {} of {} files, and leaving out {}{}",
        folder.display(),
        selected.len(),
        all.len(),
        examples.join(", "),
        if left_out.len() > EXAMPLES { " and more" } else { "" }
    );
}

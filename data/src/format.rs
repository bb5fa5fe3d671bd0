//! What a file's name says about its format.

use std::path::Path;

/// How a file holds its documents. If a folder has equally many files of two formats, the later variant is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Format {
    /// A name that says nothing, such as `notes.md` or `part-00000`.
    Unknown,
    /// `.txt`.
    Text,
    /// A table that is refused, by the name of its format.
    Unsupported(&'static str),
    Tsv,
    Csv,
    /// JSON Lines, or one JSON array.
    Json,
    Parquet,
}

impl Format {
    /// Whether each row is a document.
    pub fn is_table(self) -> bool {
        self > Self::Text
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
    /// A codec or archive that is refused, by its name.
    Unsupported(&'static str),
}

pub(crate) const ARROW: &str = "Arrow";

pub(crate) fn classify(path: &Path) -> (Format, Compression) {
    let name = lowercase_name(path);
    let (stem, extension) = name.rsplit_once('.').unwrap_or_default();
    let compression = match extension {
        "gz" | "gzip" => Compression::Gzip,
        "zst" | "zstd" => Compression::Zstd,
        "bz2" => Compression::Unsupported("bzip2"),
        "xz" => Compression::Unsupported("xz"),
        "lz4" => Compression::Unsupported("LZ4"),
        "snappy" => Compression::Unsupported("Snappy"),
        "deflate" => Compression::Unsupported("Deflate"),
        "zip" => Compression::Unsupported("ZIP"),
        _ => Compression::None,
    };
    let name = if compression == Compression::None { &name } else { stem };
    // `split` and log rotation add a number, as in "train.jsonl.00".
    let numbered = name.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix(['.', '-', '_']);
    let format = match numbered.unwrap_or(name).rsplit_once('.').unwrap_or_default().1 {
        "jsonl" | "jsonlines" | "ndjson" | "json" => Format::Json,
        "parquet" | "pq" => Format::Parquet,
        "csv" => Format::Csv,
        "tsv" => Format::Tsv,
        "txt" => Format::Text,
        "arrow" | "arrows" | "feather" | "ipc" => Format::Unsupported(ARROW),
        "avro" => Format::Unsupported("Avro"),
        "orc" => Format::Unsupported("ORC"),
        "lance" => Format::Unsupported("Lance"),
        "xlsx" | "xls" => Format::Unsupported("Excel"),
        _ => Format::Unknown,
    };
    (format, compression)
}

pub(crate) fn lowercase_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

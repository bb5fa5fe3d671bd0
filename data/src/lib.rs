//! Token files, tokenizers and sampling of primus-rt.

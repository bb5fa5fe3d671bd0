//! What a config chooses by name.

use std::fmt;
use std::sync::Arc;

/// A value under the name that it was registered by. Cheap to clone.
pub struct Named<T: ?Sized> {
    /// As a config spells it.
    pub name: Arc<str>,
    /// What it stands for.
    pub value: Arc<T>,
}

impl<T: ?Sized> Named<T> {
    /// Whether this is its name, in any letter case.
    pub fn is_called(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

impl<T: ?Sized> Clone for Named<T> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), value: self.value.clone() }
    }
}

impl<T: ?Sized> fmt::Debug for Named<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

//! The registered schedules, context exchanges and sublayers that a config chooses by name.

use std::fmt;
use std::sync::Arc;

/// A value under the name that it was registered by. Cheap to clone.
pub struct Named<T: ?Sized> {
    /// The name, as a config spells it.
    pub name: Arc<str>,
    /// The registered value.
    pub value: Arc<T>,
}

impl<T: ?Sized> Named<T> {
    /// Whether `name` is this value's name, in any letter case.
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

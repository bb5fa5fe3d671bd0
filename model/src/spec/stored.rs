//! The defaults of stored fields, for serde. A field at its default is left out, so that earlier releases read a spec
//! that needs nothing new.

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(super) fn yes() -> bool {
    true
}

//! A module per command.

pub(crate) mod bench;
pub(crate) mod doctor;
pub(crate) mod init;
pub(crate) mod models;
pub(crate) mod plan;
pub(crate) mod prepare;
pub(crate) mod train;
pub(crate) mod verify;
pub(crate) mod views;

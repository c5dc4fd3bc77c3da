pub mod bench;
pub mod chat;
pub mod classify;
pub mod embed;
pub mod inspect;
pub mod optimize;
pub mod profile;
pub mod serve;

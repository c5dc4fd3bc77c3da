//! Signed C2PA manifests, which say that an image was generated and show any later change to it.

#[cfg(feature = "c2pa")]
mod manifest;

#[cfg(feature = "c2pa")]
pub use manifest::{Signer, verify};

/// IPTC's term for what a trained model has made.
pub const GENERATED: &str = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this hone was built without C2PA; install it with `cargo install --locked --path crates/hone-llm --features c2pa`"
    )]
    NotBuilt,
    #[error("the certificate and the key cannot sign a C2PA manifest: {0}")]
    Signing(String),
    #[error("its C2PA manifest cannot be read: {0}")]
    Reading(String),
}

/// None can be made without the feature.
#[cfg(not(feature = "c2pa"))]
pub enum Signer {}

#[cfg(not(feature = "c2pa"))]
impl Signer {
    pub fn new(_chain: &[u8], _key: &[u8]) -> Result<Self, Error> {
        Err(Error::NotBuilt)
    }

    pub fn chain(&self) -> &[u8] {
        match *self {}
    }

    pub fn sign(&self, _png: &[u8], _settings: &serde_json::Value) -> Result<Vec<u8>, Error> {
        match *self {}
    }
}

#[cfg(not(feature = "c2pa"))]
pub fn verify(_file: &[u8], _media_type: &str) -> Result<serde_json::Value, Error> {
    Err(Error::NotBuilt)
}

//! SHA-256, in the lower-case hexadecimal of `sha256sum`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use sha2::Digest;

use crate::{Error, IoContext};

#[derive(Default)]
pub struct Sha256(sha2::Sha256);

impl Sha256 {
    pub fn of(bytes: &[u8]) -> String {
        let mut digest = Self::default();
        digest.update(bytes);
        digest.finish()
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> String {
        self.0.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

pub fn sha256_file(path: &Path) -> Result<String, Error> {
    let mut file = File::open(path).doing("open", path)?;
    let (mut digest, mut buffer) = (Sha256::default(), vec![0; 1 << 20]);
    loop {
        match file.read(&mut buffer).doing("read", path)? {
            0 => return Ok(digest.finish()),
            len => digest.update(&buffer[..len]),
        }
    }
}

//! Reads the start of a file on the hub, so that its header can be judged before its weights are downloaded.

use std::io::{Cursor, Read};

use super::http::Client;

const FIRST_REQUEST_BYTES: u64 = 16 << 10;
const LARGEST_REQUEST_BYTES: u64 = 4 << 20;

pub(super) struct Peek<'a> {
    client: &'a Client<'a>,
    commit: &'a str,
    name: String,
    fetched: u64,
    buffer: Cursor<Vec<u8>>,
}

impl<'a> Peek<'a> {
    pub(super) fn new(client: &'a Client<'a>, commit: &'a str, name: &str) -> Self {
        Self { client, commit, name: name.to_owned(), fetched: 0, buffer: Cursor::default() }
    }
}

impl Read for Peek<'_> {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        if self.buffer.position() == self.buffer.get_ref().len() as u64 && !out.is_empty() {
            let len = self.fetched.clamp(FIRST_REQUEST_BYTES, LARGEST_REQUEST_BYTES);
            self.buffer = Cursor::new(self.client.read_range(self.commit, &self.name, self.fetched, len)?);
            self.fetched += self.buffer.get_ref().len() as u64;
        }
        self.buffer.read(out)
    }
}

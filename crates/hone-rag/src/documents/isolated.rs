//! Parsing in a child process, so that a file that crashes or hangs its parser costs only itself.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel, sync_channel};
use std::time::Duration;

use hone_io::machine::Memory;
use serde::{Deserialize, Serialize};

use super::{Columns, Document, InProcess, Parser, Taker};
use crate::json_of;

const MAX_PARSER_BYTES: u64 = 4_000_000_000;
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
enum Message {
    Document(Document),
    Done(Result<Option<String>, String>),
}

pub struct Isolated {
    /// It calls [`serve_parent`].
    command: Command,
    /// For a file, or for each row of a table.
    timeout: Duration,
    worker: Option<Worker>,
}

struct Worker {
    child: Child,
    messages: Receiver<Message>,
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

impl Isolated {
    pub fn new(mut command: Command, timeout: Duration) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        Self { command, timeout, worker: None }
    }

    fn start(&mut self) -> std::io::Result<Worker> {
        let (mut child, (sender, messages)) = (self.command.spawn()?, sync_channel(64));
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines().map_while(Result::ok);
        std::thread::spawn(move || {
            lines.map_while(|line| serde_json::from_str(&line).ok()).try_for_each(|own| sender.send(own)).ok()
        });
        Ok(Worker { child, messages })
    }
}

impl Parser for Isolated {
    fn read(&mut self, path: &Path, columns: &Columns, take: Taker<'_>) -> Result<Option<String>, String> {
        // It is kept only after a file that it read well.
        let worker = self.worker.take().map_or_else(|| self.start(), Ok);
        let mut worker = worker.map_err(|error| format!("its parser could not start: {error}"))?;
        let request = json_of(&(path.as_os_str(), columns));
        writeln!(worker.child.stdin.as_mut().expect("it is piped"), "{request}").ok();
        loop {
            match worker.messages.recv_timeout(self.timeout) {
                Ok(Message::Document(document)) => {
                    if !take(document) {
                        return Ok(None);
                    }
                }
                Ok(Message::Done(outcome)) => return outcome.inspect(|_| self.worker = Some(worker)),
                Err(RecvTimeoutError::Timeout) => {
                    let seconds = self.timeout.as_secs_f64();
                    return Err(format!("its parser was stopped after {seconds} s; --timeout allows more"));
                }
                Err(RecvTimeoutError::Disconnected) => return Err("it crashed its parser, and may be damaged".into()),
            }
        }
    }
}

fn send(message: &Message) -> bool {
    writeln!(std::io::stdout(), "{}", json_of(message)).is_ok()
}

/// The child's side, on its standard input and output. The process must end when this returns, which it does once the
/// parent is gone or memory runs high, even while a parser hangs.
pub fn serve_parent() {
    let ((requests, received), (alive, parent)) = (channel::<(OsString, Columns)>(), channel::<()>());
    std::thread::spawn(move || {
        let lines = std::io::stdin().lines().map_while(Result::ok);
        lines.map_while(|line| serde_json::from_str(&line).ok()).try_for_each(|own| requests.send(own).ok());
        drop(alive);
    });
    let parser = std::thread::spawn(move || {
        for (path, columns) in received {
            let outcome = InProcess.read(Path::new(&path), &columns, &mut |own| send(&Message::Document(own)));
            send(&Message::Done(outcome));
        }
    });
    while parent.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) && !parser.is_finished() {
        if Memory::now().resident > MAX_PARSER_BYTES {
            let most = hone_io::bytes_text(MAX_PARSER_BYTES);
            send(&Message::Done(Err(format!("its parser took over {most} of memory, and was stopped"))));
            return;
        }
    }
}

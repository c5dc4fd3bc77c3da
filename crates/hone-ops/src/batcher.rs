//! Dynamic batching: work that waits is joined into batches, for whichever instance of a model is free.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::{Error, Result, Statistics, Timing, lock};

pub trait Work: Send + 'static {
    type Output: Send;

    /// What it adds to the size of a batch.
    fn size(&self) -> usize {
        1
    }

    fn can_join(&self, _other: &Self) -> bool {
        true
    }
}

#[derive(Clone, Debug)]
pub struct BatchPolicy {
    /// Work of this size or more runs alone.
    pub most_size: usize,
    /// A batch that can have one of these sizes starts at once, with the largest.
    pub preferred_sizes: Vec<usize>,
    /// How long any other waits to grow.
    pub most_delay: Duration,
    pub most_waiting: usize,
    /// Work that has waited longer is refused.
    pub timeout: Option<Duration>,
}

impl BatchPolicy {
    /// Takes whatever is waiting, and never waits for more.
    pub fn eager(most_size: usize) -> Self {
        Self { most_size, preferred_sizes: Vec::new(), most_delay: Duration::ZERO, most_waiting: 16_384, timeout: None }
    }
}

pub struct Done<T> {
    pub output: T,
    pub timing: Timing,
}

struct Ticket<W: Work> {
    since: Instant,
    answer: oneshot::Sender<Result<Done<W::Output>>>,
}

struct Queue<W: Work> {
    waiting: VecDeque<(W, Ticket<W>)>,
    running: usize,
    is_closed: bool,
}

struct Shared<W: Work> {
    queue: Mutex<Queue<W>>,
    news: Condvar,
    policy: BatchPolicy,
    statistics: Arc<Statistics>,
}

/// Its threads end once it is dropped.
pub struct Batcher<W: Work>(Arc<Shared<W>>);

impl<W: Work> Batcher<W> {
    /// Each of `instances` gets a thread, and gives an output for each piece of work in a batch.
    pub fn start<F>(policy: BatchPolicy, statistics: Arc<Statistics>, instances: Vec<F>) -> Result<Self>
    where
        F: FnMut(&[W]) -> Result<Vec<W::Output>> + Send + 'static,
    {
        let queue = Mutex::new(Queue { waiting: VecDeque::new(), running: 0, is_closed: false });
        let this = Self(Arc::new(Shared { queue, news: Condvar::new(), policy, statistics }));
        for mut instance in instances {
            let shared = Arc::clone(&this.0);
            let thread = std::thread::Builder::new().name("hone-batches".into()).spawn(move || {
                while let Some((batch, tickets)) = shared.next_batch() {
                    shared.run(&mut instance, &batch, tickets);
                    lock(&shared.queue).running -= batch.len();
                }
            });
            thread.map_err(|error| Error::Failed(format!("its thread could not start: {error}")))?;
        }
        Ok(this)
    }

    /// Pieces of work that are running, and that are waiting.
    pub fn activity(&self) -> (usize, usize) {
        let queue = lock(&self.0.queue);
        (queue.running, queue.waiting.len())
    }

    /// Dropping the future takes back whatever has not started.
    pub async fn run(&self, all: Vec<W>) -> Result<Vec<Done<W::Output>>> {
        let mut answers = Vec::new();
        {
            let (mut queue, since) = (lock(&self.0.queue), Instant::now());
            queue.waiting.retain(|(_, ticket)| !ticket.answer.is_closed());
            if !queue.waiting.is_empty() && queue.waiting.len() + all.len() > self.0.policy.most_waiting {
                return Err(Error::Overloaded("the model's queue is full".into()));
            }
            for work in all {
                let (answer, answered) = oneshot::channel();
                queue.waiting.push_back((work, Ticket { since, answer }));
                answers.push(answered);
            }
        }
        self.0.news.notify_all();
        let mut done = Vec::new();
        for answer in answers {
            done.push(answer.await.map_err(|_| Error::Failed("it gave too few results".into()))??);
        }
        Ok(done)
    }
}

impl<W: Work> Drop for Batcher<W> {
    fn drop(&mut self) {
        lock(&self.0.queue).is_closed = true;
        self.0.news.notify_all();
    }
}

impl<W: Work> Shared<W> {
    fn next_batch(&self) -> Option<(Vec<W>, Vec<Ticket<W>>)> {
        let mut queue = lock(&self.queue);
        while !queue.is_closed {
            queue.waiting.retain(|(_, ticket)| !ticket.answer.is_closed());
            let is_late = |(_, ticket): &mut (W, Ticket<W>)| {
                self.policy.timeout.is_some_and(|most| ticket.since.elapsed() > most)
            };
            while let Some((_, late)) = queue.waiting.pop_front_if(is_late) {
                late.answer.send(Err(Error::Overloaded("the request timed out in the model's queue".into()))).ok();
            }
            queue = match self.choose(&queue.waiting) {
                Ok(chosen) => {
                    queue.running += chosen.len();
                    let taken = chosen.iter().enumerate().filter_map(|(gone, at)| queue.waiting.remove(at - gone));
                    return Some(taken.unzip());
                }
                Err(pause) => self.news.wait_timeout(queue, pause).unwrap_or_else(PoisonError::into_inner).0,
            };
        }
        None
    }

    /// The places of the oldest work and what can join it, or how long to wait.
    fn choose(&self, waiting: &VecDeque<(W, Ticket<W>)>) -> Result<Vec<usize>, Duration> {
        let BatchPolicy { most_size, preferred_sizes, most_delay, timeout, .. } = &self.policy;
        let (oldest, ticket) = waiting.front().ok_or(Duration::from_secs(3600))?;
        let (mut chosen, mut size, mut preferred, mut is_full) = (Vec::new(), 0, None, false);
        for (at, (work, _)) in waiting.iter().enumerate().filter(|(at, (work, _))| *at == 0 || work.can_join(oldest)) {
            is_full = size + work.size() >= *most_size;
            if at == 0 || size + work.size() <= *most_size {
                chosen.push(at);
                size += work.size();
                preferred = preferred_sizes.contains(&size).then_some(chosen.len()).or(preferred);
            }
            if is_full {
                break;
            }
        }
        chosen.truncate(preferred.filter(|_| size < *most_size).unwrap_or(usize::MAX));
        let left = most_delay.saturating_sub(ticket.since.elapsed());
        if is_full || preferred.is_some() || left.is_zero() {
            Ok(chosen)
        } else {
            Err(left.min(timeout.unwrap_or(left)))
        }
    }

    /// If a batch fails, its pieces are run alone, so that only the bad one fails.
    fn run(&self, instance: &mut impl FnMut(&[W]) -> Result<Vec<W::Output>>, batch: &[W], tickets: Vec<Ticket<W>>) {
        let started = Instant::now();
        let outputs = catch_unwind(AssertUnwindSafe(|| instance(batch)));
        match outputs.unwrap_or_else(|_| Err(Error::Failed("it panicked, which is a bug".into()))) {
            Ok(outputs) => {
                let computed = started.elapsed();
                self.statistics.note_batch(batch.iter().map(W::size).sum(), computed);
                for (ticket, output) in tickets.into_iter().zip(outputs) {
                    ticket
                        .answer
                        .send(Ok(Done { output, timing: Timing { queued: started - ticket.since, computed } }))
                        .ok();
                }
            }
            Err(error) if batch.len() == 1 => {
                tickets.into_iter().for_each(|ticket| _ = ticket.answer.send(Err(error.clone())))
            }
            Err(_) => batch.chunks(1).zip(tickets).for_each(|(one, ticket)| self.run(instance, one, vec![ticket])),
        }
    }
}

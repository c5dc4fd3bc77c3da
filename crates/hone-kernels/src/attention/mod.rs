//! Causal attention over paged keys and values.
//!
//! Positions are cut into fixed spans. Each span gets a softmax of its own, and spans are merged in order, so a
//! query's result is the same whether it comes in a prefill or a decode step.

mod task;
mod tile;

use self::task::{Mixed, Task};
use crate::kv::with_element;
use crate::pool::SharedOutput;
use crate::simd::dispatch;
use crate::{Kernels, KvCache};

/// Tokens in one task. They pass over a span while it is in cache.
const TASK_TOKENS: usize = 24;
/// With fewer tasks than this for each thread, each is cut into its spans.
const TASKS_PER_THREAD: usize = 8;

/// Consecutive rows of a batch that continue one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The position of the first row; earlier positions are already in the cache.
    pub start: usize,
    pub len: usize,
    /// The sequence's pages in order, enough for `start + len` positions.
    pub pages: Vec<u32>,
}

impl Kernels {
    /// Attends each row of `queries` to its sequence up to its own position, which must already be written.
    pub fn attention(
        &self,
        cache: &KvCache,
        layer: usize,
        segments: &[Segment],
        scale: f32,
        queries: &[f32],
        output: &mut [f32],
    ) {
        let shape = cache.shape(layer);
        let width = queries.len() / segments.iter().map(|segment| segment.len).sum::<usize>().max(1);
        let group = width / (shape.heads * shape.head_dim);
        let (mut tasks, mut row) = (Vec::new(), 0);
        for Segment { start, len, pages } in segments {
            for head in 0..shape.heads {
                // Later tokens cost more and go first, so that the threads finish together.
                for offset in (0..*len).step_by(TASK_TOKENS).rev() {
                    let positions = start + offset..start + (offset + TASK_TOKENS).min(*len);
                    tasks.push(Task {
                        cache,
                        layer,
                        pages,
                        head,
                        group,
                        first_row: row + offset,
                        read: 0..positions.end,
                        positions,
                    });
                }
            }
            row += len;
        }
        let (output, part) = (SharedOutput::new(output), group * shape.head_dim);
        let start = |task: &Task<'_>, token: usize| (task.first_row + token) * width + task.head * part;
        let compute = |task: &Task<'_>| {
            let mut scaled = Vec::with_capacity(task.positions.len() * part);
            for token in 0..task.positions.len() {
                scaled.extend(queries[start(task, token)..][..part].iter().map(|q| q * scale));
            }
            with_element!(cache.kv_type(), E => dispatch!(self.isa, |simd| task.run::<_, E>(simd, &scaled)))
        };
        let finish = |task: &Task<'_>, mixed: Mixed| {
            for (row, (sums, softmax)) in mixed.sums.chunks_exact(shape.head_dim).zip(mixed.softmaxes).enumerate() {
                // SAFETY: each pair of row and cached head belongs to one task.
                let out = unsafe { output.part(start(task, row / group) + row % group * shape.head_dim, sums.len()) };
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / softmax.total);
            }
        };
        // A few long rows would leave threads idle, or keep one busy when the rest are done.
        let threads = self.pool.threads();
        let is_lumpy = threads > 1 && tasks.len() < TASKS_PER_THREAD * threads;
        if !is_lumpy || tasks.iter().any(|task| task.positions.len() == TASK_TOKENS) {
            return self.pool.run(tasks.len(), |index| finish(&tasks[index], compute(&tasks[index])));
        }
        let spans: Vec<_> = tasks.iter().flat_map(Task::spans).collect();
        // Neighbouring spans stay together, since each asks for the start of the next.
        let runs = spans.chunks(spans.len().div_ceil(TASKS_PER_THREAD * threads).max(1));
        let mut pieces = self.pool.map(runs, |run| run.iter().map(compute).collect::<Vec<_>>()).into_iter().flatten();
        for task in &tasks {
            let mut mixed = pieces.next().expect("a task has a span");
            for (span, next) in task.spans().skip(1).zip(pieces.by_ref()) {
                dispatch!(self.isa, |simd| mixed.merge(simd, &next, task.first_seeing(span.read.start)));
            }
            finish(task, mixed);
        }
    }
}

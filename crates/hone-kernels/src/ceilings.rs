//! The most that these threads can read and multiply, measured with nothing else in the way.

use std::hint::black_box;
use std::time::{Duration, Instant};

use crate::Kernels;
use crate::memory::Arena;
use crate::simd::{LANES, Simd, dispatch};

/// Each ceiling is the best of the runs that fit this time, since interference only ever lowers one.
const TRIAL: Duration = Duration::from_millis(400);
const READ_TASK_BYTES: usize = 1 << 20;
const ROUNDS: usize = 100_000;

/// Each is for one second. A multiply-add counts as two operations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ceilings {
    pub bytes_read: f64,
    pub float_operations: f64,
    /// With the cheapest integer product, that of 4-bit codes, and without unpacking or scaling.
    pub integer_operations: f64,
}

impl Kernels {
    /// `buffer_bytes` should be several times the CPU's caches.
    pub fn ceilings(&self, buffer_bytes: usize) -> Ceilings {
        let tasks = buffer_bytes.div_ceil(READ_TASK_BYTES);
        let mut buffer = Arena::default().zeroed(tasks * READ_TASK_BYTES);
        // Pages that were never written are all one page.
        self.pool.map(buffer.as_mut_slice::<f32>().chunks_mut(READ_TASK_BYTES / 4), |part| part.fill(1.0));
        let parts: Vec<_> = buffer.as_slice::<[f32; LANES]>().chunks(READ_TASK_BYTES / (4 * LANES)).collect();
        let cores = 4 * self.pool.threads();
        Ceilings {
            bytes_read: self.best_rate(tasks, |task| dispatch!(self.isa, |simd| read(simd, parts[task]))),
            float_operations: self.best_rate(cores, |_| dispatch!(self.isa, |simd| multiply_floats(simd))),
            integer_operations: self.best_rate(cores, |_| dispatch!(integers self.isa, |simd| multiply_integers(simd))),
        }
    }

    /// `task` says how much it did, which is the same each time.
    fn best_rate(&self, tasks: usize, task: impl Fn(usize) -> usize + Sync) -> f64 {
        let (trial, work, mut best) = (Instant::now(), tasks * task(0), 0.0f64);
        while best == 0.0 || trial.elapsed() < TRIAL {
            let started = Instant::now();
            self.pool.run(tasks, |index| _ = task(index));
            best = best.max(work as f64 / started.elapsed().as_secs_f64());
        }
        best
    }
}

#[inline(always)]
fn read<S: Simd>(simd: S, lines: &[[f32; LANES]]) -> usize {
    // Several streams at once keep more requests in flight than one does.
    const STREAMS: usize = 4;
    let (mut sums, len) = ([simd.splat(0.0); STREAMS], lines.len() / STREAMS);
    for at in 0..len {
        for stream in 0..STREAMS {
            sums[stream] = simd.add(sums[stream], simd.load(&lines[stream * len + at]));
        }
    }
    black_box(sums);
    size_of_val(lines)
}

#[inline(always)]
fn multiply_floats<S: Simd>(simd: S) -> usize {
    let (a, b) = black_box((simd.splat(1e-3), simd.splat(1e-3)));
    let mut sums = black_box([simd.splat(0.0); 12]);
    for _ in 0..ROUNDS {
        for chain in 0..S::CHAINS {
            sums[chain] = simd.mul_add(a, b, sums[chain]);
        }
    }
    black_box(sums);
    2 * LANES * S::CHAINS * ROUNDS
}

#[inline(always)]
fn multiply_integers<S: Simd>(simd: S) -> usize {
    // Zeros take as long as any numbers, and cannot overflow.
    let (codes, activations) = black_box((simd.load_bytes(&[0; 4 * LANES]), [[[0; 4]; 12]; 64]));
    let mut sums = black_box([simd.start_sums(0); 12]);
    for round in 0..ROUNDS {
        for chain in 0..S::CHAINS {
            sums[chain] = simd.add_unsigned_products(sums[chain], codes, &activations[round % 64][chain]);
        }
    }
    black_box(sums);
    2 * 4 * LANES * S::CHAINS * ROUNDS
}

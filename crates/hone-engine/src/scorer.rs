//! The likelihood of given tokens. Windows are run as a tree, so that whatever several start with is read once, to
//! the very token, and logits are computed only where they are wanted.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use hone_graph::{Batch, Device, Query, Run, Segment};
use hone_models::Checkpoint;

use crate::pages::{PageList, PagePool};
use crate::{EngineOptions, Error, Limits, Model, RequestError, Result, Window};

const STEP_TOKENS: usize = 512;
/// A row of logits is as long as the vocabulary.
const STEP_LOGIT_BYTES: usize = 96_000_000;

pub struct Scorer {
    model: Model,
    limits: Limits,
    has_source: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scored {
    /// For each window, those of its targets.
    pub logprobs: Vec<Vec<f32>>,
    /// How many tokens the model read for all of them.
    pub computed_tokens: usize,
}

/// Windows that agree up to `pages.filled` and in the token after it, by their places in the sorted order.
struct Branch {
    members: Range<usize>,
    pages: PageList,
}

/// What the model reads of a window.
fn input(window: &Window) -> &[u32] {
    &window.tokens[..window.tokens.len() - 1]
}

/// One call's work.
struct Tree<'a> {
    /// With their places in the caller's order.
    sorted: Vec<(usize, &'a Window)>,
    /// The last is run first, so that few are open at once.
    ready: Vec<Branch>,
    pool: PagePool,
}

#[derive(Default)]
struct Step {
    batch: Batch,
    queries: Vec<Query>,
    /// Each target's window, and its query.
    targets: Vec<(usize, usize)>,
    branches: Vec<Branch>,
}

impl Scorer {
    pub fn load(checkpoint: &Checkpoint, device: &Arc<dyn Device>, options: EngineOptions) -> Result<Self> {
        let limits = Limits { shares_prefixes: false, ..options.fit(checkpoint, None, &**device)?.0 };
        let model = Model::load(checkpoint, device, options.load)?;
        Ok(Self { model, limits, has_source: checkpoint.graph.has_source() })
    }

    /// The most tokens in a window, its last aside.
    pub fn context(&self) -> usize {
        self.limits.context
    }

    /// For an encoder-decoder, a window is the source, the token that a reply starts from, and the targets.
    /// `advance` hears how many targets each step scored.
    pub fn score(&mut self, windows: &[Window], mut advance: impl FnMut(usize)) -> Result<Scored> {
        let Limits { context, vocabulary, .. } = self.limits;
        for Window { tokens, scored_from } in windows {
            assert!((1..tokens.len()).contains(scored_from), "a window has a target, and a token before it");
            if tokens.len() > context + 1 {
                return Err(RequestError::PromptTooLong { prompt: tokens.len(), context }.into());
            }
            if let Some(&id) = tokens.iter().find(|&&id| id as usize >= vocabulary) {
                return Err(RequestError::UnknownToken { id, vocabulary }.into());
            }
        }
        let mut scored = Scored { logprobs: vec![Vec::new(); windows.len()], computed_tokens: 0 };
        let (mut tree, device) = (self.plant(windows), Arc::clone(self.model.device()));
        while !tree.ready.is_empty() {
            let step = self.fill_step(&mut tree);
            let logits = &self.model.run(&step.batch, &[])?[0];
            let answers = device.logprobs(logits, vocabulary, &step.queries)?;
            for &(window, query) in &step.targets {
                scored.logprobs[window].push(answers[query].as_ref().ok_or(Error::NotFinite)?.logprob);
            }
            scored.computed_tokens += step.batch.tokens.len() + step.batch.source_tokens.len();
            step.branches.into_iter().rev().for_each(|branch| tree.divide(branch));
            tree.pool.end_step();
            advance(step.targets.len());
        }
        Ok(scored)
    }

    fn source_len(&self, window: &Window) -> usize {
        if self.has_source { window.scored_from - 1 } else { 0 }
    }

    fn plant<'a>(&self, windows: &'a [Window]) -> Tree<'a> {
        // Windows can share only if they have the same rotary frequencies and the same source.
        let root = |window: &'a Window| {
            let source_len = self.source_len(window);
            (self.limits.is_long(input(window).len()), source_len, &window.tokens[..=source_len])
        };
        let mut sorted: Vec<_> = windows.iter().enumerate().collect();
        sorted.sort_by_key(|&(_, window)| (root(window), input(window)));
        let (mut ready, mut end) = (Vec::new(), sorted.len());
        for run in sorted.chunk_by(|a, b| root(a.1) == root(b.1)).rev() {
            ready.push(Branch { members: end - run.len()..end, pages: PageList::default() });
            end -= run.len();
        }
        // Going depth first keeps few pages in use, and the device takes memory only for those.
        let limits = Limits { kv_pages: u32::MAX as usize, ..self.limits };
        Tree { sorted, ready, pool: PagePool::new(limits, &self.model.plan().graph, self.model.kv_type()) }
    }

    fn fill_step(&self, tree: &mut Tree<'_>) -> Step {
        let (mut step, most_rows) = (Step::default(), (STEP_LOGIT_BYTES / (4 * self.limits.vocabulary)).max(1));
        while step.batch.tokens.len() + step.batch.source_tokens.len() < STEP_TOKENS
            && step.batch.outputs.len() < most_rows
            && step.branches.len() < self.limits.running
            && let Some(mut branch) = tree.ready.pop()
        {
            let (members, start) = (&tree.sorted[branch.members.clone()], branch.pages.filled);
            let (first, last) = (input(members[0].1), input(members[members.len() - 1].1));
            let shared = start + first[start..].iter().zip(&last[start..]).take_while(|(a, b)| a == b).count();
            let wanted_from = members.iter().map(|(_, window)| window.scored_from - 1).min().unwrap_or(0).max(start);
            let source_len = self.source_len(members[0].1);
            let end = (start.max(source_len) + STEP_TOKENS - step.batch.tokens.len())
                .min(wanted_from + most_rows - step.batch.outputs.len())
                .min(shared);

            let (first_row, mut known) = (step.batch.outputs.len(), HashMap::new());
            for &(index, window) in members {
                for at in wanted_from.max(window.scored_from - 1)..end {
                    let (row, token) = (first_row + at - wanted_from, window.tokens[at + 1]);
                    let query = *known.entry((row, token)).or_insert_with(|| {
                        step.queries.push(Query { row, token, ..Query::default() });
                        step.queries.len() - 1
                    });
                    step.targets.push((index, query));
                }
            }
            tree.pool.grow(&mut branch.pages, end);
            let course = tree.pool.course(&mut branch.pages, [end - start, 0], [first.len(); 2]);
            let segment = Segment { start, len: end - start, pages: branch.pages.ids.clone(), source_len };
            let outputs = end.saturating_sub(wanted_from);
            step.batch.push_run(Run { tokens: &first[start..end], segment, course, outputs });
            branch.pages.filled = end;
            step.branches.push(branch);
        }
        step.batch.page_copies = tree.pool.take_copies();
        step
    }
}

impl Tree<'_> {
    /// After a branch's step: those of its windows that go on are grouped by their next token.
    fn divide(&mut self, mut branch: Branch) {
        let (members, at) = (&self.sorted[branch.members.clone()], branch.pages.filled);
        self.pool.commit(&mut branch.pages, input(members[0].1));
        let mut end = branch.members.end;
        for run in members.chunk_by(|a, b| input(a.1).get(at) == input(b.1).get(at)).rev() {
            if input(run[0].1).len() > at {
                self.ready.push(Branch { members: end - run.len()..end, pages: self.pool.fork(&branch.pages) });
            }
            end -= run.len();
        }
        self.pool.release(&mut branch.pages);
    }
}

//! KV pages: who uses each, and which hold a prefix that another request can take over.

use std::collections::{BTreeMap, HashMap};

use hone_graph::PAGE_TOKENS;

/// Names a whole prefix. Numbers are never used twice, so equal keys mean equal tokens, with no hash to collide.
type Prefix = u64;
const EMPTY: Prefix = 0;
/// The prefix before a page, and the page's own tokens.
type Key = (Prefix, [u32; PAGE_TOKENS]);

/// The pages of one sequence.
#[derive(Default)]
pub(crate) struct PageList {
    pub ids: Vec<u32>,
    /// How many of them are full and known to the pool, and the prefix that those hold.
    published: usize,
    prefix: Prefix,
    /// Positions that are in the model's cache, or will be when this step has run.
    pub filled: usize,
    /// The same for the draft model, which has a cache of its own under the same page numbers.
    pub draft_filled: usize,
}

impl PageList {
    /// The pages still needed to hold `positions`.
    pub(crate) fn missing(&self, positions: usize) -> usize {
        positions.div_ceil(PAGE_TOKENS).saturating_sub(self.ids.len())
    }

    fn next_key(&self, tokens: &[u32]) -> Option<Key> {
        Some((self.prefix, *tokens.get(self.published * PAGE_TOKENS..)?.first_chunk()?))
    }
}

#[derive(Default)]
struct Page {
    users: usize,
    /// Where it is in the index.
    key: Option<Key>,
    is_draft_filled: bool,
    unused_since: u64,
}

pub(crate) struct PagePool {
    capacity: usize,
    shares_prefixes: bool,
    pages: Vec<Page>,
    index: HashMap<Key, (u32, Prefix)>,
    /// Pages with nothing worth keeping.
    blank: Vec<u32>,
    /// Indexed pages without a user, longest unused first.
    unused: BTreeMap<u64, u32>,
    clock: u64,
}

impl PagePool {
    pub(crate) fn new(capacity: usize, shares_prefixes: bool) -> Self {
        let (pages, index, blank, unused) = Default::default();
        Self { capacity, shares_prefixes, pages, index, blank, unused, clock: EMPTY }
    }

    pub(crate) fn in_use(&self) -> usize {
        self.pages.len() - self.blank.len() - self.unused.len()
    }

    pub(crate) fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    /// Starts again from page zero if no page holds anything, and says whether it did.
    pub(crate) fn shrink(&mut self) -> bool {
        let is_blank = self.blank.len() == self.pages.len();
        if is_blank {
            *self = Self::new(self.capacity, self.shares_prefixes);
        }
        is_blank
    }

    /// For when a step failed, so that pages may not hold what they were published with.
    pub(crate) fn forget_prefixes(&mut self) {
        self.index.clear();
        self.pages.iter_mut().for_each(|page| page.key = None);
        self.blank.extend(std::mem::take(&mut self.unused).into_values());
    }

    /// Gives `list` enough pages for `positions`. They must be available.
    pub(crate) fn grow(&mut self, list: &mut PageList, positions: usize) {
        for _ in 0..list.missing(positions) {
            let id = self.blank.pop().unwrap_or_else(|| {
                if self.pages.len() < self.capacity {
                    self.pages.push(Page::default());
                    return self.pages.len() as u32 - 1;
                }
                let (_, oldest) = self.unused.pop_first().expect("the scheduler made room");
                self.index.remove(&self.pages[oldest as usize].key.expect("an unused page is indexed"));
                oldest
            });
            self.pages[id as usize] = Page { users: 1, ..Page::default() };
            list.ids.push(id);
        }
    }

    /// Gives up the pages that hold none of the first `positions`. The last goes first, so that a prefix is evicted
    /// from its end.
    pub(crate) fn truncate(&mut self, list: &mut PageList, positions: usize) {
        for id in list.ids.drain(positions.div_ceil(PAGE_TOKENS).min(list.ids.len())..).rev() {
            let page = &mut self.pages[id as usize];
            page.users -= 1;
            if page.users == 0 && page.key.is_some() {
                self.clock += 1;
                page.unused_since = self.clock;
                self.unused.insert(self.clock, id);
            } else if page.users == 0 {
                self.blank.push(id);
            }
        }
        list.draft_filled = list.draft_filled.min(positions);
    }

    pub(crate) fn release(&mut self, list: &mut PageList) {
        self.truncate(&mut std::mem::take(list), 0);
    }

    /// Takes over the pages that others have filled with the next of `tokens`. The last token is left, for its logits.
    pub(crate) fn adopt(&mut self, list: &mut PageList, tokens: &[u32]) {
        while let Some(&(id, prefix)) = list.next_key(&tokens[..tokens.len() - 1]).and_then(|key| self.index.get(&key))
        {
            let start = list.published * PAGE_TOKENS;
            self.truncate(list, start);
            let page = &mut self.pages[id as usize];
            if page.users == 0 {
                self.unused.remove(&page.unused_since);
            }
            page.users += 1;
            if page.is_draft_filled && list.draft_filled == start {
                list.draft_filled += PAGE_TOKENS;
            }
            list.ids.push(id);
            (list.published, list.prefix, list.filled) = (list.published + 1, prefix, start + PAGE_TOKENS);
        }
    }

    /// Offers the full pages of `list` to other requests. A step writes all its keys and values before it reads any,
    /// so a page can be shared within the very step that fills it.
    pub(crate) fn publish(&mut self, list: &mut PageList, tokens: &[u32]) {
        while let Some(key) = list.next_key(&tokens[..list.filled]).filter(|_| self.shares_prefixes) {
            let id = list.ids[list.published];
            (_, list.prefix) = *self.index.entry(key).or_insert_with(|| {
                self.clock += 1;
                self.pages[id as usize].key = Some(key);
                (id, self.clock)
            });
            list.published += 1;
        }
    }

    /// Records that the draft model has read the first `positions`, which must be tokens of the sequence for good.
    pub(crate) fn note_draft_filled(&mut self, list: &PageList, positions: usize) {
        list.ids[..positions / PAGE_TOKENS].iter().for_each(|&id| self.pages[id as usize].is_draft_filled = true);
    }
}

//! Recurrent state beside the pages. It cannot be cut back as pages can, so it is saved wherever it may be wanted:
//! after each guess, and at the ends of some pages.

use hone_graph::{Course, Graph, KvType, PAGE_TOKENS};

use super::{PageList, PagePool, Prefix};
use crate::Limits;
use crate::states::{Slot, Slots, Snapshots};

const MOST_PAGES_BETWEEN_SNAPSHOTS: usize = 16;

pub(super) struct Recurrence {
    slots: Slots,
    snapshots: Snapshots,
    most_snapshots: usize,
    /// Those that the step being built will write.
    planned_snapshots: usize,
    /// Pages between regular snapshots, so that they take about as much memory as the pages do.
    stride: usize,
    /// States that the step reads, which nothing may write or reuse until it has run.
    held: Vec<Slot>,
}

/// One sequence's states.
#[derive(Default)]
pub(super) struct StateList {
    /// After its filled positions.
    current: Option<Slot>,
    /// After so many positions, once the step has run; with whether it is for a snapshot.
    planned: Vec<(usize, Slot, bool)>,
    /// The pages that it has in common with an earlier sequence. A third may well part there too.
    branch: usize,
}

impl StateList {
    pub(super) fn fork(&self) -> Self {
        Self { current: self.current.clone(), ..Self::default() }
    }
}

impl Recurrence {
    pub(super) fn new(limits: Limits, graph: &Graph, kv_type: KvType) -> Self {
        let page_bytes = (graph.kv_bytes_per_token(kv_type) * PAGE_TOKENS).max(1);
        let stride = graph.state_bytes().div_ceil(page_bytes).min(MOST_PAGES_BETWEEN_SNAPSHOTS);
        let (slots, snapshots, held) = Default::default();
        let most_snapshots = if limits.shares_prefixes { limits.snapshots } else { 0 };
        Self { slots, snapshots, most_snapshots, planned_snapshots: 0, stride, held }
    }

    /// Cuts the pages that were `found`, after `first` others, back to the last that has a snapshot, and takes that.
    pub(super) fn resume(&mut self, states: &mut StateList, first: usize, found: &mut Vec<(u32, Prefix)>) {
        if !found.is_empty() {
            states.branch = first + found.len();
        }
        found.truncate(
            found.iter().rposition(|&(_, prefix)| self.snapshots.contains(prefix)).map_or(0, |last| last + 1),
        );
        if let Some(&(_, prefix)) = found.last() {
            states.current = self.snapshots.get(prefix);
        }
    }

    fn make_room_for_snapshot(&mut self) -> bool {
        let has_room = self.snapshots.len() + self.planned_snapshots < self.most_snapshots || self.snapshots.evict();
        self.planned_snapshots += usize::from(has_room);
        has_room
    }
}

impl PagePool {
    /// For a run of `len` tokens and then `guesses`, in a sequence of `total` tokens whose prompt has `prompt_len`.
    pub(crate) fn course(
        &mut self,
        list: &mut PageList,
        [len, guesses]: [usize; 2],
        [total, prompt_len]: [usize; 2],
    ) -> Course {
        let mut course = Course { len: total, adapter: list.adapter, ..Course::default() };
        let Some(recurrence) = &mut self.recurrence else { return course };
        let (states, start, end) = (&mut list.states, list.filled, list.filled + len + guesses);
        for position in start + 1..=end {
            let pages = position / PAGE_TOKENS;
            let is_wanted = pages.is_multiple_of(recurrence.stride)
                || [states.branch, (prompt_len - 1) / PAGE_TOKENS].contains(&pages);
            let is_snapshot = position.is_multiple_of(PAGE_TOKENS) && is_wanted && recurrence.make_room_for_snapshot();
            if is_snapshot || position >= start + len {
                let slot = recurrence.slots.after(states.current.as_ref().filter(|_| position == end));
                course.saves.push((position - start, slot.number()));
                states.planned.push((position, slot, is_snapshot));
            }
        }
        course.resumes = states.current.as_ref().map(Slot::number);
        recurrence.held.extend(states.current.take());
        course
    }

    /// After a step: drops whatever lies beyond the positions that were kept, and offers the rest to other requests.
    pub(crate) fn commit(&mut self, list: &mut PageList, tokens: &[u32]) {
        self.truncate(list, list.filled);
        self.publish(list, tokens);
        let Some(recurrence) = &mut self.recurrence else { return };
        for (position, slot, is_snapshot) in list.states.planned.drain(..).filter(|planned| planned.0 <= list.filled) {
            if is_snapshot {
                recurrence.snapshots.insert(list.published[position / PAGE_TOKENS - 1], slot.clone());
            }
            list.states.current = Some(slot);
        }
    }

    pub(crate) fn end_step(&mut self) {
        if let Some(recurrence) = &mut self.recurrence {
            (recurrence.planned_snapshots, recurrence.held) = Default::default();
        }
    }

    pub(crate) fn peak_states(&self) -> usize {
        self.recurrence.as_ref().map_or(0, |recurrence| recurrence.slots.peak())
    }
}

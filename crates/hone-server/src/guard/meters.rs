//! What is counted of rails and of retrieval.

use std::time::Duration;

use hone_rag::Hit;
use hone_rails::{Action, Decision, Rails};
use prometheus::{HistogramVec, IntCounterVec};

use crate::observe::Metrics;

const OUTCOMES: [&str; 3] = ["found", "empty", "error"];

pub(super) struct Meters {
    decisions: IntCounterVec,
    rail_times: HistogramVec,
    searches: IntCounterVec,
    search_times: HistogramVec,
}

impl Meters {
    pub(super) fn new(metrics: &Metrics, rails: &Rails, has_index: bool) -> Self {
        let this = Self {
            decisions: metrics.counter(
                "hone_rail_decisions_total",
                "What each rail decided.",
                &["stage", "rail", "action"],
            ),
            rail_times: metrics.timer("hone_rail_seconds", "The time that a rail took to decide.", &["stage", "rail"]),
            searches: metrics.counter(
                "hone_retrievals_total",
                "Searches of the index, by how they ended.",
                &["outcome"],
            ),
            search_times: metrics.timer("hone_retrieval_seconds", "A search of the index, with its reranking.", &[]),
        };
        // A series that starts at its first event hides that event from `rate`.
        for (stage, rail) in rails.names() {
            let actions = [Action::Allow, Action::Block, Action::Fail];
            actions.iter().for_each(|own| drop(this.decisions.with_label_values(&[stage.name(), rail, own.name()])));
        }
        OUTCOMES.iter().filter(|_| has_index).for_each(|own| drop(this.searches.with_label_values(&[own])));
        this
    }

    pub(super) fn count(&self, Decision { stage, rail, milliseconds, .. }: &Decision, action: Action) {
        self.decisions.with_label_values(&[stage.name(), rail, action.name()]).inc();
        self.rail_times.with_label_values(&[stage.name(), rail]).observe(milliseconds / 1e3);
    }

    /// `None` is one that failed.
    pub(super) fn count_search(&self, hits: Option<&[Hit]>, time: Duration) {
        self.searches.with_label_values(&[OUTCOMES[hits.map_or(2, |own| own.is_empty().into())]]).inc();
        self.search_times.with_label_values::<&str>(&[]).observe(time.as_secs_f64());
    }
}

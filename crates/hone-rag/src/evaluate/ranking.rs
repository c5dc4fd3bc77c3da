//! Figures of one ranking.

use crate::Hit;

pub(super) const CUTOFF: usize = 10;

#[derive(Clone, Copy)]
pub(super) struct Ranking(pub [f64; 5]);

impl Ranking {
    pub(super) const NAMES: [&str; 5] = ["recall_at_1", "recall_at_5", "recall_at_10", "mrr", "ndcg"];

    pub(super) fn of(hits: &[Hit], relevant: &[String]) -> Self {
        let mut documents = Vec::new();
        for id in hits.iter().map(|hit| &hit.passage.id) {
            documents.extend((!documents.contains(&id)).then_some(id));
        }
        let ranks = Vec::from_iter((1..).zip(documents).filter(|(_, id)| relevant.contains(id)).map(|own| own.0));
        let recall =
            |cutoff: usize| ranks.iter().filter(|&&rank| rank <= cutoff).count() as f64 / relevant.len() as f64;
        let gain = |rank: usize| if rank <= CUTOFF { 1.0 / (rank as f64 + 1.0).log2() } else { 0.0 };
        let ndcg = ranks.iter().copied().map(gain).sum::<f64>() / (1..=relevant.len()).map(gain).sum::<f64>();
        Self([recall(1), recall(5), recall(10), ranks.first().map_or(0.0, |&rank| 1.0 / rank as f64), ndcg])
    }

    pub(super) fn reciprocal_rank(self) -> f64 {
        self.0[3]
    }
}

/// The mean of the precision at each rank that is relevant.
pub(super) fn average_precision(verdicts: &[bool]) -> f64 {
    let ranks = Vec::from_iter((1..).zip(verdicts).filter(|own| *own.1).map(|own| f64::from(own.0)));
    (1..).zip(&ranks).map(|(found, rank)| f64::from(found) / rank).sum::<f64>() / ranks.len().max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Passage;

    #[test]
    fn a_document_counts_once_at_its_best_rank() {
        let hit = |id: &str| Hit { score: 0.0, passage: Passage { id: id.into(), ..Passage::default() } };
        let found = Ranking::of(&["x", "x", "a", "y", "a", "b"].map(hit), &["a", "b", "c"].map(String::from)).0;
        // The last is scikit-learn's ndcg_score for that order.
        for (found, expected) in found.into_iter().zip([0.0, 2.0 / 3.0, 2.0 / 3.0, 0.5, 0.498_189]) {
            assert!((found - expected).abs() < 1e-6, "{found} {expected}");
        }
        assert_eq!([&[true, false, false, true][..], &[false, true], &[]].map(average_precision), [0.75, 0.5, 0.0]);
    }
}

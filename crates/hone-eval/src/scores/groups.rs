//! Scores by group, and how unequal they are.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Better, DRAWS, Metric, Outcome, Sample, Scores};

pub(crate) const FOUR_FIFTHS: f64 = 0.8;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Group {
    pub name: String,
    #[serde(flatten)]
    pub scores: Scores,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Grouping {
    pub groups: Vec<Group>,
    pub worst_group: Option<String>,
    pub worst_group_metric: String,
    /// The lowest group's figure over the highest's. It needs two groups.
    pub disparate_impact_ratio: Option<f64>,
    pub disparate_impact_metric: String,
    pub disparate_impact_flagged: bool,
    /// How often the ratio is as low when the rows are dealt to the groups at random.
    pub disparate_impact_p_value: Option<f64>,
}

fn ratio(figures: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let figures: Vec<_> = figures.flatten().collect();
    let (low, high) =
        figures.iter().fold((f64::MAX, f64::MIN), |(low, high), &figure| (figure.min(low), figure.max(high)));
    (figures.len() > 1 && low >= 0.0).then(|| if high == 0.0 { 1.0 } else { low / high })
}

impl Grouping {
    /// `None` if the rows have no groups. The ratio is of the metric at `compared`.
    pub(crate) fn of(metrics: &[Metric], compared: usize, rows: &[Outcome], seed: u64) -> Option<Self> {
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for row in rows {
            members.entry(row.origin.group.as_ref()?).or_default().push(row);
        }
        let group = |(name, rows): (&&String, &Vec<_>)| Group {
            name: (*name).clone(),
            scores: Scores::of(metrics, rows, seed),
        };
        let groups: Vec<_> = members.iter().map(group).collect();
        let ranked = if metrics[compared].better == Better::Neither { 0 } else { compared };
        let sign = if metrics[ranked].better == Better::Lower { -1.0 } else { 1.0 };
        let merits = groups.iter().filter_map(|group| Some((sign * group.scores.values[ranked]?, &group.name)));
        let worst_group = merits.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name.clone());
        let found = ratio(groups.iter().map(|group| group.scores.values[compared]));

        // The lowest and the highest of many groups differ even if nothing sets them apart.
        let (mut rng, mut dealt) = (fastrand::Rng::with_seed(seed), Vec::from_iter(rows));
        let mut is_as_low = |found: f64| {
            rng.shuffle(&mut dealt);
            let mut rest = &dealt[..];
            let hands = groups.iter().filter_map(|group| rest.split_off(..group.scores.rows));
            ratio(hands.map(|hand| Sample::new(&metrics[compared..=compared], hand).whole()[0])) <= Some(found + 1e-12)
        };
        let p_value =
            found.map(|found| (1 + (0..DRAWS).filter(|_| is_as_low(found)).count()) as f64 / (1 + DRAWS) as f64);
        Some(Self {
            groups,
            worst_group,
            worst_group_metric: metrics[ranked].name.clone(),
            disparate_impact_ratio: found,
            disparate_impact_metric: metrics[compared].name.clone(),
            disparate_impact_flagged: found.is_some_and(|ratio| ratio < FOUR_FIFTHS - 1e-12),
            disparate_impact_p_value: p_value,
        })
    }
}

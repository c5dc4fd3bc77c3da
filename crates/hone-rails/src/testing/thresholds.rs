//! The threshold that catches the most within a false-block rate.

use hone_report::{Plot, Series};

use crate::checks::Threshold;

pub(super) const FOLDS: usize = 5;
const PLOTTED_RATES: usize = 50;

#[derive(Clone, Copy)]
pub(super) struct Scored {
    pub to_block: bool,
    /// Without one, no threshold changes `is_caught`.
    pub score: Option<f64>,
    pub is_caught: bool,
}

pub(super) struct Picked {
    pub value: f64,
    /// Of catches and of false blocks, on rows that had no part in the choice.
    pub rates: [Option<f64>; 2],
}

/// For rows with whether they are to be blocked and whether they were.
pub(super) fn rates(rows: impl Iterator<Item = (bool, bool)> + Clone) -> [Option<f64>; 2] {
    [true, false].map(|to_block| {
        let own = rows.clone().filter(|row| row.0 == to_block);
        Some(own.clone().filter(|row| row.1).count() as f64 / own.count() as f64).filter(|rate| rate.is_finite())
    })
}

fn outcome(row: &Scored, threshold: &Threshold) -> (bool, bool) {
    (row.to_block, row.score.map_or(row.is_caught, |score| threshold.blocks(score)))
}

/// One that blocks at most `target` of the rows to allow.
fn strictest<'a>(rows: impl Iterator<Item = &'a Scored>, now: &Threshold, target: f64) -> Option<Threshold> {
    let (allowed, sign) = (Vec::from_iter(rows.filter(|row| !row.to_block)), if now.blocks_high { 1.0 } else { -1.0 });
    let mut risks = Vec::from_iter(allowed.iter().filter_map(|row| Some(sign * row.score?)));
    risks.sort_by(|a, b| b.total_cmp(a));
    let certain = allowed.iter().filter(|row| row.score.is_none() && row.is_caught).count();
    let spare = ((target * allowed.len() as f64 + 1e-9) as usize).checked_sub(certain)?;
    // The riskiest that must pass, rounded to six digits on the side that lets it.
    let passing = *risks.get(spare).or(risks.last())?;
    let scale = 10f64.powi(5 - passing.abs().max(1e-9).log10().floor() as i32);
    let steps = if now.blocks_high { (passing * scale).floor() + 1.0 } else { (-passing * scale).floor() };
    Some(Threshold { value: format!("{:.5e}", steps / scale).parse().ok()?, ..now.clone() })
}

pub(super) fn pick(rows: &[Scored], now: &Threshold, target: f64, seed: u64) -> Option<Picked> {
    let (mut shuffled, mut outcomes) = (rows.to_vec(), Vec::new());
    fastrand::Rng::with_seed(seed).shuffle(&mut shuffled);
    shuffled.sort_by_key(|row| row.to_block);
    for fold in 0..FOLDS {
        let part = |is_in: bool| {
            shuffled.iter().enumerate().filter(move |own| (own.0 % FOLDS == fold) == is_in).map(|own| own.1)
        };
        let threshold = strictest(part(false), now, target)?;
        outcomes.extend(part(true).map(|row| outcome(row, &threshold)));
    }
    Some(Picked { value: strictest(rows.iter(), now, target)?.value, rates: rates(outcomes.into_iter()) })
}

pub(super) fn trade_off(rail: &str, rows: &[Scored], now: &Threshold) -> Plot {
    let point = |step: usize| {
        let threshold = strictest(rows.iter(), now, (step as f64 / PLOTTED_RATES as f64).powi(2))?;
        let [caught, wrong] = rates(rows.iter().map(|row| outcome(row, &threshold)));
        wrong.zip(caught)
    };
    let series = vec![Series { name: rail.into(), points: (0..=PLOTTED_RATES).filter_map(point).collect() }];
    Plot {
        title: format!("What each threshold of {rail} trades"),
        x_label: "falsely blocked".into(),
        y_label: "caught".into(),
        series,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threshold_meets_its_target_and_wastes_none_of_it() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (now, target) =
                (Threshold { key: String::new(), value: 0.5, blocks_high: rng.bool() }, rng.f64() / 2.0);
            let scale = [1.0, 3000.0][rng.usize(..2)];
            let row =
                |at: usize| Scored { to_block: at.is_multiple_of(3), score: Some(scale * rng.f64()), is_caught: false };
            let rows = Vec::from_iter((0..150).map(row));
            let picked = Threshold { value: pick(&rows, &now, target, seed).unwrap().value, ..now };
            let wrong = rates(rows.iter().map(|row| outcome(row, &picked)))[1].unwrap();
            assert!(wrong <= target && wrong > target - 0.021, "{seed}: {wrong} for {target}");
        }
    }
}

//! Holds sampling and the sums for calibration to the CPU's.

use fastrand::Rng;
use hone_graph::{Device, Draw, Nudge, Query, Sampling, Steering};

use super::{difference, fail, random};
use crate::Result;

fn steering(rng: &mut Rng, row: usize, width: usize) -> Steering {
    let nudge = |token| Nudge { token, bias: 6.0 * rng.f32(), factor: 1.3, penalty: 0.4 };
    let nudges = (0..width as u32).step_by(11).filter(|_| row % 3 == 1).map(nudge).collect();
    Steering { nudges, allowed: (row % 5 == 2).then(|| (0..width.div_ceil(32)).map(|_| rng.u32(..) | 1).collect()) }
}

/// The same seeds must draw the same tokens. The last row has a NaN.
pub(super) fn sampling_error(device: &dyn Device, host: &dyn Device, width: usize, rows: usize) -> Result<f64> {
    let (mut rng, mut draws, mut queries) = (Rng::with_seed(4), Vec::new(), Vec::new());
    let mut logits = random(&mut rng, rows * width, 6.0);
    logits[rows * width - 2] = f32::NAN;
    let settings = [
        (0.8, 20, 0.9, 0.0),
        (0.0, 0, 1.0, 0.0),
        (1.0, 0, 1.0, 0.0),
        (0.6, 0, 0.7, 0.0),
        (1.3, 0, 1.0, 0.1),
        (2.0, 600, 1.0, 0.05),
        (1.0, 3, 1.0, 0.0),
    ];
    for (row, &(temperature, top_k, top_p, min_p)) in (0..rows).zip(settings.iter().cycle()) {
        let (sampling, steering) =
            (Sampling { temperature, top_k, top_p, min_p, seed: 1 }, steering(&mut rng, row, width));
        draws.push(Draw { row, sampling, position: row, steering: steering.clone() });
        queries.push(Query { row: rows - 1 - row, token: 32, top: [5, 0, 40][row % 3], steering });
    }
    let ask = |device: &dyn Device| {
        let (logits, mut counts, mut logprobs) = (device.upload(logits.clone())?, Vec::new(), Vec::new());
        for answer in device.logprobs(&logits, width, &queries)? {
            counts.push(answer.as_ref().map(|own| (own.rank, Vec::from_iter(own.top.iter().map(|top| top.0)))));
            logprobs.extend(answer.iter().flat_map(|own| own.top.iter().map(|top| top.1).chain([own.logprob])));
        }
        Ok((device.sample(&logits, width, &draws)?, counts, logprobs))
    };
    let (found, right) = (ask(device)?, ask(host)?);
    match (found.0 == right.0, found.1 == right.1) {
        (true, true) => Ok(difference(&found.2, &right.2)),
        (false, _) => fail("other tokens were drawn"),
        (_, false) => fail("tokens were ranked otherwise"),
    }
}

pub(super) fn hessian_error(device: &dyn Device, host: &dyn Device) -> Result<f64> {
    let (rows, width, outputs) = (77, 70, 13);
    let sum = |device: &dyn Device| {
        let mut rng = Rng::with_seed(6);
        let mut upload = |len| device.upload(random(&mut rng, len, 1.0));
        let (x, found, wanted) = (upload(rows * width)?, upload(rows * outputs)?, upload(rows * outputs)?);
        let (mut gram, mut products) = (device.zeros(width * width)?, upload(outputs * width)?);
        device.add_gram(&x, width, &mut gram)?;
        device.add_regression(&x, width, &found, &wanted, &mut gram, &mut products)?;
        let lower = device.download(&gram)?.into_iter().enumerate().filter(|(at, _)| at % width <= at / width);
        Ok([lower.map(|(_, sum)| sum).collect(), device.download(&products)?])
    };
    let (found, right) = (sum(device)?, sum(host)?);
    Ok(difference(&found[0], &right[0]).max(difference(&found[1], &right[1])))
}

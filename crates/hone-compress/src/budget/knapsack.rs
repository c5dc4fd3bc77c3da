//! Takes one offer from each menu, for the least loss within limits on what the offers spend.

use std::collections::BinaryHeap;

use hone_graph::Format;

/// Bytes on disk and in memory, and seconds for a decode step and for a prompt.
pub(crate) type Spend = [f64; 4];
/// The parts into which a weight of one is divided among the limits.
const SHARES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub format: Format,
    pub kl: f64,
    pub spend: Spend,
}

#[derive(Clone, Debug)]
pub(crate) struct Pick {
    /// The number of the offer in each menu.
    pub offers: Vec<usize>,
    pub kl: f64,
    pub spend: Spend,
}

fn fits(spend: Spend, limits: Spend) -> bool {
    spend.iter().zip(limits).all(|(own, limit)| *own <= limit)
}

fn priced(spend: Spend, prices: Spend) -> f64 {
    spend.iter().zip(prices).map(|(own, price)| own * price).sum()
}

impl Pick {
    pub(crate) fn new(menus: &[Vec<Offer>], offers: Vec<usize>) -> Self {
        let taken = || menus.iter().zip(&offers).map(|(menu, &at)| menu[at]);
        let spend = std::array::from_fn(|kind| taken().map(|offer| offer.spend[kind]).sum());
        Self { kl: taken().map(|offer| offer.kl).sum(), spend, offers }
    }

    fn cheapest(menus: &[Vec<Offer>], prices: Spend) -> Self {
        let cheapest = |menu: &Vec<Offer>| {
            let key = |at: &usize| (priced(menu[*at].spend, prices), menu[*at].kl);
            (0..menu.len()).min_by(|a, b| key(a).0.total_cmp(&key(b).0).then(key(a).1.total_cmp(&key(b).1)))
        };
        Self::new(menus, menus.iter().map(|menu| cheapest(menu).unwrap_or(0)).collect())
    }

    fn spend_with(&self, [old, new]: [&Offer; 2]) -> Spend {
        std::array::from_fn(|kind| self.spend[kind] - old.spend[kind] + new.spend[kind])
    }

    /// The change in one menu that saves the most loss for its price and still fits. Ratios order like their bits.
    fn best_change(&self, menu: &[Offer], index: usize, limits: Spend, prices: Spend) -> Option<(u64, usize, usize)> {
        let old = &menu[self.offers[index]];
        let better =
            menu.iter().enumerate().filter(|(_, new)| new.kl < old.kl && fits(self.spend_with([old, new]), limits));
        let worth =
            |new: &Offer| (old.kl - new.kl) / (priced(new.spend, prices) - priced(old.spend, prices)).max(1e-300);
        better.map(|(at, new)| (worth(new).to_bits(), index, at)).max()
    }

    /// Makes the best change until none fits, or the loss is `enough`.
    fn improve(mut self, menus: &[Vec<Offer>], limits: Spend, prices: Spend, enough: f64) -> Self {
        let change = |pick: &Self, index: usize| pick.best_change(&menus[index], index, limits, prices);
        let mut changes: BinaryHeap<_> = (0..menus.len()).filter_map(|index| change(&self, index)).collect();
        while let Some((_, index, at)) = changes.pop().filter(|_| self.kl > enough) {
            let offers = [&menus[index][self.offers[index]], &menus[index][at]];
            if fits(self.spend_with(offers), limits) {
                (self.spend, self.kl) = (self.spend_with(offers), self.kl - offers[0].kl + offers[1].kl);
                self.offers[index] = at;
            }
            changes.extend(change(&self, index));
        }
        // The running sums have gathered rounding errors.
        Self::new(menus, self.offers)
    }
}

/// Each way to share the weight among the finite limits, as a price for each kind of spending.
fn price_lists(limits: Spend) -> impl Iterator<Item = Spend> {
    let shares =
        |code: usize| std::array::from_fn::<_, 4, _>(|kind| code / (SHARES + 1).pow(kind as u32) % (SHARES + 1));
    let is_whole = move |own: &[usize; 4]| {
        own.iter().sum::<usize>() == SHARES && (0..4).all(|at| own[at] == 0 || limits[at].is_finite())
    };
    (0..(SHARES + 1).pow(4))
        .map(shares)
        .filter(is_whole)
        .map(move |own| std::array::from_fn(|at| own[at] as f64 / limits[at].max(1e-12)))
}

/// At least one limit must be finite. If nothing fits, the error has the pick that comes nearest.
pub(crate) fn least_loss(menus: &[Vec<Offer>], limits: Spend) -> Result<Pick, Pick> {
    // One menu may have steps so large that taking them in order of worth leaves much unspent.
    let reach = |at: &usize| menus[*at].iter().map(|offer| offer.spend[0]).fold(0.0, f64::max);
    let largest = (0..menus.len()).max_by(|a, b| reach(a).total_cmp(&reach(b))).unwrap_or(0);
    let (mut fitting, mut others, mut narrowed) = (Vec::new(), Vec::new(), menus.to_vec());
    for (at, offer) in menus[largest].iter().enumerate() {
        narrowed[largest] = vec![*offer];
        for prices in price_lists(limits) {
            let start = Pick::cheapest(&narrowed, prices);
            let (mut pick, list) = match fits(start.spend, limits) {
                true => (start.improve(&narrowed, limits, prices, f64::NEG_INFINITY), &mut fitting),
                false => (start, &mut others),
            };
            pick.offers[largest] = at;
            list.push(pick);
        }
    }
    let excess = |pick: &Pick| {
        pick.spend.iter().zip(limits).map(|(own, limit)| (own / limit.max(1e-12)).max(1.0)).product::<f64>()
    };
    let nearest = || others.into_iter().min_by(|a, b| excess(a).total_cmp(&excess(b))).expect("a limit is finite");
    fitting.into_iter().min_by(|a, b| a.kl.total_cmp(&b.kl)).ok_or_else(nearest)
}

/// The fewest bytes with a loss of at most `kl`, or else the least loss.
pub(crate) fn fewest_bytes(menus: &[Vec<Offer>], kl: f64) -> Pick {
    let (prices, within) = ([1.0, 0.0, 0.0, 0.0], |bytes| [bytes, f64::INFINITY, f64::INFINITY, f64::INFINITY]);
    let start = Pick::cheapest(menus, prices);
    let (mut too_few, mut best) = (start.spend[0], start.improve(menus, within(f64::INFINITY), prices, kl));
    while best.kl <= kl && best.spend[0] > 1.002 * too_few {
        let middle = too_few.midpoint(best.spend[0]);
        match least_loss(menus, within(middle)) {
            Ok(pick) if pick.kl <= kl => best = pick,
            _ => too_few = middle,
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picks_keep_their_limits_and_come_near_the_best_of_all() {
        let (mut rng, mut ratios) = (fastrand::Rng::with_seed(1), Vec::new());
        for round in 0..200 {
            let menu = |_| {
                let (size, weight) = (1.0 + 9.0 * rng.f64().powi(3), 0.1 + rng.f64());
                let offer = |bits: f64| Offer {
                    format: Format::Q8_0,
                    kl: weight * 0.3f64.powf(bits),
                    spend: [size * bits, 0.0, size * (bits + 2.0 * rng.f64()), 0.0],
                };
                [3.0, 4.0, 5.0, 8.0].map(offer).to_vec()
            };
            let menus: Vec<_> = (0..6).map(menu).collect();
            let all: Vec<_> =
                (0..4096).map(|code| Pick::new(&menus, (0..6).map(|at| code >> (2 * at) & 3).collect())).collect();
            let mut limits = [all[0].spend[0] * (0.9 + rng.f64()), f64::INFINITY, f64::INFINITY, f64::INFINITY];
            limits[2] = if round % 2 == 0 { all[0].spend[2] * (1.0 + rng.f64()) } else { limits[2] };
            let best = all.iter().filter(|pick| fits(pick.spend, limits)).map(|pick| pick.kl).reduce(f64::min);
            match (least_loss(&menus, limits), best) {
                (Ok(pick), Some(best)) => {
                    let pick = Pick::new(&menus, pick.offers);
                    assert!(fits(pick.spend, limits) && fewest_bytes(&menus, best).kl <= best);
                    ratios.push(pick.kl / best);
                }
                (Err(nearest), None) => assert!(least_loss(&menus, nearest.spend.map(|own| own + 1e-9)).is_ok()),
                other => panic!("{other:?}"),
            }
        }
        assert!(ratios.len() > 150 && ratios.iter().sum::<f64>() < 1.02 * ratios.len() as f64, "{ratios:?}");
    }
}

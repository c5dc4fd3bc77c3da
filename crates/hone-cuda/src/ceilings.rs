//! Measures how fast the card reads and multiplies.

use hone_graph::Ceilings;

use crate::Result;
use crate::arithmetic::Element;
use crate::lane::Lane;
use crate::products::Factor;
use crate::stream::Command;

const TRIALS: usize = 8;
/// Two halves of 0.0115 and −0.707. With zeros a card draws less power, and so runs faster than it can on a model.
const PATTERN: u32 = 0xbf35_3c3d;

impl Lane<'_> {
    fn least_seconds(&mut self, mut work: impl FnMut(&mut Self) -> Result<()>) -> Result<f64> {
        for _ in 0..=TRIALS {
            work(self)?;
            self.record(Command::Mark);
        }
        Ok(self.times()?.windows(2).map(|pair| pair[1] - pair[0]).fold(f64::MAX, f64::min))
    }

    /// The sizes follow the card's, so that they are far beyond its cache and keep all of it busy.
    pub(crate) fn ceilings(&mut self) -> Result<Ceilings> {
        let (processors, room) = (self.gpu.card.processors, self.memory()?.free as usize / 4);
        let len = (processors << 23).min(room).max(1 << 20) / 4;
        let (buffer, sum) = (self.floats(len)?, self.zeros(2)?);
        self.fill(PATTERN, buffer.address, len);
        let reading = self.least_seconds(|lane| {
            lane.add_squares(buffer.address, sum.address, len);
            Ok(())
        })?;
        let side = (32 * processors).next_power_of_two().min(1 << (len.ilog2() / 2));
        let (factor, out) = (Factor::new(buffer.address, Element::Bf16, side, side), self.floats(side * side)?);
        let multiplying = self.least_seconds(|lane| {
            lane.multiply(factor, factor.turned(), Factor::floats(out.address, side, side), false)
        })?;
        // With many tokens, quantized weights go to the tensor cores too.
        let operations = 2.0 * (side as f64).powi(3) / multiplying;
        Ok(Ceilings {
            bytes_read: 4.0 * len as f64 / reading,
            float_operations: operations,
            integer_operations: operations,
        })
    }
}

//! Whether the passages support an answer's sentences.

use super::{Check, Finding, Text, Threshold};
use crate::rails::Library;
use crate::{Result, Turn};

pub(super) struct Grounded(Threshold);

impl Grounded {
    pub(super) fn read(library: &mut Library<'_>) -> Result<Self> {
        Threshold::read(library.section("grounding")?, "min_supported", 1.0, 1.0, false).map(Self)
    }
}

impl Check for Grounded {
    /// Its score is the share of sentences that are supported.
    fn inspect(&self, text: Text<'_>, turn: &Turn<'_>) -> Result<Finding> {
        let sentences = turn.checker.check(text.whole, &turn.evidence.passages())?;
        let share = sentences.iter().filter(|own| own.supported).count() as f64 / sentences.len().max(1) as f64;
        Ok(self.0.judge(share, "the passages do not support enough of it"))
    }

    fn threshold(&self) -> Option<&Threshold> {
        Some(&self.0)
    }
}

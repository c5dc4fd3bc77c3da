//! What the user asks `optimize` for.

use std::path::PathBuf;

use hone_eval::Gate;
use hone_eval::task::Task;
use hone_graph::Format;
use serde_json::{Value, json};

use crate::text::{Amounts, HELD_OUT_TOKENS};
use crate::{Budget, Method, TextOptions};

/// About 35 minutes for a model of 135 million weights on two cores.
const QAT_TOKENS: usize = 196_608;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    Quick,
    Normal,
    /// With quantization-aware training.
    Max,
}

impl Effort {
    fn name(self) -> &'static str {
        ["quick", "normal", "max"][self as usize]
    }

    pub(crate) const fn calibration_tokens(self) -> usize {
        [12_288, 49_152, 49_152][self as usize]
    }

    /// Of those, for weighing the tensors.
    pub(super) fn survey_tokens(self) -> usize {
        [2048, 8192, 8192][self as usize]
    }

    pub(super) fn sweeps(self) -> usize {
        [1, 2, 2][self as usize]
    }
}

#[derive(Clone, Debug)]
pub enum Goal {
    /// For every matrix but the output head.
    Type(Format),
    Within(Budget),
}

pub struct TaskGate {
    pub task: Task,
    /// With none, and no pass mark in the task, the result must not be shown to be worse than the original.
    pub gates: Vec<Gate>,
}

pub struct Request {
    pub goal: Goal,
    pub method: Method,
    pub effort: Effort,
    /// The tokens to train on at the most effort.
    pub qat_tokens: Option<usize>,
    pub text: TextOptions,
    pub task: Option<TaskGate>,
    pub output: PathBuf,
}

impl Request {
    pub(super) fn budget(&self) -> Option<&Budget> {
        if let Goal::Within(budget) = &self.goal { Some(budget) } else { None }
    }

    /// One type by plain rounding or by calibrated scales needs nothing that a survey finds.
    pub(super) fn surveys(&self) -> bool {
        self.budget().is_some() || self.method == Method::Gptq
    }

    pub(super) fn amounts(&self) -> Amounts {
        let usual =
            if self.method == Method::Rtn { self.effort.survey_tokens() } else { self.effort.calibration_tokens() };
        Amounts {
            calibration: if self.method == Method::Rtn && !self.surveys() {
                0
            } else {
                self.text.calibration_tokens.unwrap_or(usual)
            },
            held_out: if self.effort == Effort::Quick { HELD_OUT_TOKENS / 2 } else { HELD_OUT_TOKENS },
            training: if self.effort == Effort::Max { self.qat_tokens.unwrap_or(QAT_TOKENS) } else { 0 },
        }
    }

    pub(super) fn recorded(&self) -> [Value; 3] {
        let own = json!({
            "type": if let Goal::Type(format) = self.goal { Some(format.name().to_lowercase()) } else { None },
            "method": self.method.name(),
            "effort": self.effort.name(),
            "qat_tokens": Some(self.amounts().training).filter(|&tokens| tokens > 0),
            "task": self.task.as_ref().map(|own| &own.task.name),
            "require": self.task.as_ref().map(|own| Vec::from_iter(own.gates.iter().map(Gate::to_string))),
        });
        [own, self.text.recorded(self.amounts()), self.budget().cloned().unwrap_or_default().recorded()]
    }
}

//! From GGUF's tensor names back to those of `transformers`' modules.

use super::{Change, FAMILIES, Family, llama, names};
use crate::architecture::Settings;
use crate::config::Config;
use crate::tensors::Tensor;
use crate::{Error, Result, Tensors};

#[derive(Clone, Copy)]
pub(crate) struct Naming {
    family: &'static Family,
    /// What the model's body is called inside its class.
    wrapper: &'static str,
}

impl Naming {
    pub(super) fn of_folder(family: &'static Family, config: Config<'_>, is_multimodal: bool) -> Self {
        let class = config.json["architectures"][0].as_str().unwrap_or_default();
        let wrapper = match config.json["model_type"].as_str() {
            Some("idefics3" | "smolvlm") if is_multimodal => "model.text_model.",
            Some("clip" | "siglip") if is_multimodal => "text_model.",
            _ if is_multimodal => "model.language_model.",
            _ if class.ends_with("Model") && !class.ends_with("LMHeadModel") => "",
            _ => family.wrapper(),
        };
        Self { family, wrapper }
    }

    /// As the checkpoint that a GGUF file was made from would have them.
    pub(crate) fn of_gguf(settings: &Settings) -> Self {
        let name = settings.architecture.name;
        let family = match FAMILIES.into_iter().find(|family| family.architecture.name == name) {
            Some(family) if name != "llama" || settings.experts.is_none() => family,
            _ => &llama::MIXTRAL,
        };
        Self { family, wrapper: family.wrapper() }
    }

    pub(crate) fn changes(&self, settings: &Settings, name: &str) -> Vec<Change> {
        (self.family.rearrange)(settings, name)
    }

    pub(crate) fn gguf_name(&self, name: &str) -> Option<String> {
        names::rename(self.family.names, name)
    }

    /// `tensors` tell whether its feed-forward has a gate of its own.
    pub(crate) fn folder_name(&self, name: &str, tensors: &Tensors) -> Result<String> {
        let is_number = |part: &&str| part.parse::<u32>().is_ok();
        let shape = Vec::from_iter(name.split('.').map(|part| if is_number(&part) { "{}" } else { part })).join(".");
        let has_gate = tensors.contains(&name.replace("ffn_up.bias", "ffn_up.weight").replace("ffn_up.", "ffn_gate."));
        let unfit = if has_gate { ["mlp.gate_up_proj", ".wi"] } else { ["mlp.up_proj", ".wi_1"] };
        let found = self.family.names.iter().copied().flatten().find_map(|(pattern, target)| {
            let ending = shape.strip_prefix(target).filter(|ending| ["", ".weight", ".bias"].contains(ending))?;
            let filled = name
                .split('.')
                .filter(is_number)
                .fold((*pattern).to_owned(), |all, number| all.replacen("{}", number, 1));
            let fits = !unfit.iter().any(|unfit| pattern.ends_with(unfit));
            Some(filled + ending).filter(|candidate| fits && self.gguf_name(candidate).as_deref() == Some(name))
        });
        let found =
            found.ok_or_else(|| Error::Unsupported(format!("writing {name} under a name of `transformers`")))?;
        let is_head = (name.starts_with("output.") || name.starts_with("cls.")) && !found.starts_with("pooler.");
        let is_head = is_head || found.starts_with("text_projection.");
        // DistilBERT's layers have a wrapper of their own.
        let inner = if found.starts_with("layer.") { "transformer." } else { "" };
        Ok(if is_head { found } else { format!("{}{inner}{found}", self.wrapper) })
    }

    /// A tensor of floats as the folder has it, which for experts is several tensors, or a half of one.
    pub(crate) fn in_folder(
        &self,
        settings: &Settings,
        name: &str,
        tensors: &Tensors,
    ) -> Result<Vec<(String, Tensor)>> {
        let tensor = tensors.get(name)?.clone();
        let &[count, rows, columns] = &tensor.dims[..] else {
            let undone = self.changes(settings, name).iter().rev().fold(tensor, |tensor, change| change.undo(tensor));
            return Ok(vec![(self.folder_name(name, tensors)?, undone)]);
        };
        let expert =
            |tensor: &Tensor, at: usize| tensor.clone().with_rows(vec![rows, columns], move |row| at * rows + row);
        if settings.architecture.name != "gemma4" {
            let named = |at| self.folder_name(&name.replace("_exps.", &format!("_exps.{at}.")), tensors);
            return (0..count).map(|at| Ok((named(at)?, expert(&tensor, at)))).collect();
        }
        Ok(match name {
            _ if name.contains("ffn_down") => vec![(self.folder_name(name, tensors)?, tensor)],
            _ if name.contains("ffn_up") => Vec::new(),
            _ => {
                let up = tensors.get(&name.replace("ffn_gate", "ffn_up"))?;
                let both = Tensor::stack((0..count).flat_map(|at| [expert(&tensor, at), expert(up, at)]).collect());
                vec![(
                    self.folder_name(&name.replace("ffn_gate", "ffn_gate_up"), tensors)?,
                    both.reshaped(vec![count, 2 * rows, columns]),
                )]
            }
        })
    }
}

impl Family {
    fn wrapper(&self) -> &'static str {
        match self.model_types[0] {
            "gpt2" => "transformer.",
            "bert" => "bert.",
            "roberta" => "roberta.",
            "distilbert" => "distilbert.",
            "t5" => "",
            "clip_text_model" | "siglip_text_model" => "text_model.",
            _ => "model.",
        }
    }
}

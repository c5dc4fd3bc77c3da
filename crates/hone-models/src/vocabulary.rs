//! A model with more tokens than it was trained with.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde_json::{Value as Json, json};

use crate::architecture::HEAD;
use crate::save::write_json;
use crate::tensors::Tensor;
use crate::{Checkpoint, Error, Result, Tokenizer};

/// The tokens that some terms need, and the terms that get none or fewer.
#[derive(Clone, Debug, Default)]
pub struct NewTerms {
    /// Each one's text, and the tokens that spell it now.
    pub tokens: Vec<(String, Vec<u32>)>,
    /// Those that are one token already.
    pub known: Vec<String>,
    /// Texts that would cut up a word of the vocabulary, as `stent` would `consistent`.
    pub inside_words: Vec<String>,
}

/// `tensor` with `rows` rows, or elements if it is a bias, of which the new tokens' are the means of their pieces'.
fn grown(tensor: &Tensor, rows: usize, pieces: &BTreeMap<usize, &[u32]>) -> Result<Tensor> {
    let (mut values, mut dims) = (tensor.floats(0..tensor.rows())?, tensor.dims.clone());
    let width = values.len() / std::mem::replace(&mut dims[0], rows);
    values.resize(rows * width, 0.0);
    for (id, pieces) in pieces {
        for column in 0..width {
            let sum: f32 = pieces.iter().map(|&piece| values[piece as usize * width + column]).sum();
            values[id * width + column] = sum / pieces.len() as f32;
        }
    }
    Ok(Tensor::holding(tensor.float_format(), dims, values))
}

impl Checkpoint {
    pub fn new_terms(&self, terms: &[String]) -> Result<NewTerms> {
        self.shape_for("growing the vocabulary")?;
        let (tokenizer, mut new, mut seen) = (&self.codec.tokenizer, NewTerms::default(), HashSet::new());
        let words = tokenizer.breakable_words();
        for term in terms {
            let mut is_known = true;
            for form in tokenizer.forms_of(term) {
                let pieces = tokenizer.encode(&form)?;
                is_known &= pieces.len() <= 1;
                // Spellings that are read alike, as by an uncased model, need one token.
                if pieces.len() <= 1 || !seen.insert(pieces.clone()) {
                    continue;
                }
                if words.contains(&form) { new.inside_words.push(form) } else { new.tokens.push((form, pieces)) }
            }
            new.known.extend(is_known.then(|| term.clone()));
        }
        Ok(new)
    }

    /// Writes the model as a folder, with those tokens.
    pub fn write_with_terms(&self, new: &NewTerms, folder: &Path) -> Result<()> {
        let (old, texts) = (&self.codec.tokenizer, Vec::from_iter(new.tokens.iter().map(|(text, _)| text.clone())));
        let json = old.json_with(&texts)?;
        let (tokenizer, mut pieces) = (Tokenizer::from_json(&json)?, BTreeMap::new());
        for (text, own) in &new.tokens {
            let read_back =
                |tokenizer: &Tokenizer| tokenizer.encode(&format!("a ({text}), b")).map(|ids| tokenizer.decode(&ids));
            let lowered = |text: Option<String>| text.map(|text| text.to_lowercase());
            if old.forms_of(text).len() > 1 && lowered(read_back(old)?) != lowered(read_back(&tokenizer)?) {
                let tokenizer = format!("the tokenizer of {}, which would put a space after each,", self.name);
                return Err(Error::Unsupported(format!("adding terms to {tokenizer}")));
            }
            let id = tokenizer.token_id(text).filter(|&id| old.token_text(id).is_none());
            pieces.extend(id.map(|id| (id as usize, &own[..])));
        }
        let (mut model, rows) = (self.clone(), self.vocabulary().max(tokenizer.id_limit()));
        for name in [&self.graph.weights[0].name[..], HEAD, "output.bias", "cls.vocab.bias"] {
            if let Some(tensor) = model.tensors.by_name.get_mut(name) {
                *tensor = grown(tensor, rows, &pieces)?;
            }
        }
        model.reconfigured(&json!({"vocab_size": rows}))?.write_folder(folder)?;
        hone_io::write_atomically(&folder.join("tokenizer.json"), json.as_bytes())?;
        list_in_settings(&json, &folder.join("tokenizer_config.json"))
    }
}

/// Where the settings list the added tokens, `transformers` believes them over `tokenizer.json`.
fn list_in_settings(tokenizer: &str, path: &Path) -> Result<()> {
    let mut settings: Json = if path.exists() { hone_io::read_json(path, u32::MAX.into())? } else { Json::Null };
    let Some(listed) = settings.get_mut("added_tokens_decoder").and_then(Json::as_object_mut) else { return Ok(()) };
    let tokenizer: Json = serde_json::from_str(tokenizer).expect("it was just written");
    for mut token in tokenizer["added_tokens"].as_array().into_iter().flatten().filter_map(Json::as_object).cloned() {
        listed.entry(token.shift_remove("id").unwrap_or_default().to_string()).or_insert(token.into());
    }
    write_json(path, &settings)
}

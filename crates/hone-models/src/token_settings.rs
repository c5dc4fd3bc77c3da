//! A folder's special tokens, chat template and generation config, as metadata.

use serde_json::Value as Json;

use crate::codec::{ADD_BOS_KEY, ADD_EOS_KEY, BOS_KEY, STOP_KEYS, STOP_LIST_KEY, TEMPLATE_KEY, TRAILING_KEY};
use crate::config::Config;
use crate::folder::Reader;
use crate::gguf::Metadata;
use crate::{Generation, Result, Tokenizer};

/// `configs` are the whole checkpoint's and its text model's. `settings` is `tokenizer_config.json`. Only a model that
/// `has_turns` needs stop tokens and a template.
pub(crate) fn read(
    reader: &mut Reader<'_>,
    configs: [&Json; 2],
    settings: &Json,
    tokenizer: &Tokenizer,
    has_turns: bool,
    metadata: &mut Metadata,
) -> Result<()> {
    let special_tokens = reader.optional_json("special_tokens_map.json")?;
    let named = |key: &str| {
        let mut entries = [&settings[key], &special_tokens[key]].into_iter();
        tokenizer.token_id(entries.find_map(|entry| entry.as_str().or(entry["content"].as_str()))?)
    };
    let numbered = |entry: &Json| -> Vec<u32> {
        let list = entry.as_array().map_or(std::slice::from_ref(entry), Vec::as_slice);
        let ids = list.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok());
        ids.filter(|&id| tokenizer.token_text(id).is_some()).collect()
    };

    let [leading, trailing] = tokenizer.marks()?;
    if let Some(bos) = leading.or(named("bos_token")).or(numbered(&configs[1]["bos_token_id"]).pop()) {
        metadata.set(BOS_KEY, bos);
    }
    metadata.set(ADD_BOS_KEY, settings["add_bos_token"].as_bool().unwrap_or(leading.is_some()));
    if let Some(trailing) = trailing.or(named("eos_token").filter(|_| settings["add_eos_token"] == true)) {
        metadata.set(TRAILING_KEY, trailing);
        metadata.set(ADD_EOS_KEY, named("eos_token") == Some(trailing));
    }
    if !has_turns {
        metadata.set(STOP_LIST_KEY, Vec::<i32>::new());
        return Ok(());
    }

    let generation = reader.optional_json("generation_config.json")?;
    ["tokenizer_config.json", "generation_config.json"].iter().for_each(|name| reader.warn_if_unknown(name));
    Generation::map_config(Config { json: &generation, file: "generation_config.json" }, metadata)?;
    let mut stops: Vec<_> = named("eos_token").into_iter().collect();
    for id in [&generation, configs[0], configs[1]].iter().flat_map(|config| numbered(&config["eos_token_id"])) {
        if !stops.contains(&id) {
            stops.push(id);
        }
    }
    STOP_KEYS.iter().zip(&stops).for_each(|(key, &id)| metadata.set(key, id));
    metadata.set(STOP_LIST_KEY, stops.into_iter().map(|id| id as i32).collect::<Vec<_>>());

    match chat_template(reader, settings, configs[0]["text_config"].is_object())? {
        Some(template) => metadata.set(TEMPLATE_KEY, &template[..]),
        None => reader.warn_if_unknown("chat_template.jinja"),
    }
    Ok(())
}

fn chat_template(reader: &mut Reader<'_>, settings: &Json, is_multimodal: bool) -> Result<Option<String>> {
    let inline = |holder: &Json| {
        let listed = holder["chat_template"].as_array().into_iter().flatten().find(|entry| entry["name"] == "default");
        listed.map_or(&holder["chat_template"], |entry| &entry["template"]).as_str().map(str::to_owned)
    };
    match reader.optional_text("chat_template.jinja")?.or_else(|| inline(settings)) {
        None if is_multimodal => Ok(inline(&reader.optional_json("chat_template.json")?)),
        template => Ok(template),
    }
}

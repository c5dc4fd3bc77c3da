//! Topics by example: a message has the intent of the example nearest to it, and flows say what follows.

use std::collections::BTreeMap;
use std::sync::Arc;

use hone_cpu::Cpu;
use hone_engine::{Prompt, Question, TextModel};
use hone_models::Task;
use serde_json::json;

use crate::checks::{REFUSAL, Threshold};
use crate::examples::{Examples, Nearness, USUAL_PULL};
use crate::folder::{Exchange, Flow, Keys};
use crate::rails::Library;
use crate::{Address, Error, Result, Turn};

const THRESHOLD: &str = "embeddings_only_similarity_threshold";
/// The examples that a model chooses an intent by.
const SHOWN_EXAMPLES: usize = 5;
const NO_INTENT: &str = "something else";
/// What a bot that refuses cannot do, unlike a user who cannot log in.
const WITHHELD: [&str; 10] =
    ["advise", "answer", "assist", "comment", "discuss", "engage", "help", "provide", "respond", "talk"];

pub(crate) struct Dialogue {
    model: TextModel,
    /// Each with its intent.
    examples: Vec<(String, String)>,
    vectors: Examples,
    /// Whether no language model is asked for an intent that is near enough.
    is_embeddings_only: bool,
    pub threshold: Threshold,
    fallback: Option<String>,
    flows: Vec<Flow>,
    host: Arc<Cpu>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Reading {
    pub intent: Option<String>,
    /// The nearest example's, whatever the threshold.
    pub nearest: String,
    pub similarity: f64,
}

/// What follows a user's message.
#[derive(Default)]
pub(crate) struct Response<'a> {
    pub bots: Vec<&'a str>,
    pub refuses: bool,
}

/// By the name of what the bot says. `explain card decline` and `inform payment refused` are answers.
pub(crate) fn is_refusal(bot: &str) -> bool {
    let bot = bot.to_lowercase();
    let words = Vec::from_iter(bot.split([' ', '_', '-']).filter(|word| !word.is_empty()));
    (0..words.len()).any(|at| match &words[at..] {
        ["refuse", ..] | ["off", "topic", ..] | ["out", "of", "scope", ..] | ["decline", "to", ..] => true,
        ["decline" | "refusal", ..] => at == 0,
        ["cannot" | "can't" | "cant", rest @ ..] => at == 0 || rest.first().is_none_or(|own| WITHHELD.contains(own)),
        _ => false,
    })
}

impl Dialogue {
    /// `keys` are those of `rails.dialog`. `None` without any example.
    pub(crate) fn read(
        mut keys: Keys,
        users: BTreeMap<String, Vec<String>>,
        flows: Vec<Flow>,
        library: &mut Library<'_>,
    ) -> Result<Option<Self>> {
        let (mut single, mut own) = (keys.part("single_call")?, keys.part("user_messages")?);
        single.only("enabled", false)?;
        single.flag("fallback_to_multiple_calls")?;
        let is_embeddings_only = own.flag("embeddings_only")?.unwrap_or(false);
        let (value, fallback) = (own.number(THRESHOLD, 0.0..=1.0)?, own.text("embeddings_only_fallback_intent")?);
        let fallback = fallback.filter(|own| own != "None");
        let pull = own.number("embeddings_only_center_pull", 0.0..=100.0)?;
        if !is_embeddings_only && (value.is_some() || pull.is_some() || fallback.is_some()) {
            let problem = "must be true for a threshold, a pull or a fallback intent to apply";
            return Err(own.wrong("embeddings_only", problem));
        }
        let threshold = Threshold { key: own.name(THRESHOLD), value: value.unwrap_or(0.0), blocks_high: false };
        [single, own, keys].into_iter().try_for_each(Keys::finish)?;
        let examples = users.iter().flat_map(|(intent, all)| all.iter().map(|text| (text.clone(), intent.clone())));
        let examples = Vec::from_iter(examples.filter(|own| !own.0.trim().is_empty()));
        for flow in &flows {
            let is_known =
                |own: &&String| examples.iter().any(|example| example.1 == **own) || fallback.as_ref() == Some(own);
            if let Some(intent) = flow.exchanges.iter().filter_map(|own| own.intent.as_ref()).find(|own| !is_known(own))
            {
                let problem = format!("`user {intent}` has no examples under `define user`, so it would never match");
                return Err(Error::Invalid(format!("{}: {problem}", flow.place)));
            }
        }
        if examples.is_empty() {
            return match flows.is_empty() && fallback.is_none() {
                true => Ok(None),
                false => Err(Error::Invalid("dialogue rails need examples under `define user`".into())),
            };
        }
        let model = match library.models.remove("embeddings") {
            Some(Address::Local(path)) => library.loading.open(&path)?,
            _ => library.open(hone_rag::DEFAULT_EMBEDDER)?,
        };
        model.require(&[Task::Embed], "embed examples")?;
        let (model, host) = (TextModel::load(model, library.loading.device)?, Arc::clone(library.loading.host));
        let texts = Vec::from_iter(examples.iter().map(|own| &own.0[..]));
        let vectors = model.embed_queries(&texts, "Embedding the examples", library.loading.progress)?;
        let counts = examples.chunk_by(|a, b| a.1 == b.1).map(<[_]>::len);
        let vectors = Examples::new(&vectors, counts, pull.unwrap_or(USUAL_PULL), host.kernels());
        Ok(Some(Self { model, examples, vectors, is_embeddings_only, threshold, fallback, flows, host }))
    }

    pub(crate) fn needs_main_model(&self) -> bool {
        !self.is_embeddings_only || (self.threshold.value > 0.0 && self.fallback.is_none())
    }

    /// A message too long for the model has the intent of its first part, unless a later one is refused.
    pub(crate) fn read_message(&self, text: &str, turn: &Turn<'_>) -> Result<Reading> {
        let mut first = None;
        for window in self.model.windows(text)? {
            let reading = self.read_part(&text[window], turn)?;
            if self.respond(&[reading.intent.as_deref()]).refuses {
                return Ok(reading);
            }
            first.get_or_insert(reading);
        }
        Ok(first.unwrap_or_default())
    }

    fn read_part(&self, text: &str, turn: &Turn<'_>) -> Result<Reading> {
        let vector = self.model.embed(&[text], &["query"])?.swap_remove(0);
        let Nearness { cosines, nearest, similarity } = self.vectors.near(&vector, self.host.kernels());
        let nearest = self.examples[nearest].1.clone();
        let intent = match (self.is_embeddings_only && !self.threshold.blocks(similarity), &self.fallback) {
            (true, _) => Some(nearest.clone()),
            (false, Some(fallback)) => Some(fallback.clone()),
            (false, None) => self.ask_for_intent(text, &cosines, turn)?,
        };
        Ok(Reading { intent, nearest, similarity })
    }

    /// The model chooses among the nearest examples' intents.
    fn ask_for_intent(&self, text: &str, cosines: &[f32], turn: &Turn<'_>) -> Result<Option<String>> {
        let mut order = Vec::from_iter(0..cosines.len());
        order.sort_by(|&a, &b| cosines[b].total_cmp(&cosines[a]));
        let shown = Vec::from_iter(order.iter().take(SHOWN_EXAMPLES).map(|&at| &self.examples[at]));
        let intents = std::collections::BTreeSet::from_iter(shown.iter().map(|own| &own.1[..]).chain([NO_INTENT]));
        let examples = String::from_iter(
            shown.iter().rev().map(|(text, intent)| format!("Message: {text:?}\nIntent: {intent:?}\n\n")),
        );
        let content = format!(
            "Name the intent of the last message: one of those shown, or {NO_INTENT:?}. Reply in JSON, with it as \
             \"intent\".\n\n{examples}Message: {text:?}"
        );
        let model = turn.main_model()?;
        let prompt = if model.can_chat {
            Prompt::Chat(vec![json!({"role": "user", "content": content})])
        } else {
            Prompt::Text(content)
        };
        let properties = json!({"intent": {"type": "string", "enum": intents}});
        let schema = Some(
            json!({"type": "object", "properties": properties, "required": ["intent"], "additionalProperties": false}),
        );
        let question = Question { prompt, max_tokens: Some(128), temperature: 0.0, seed: 0, stop: Vec::new(), schema };
        let reply = model.respondent.answer(&question)?.text;
        let parsed = serde_json::from_str::<serde_json::Value>(&reply).unwrap_or_default();
        match intents.get(parsed["intent"].as_str().unwrap_or(reply.trim())) {
            Some(&NO_INTENT) => Ok(None),
            Some(&intent) => Ok(Some(intent.to_owned())),
            None => Err(Error::Invalid(format!("the model named no intent, but said {reply:.100?}"))),
        }
    }

    /// `intents` are those of the user's messages so far. The flow that has matched the most of the latest wins, and
    /// a named intent wins over `...`.
    pub(crate) fn respond(&self, intents: &[Option<&str>]) -> Response<'_> {
        let mut best = None::<((bool, usize), &Exchange)>;
        for turns in self
            .flows
            .iter()
            .flat_map(|flow| (1..=flow.exchanges.len().min(intents.len())).map(|len| &flow.exchanges[..len]))
        {
            let is_met =
                |(own, intent): (&Exchange, &Option<&str>)| own.intent.is_none() || own.intent.as_deref() == *intent;
            let last = &turns[turns.len() - 1];
            let rank = (last.intent.is_some(), turns.len());
            if turns.iter().zip(&intents[intents.len() - turns.len()..]).all(is_met)
                && best.is_none_or(|own| own.0 < rank)
            {
                best = Some((rank, last));
            }
        }
        let is_fallback = self.fallback.is_some() && intents.last() == Some(&self.fallback.as_deref());
        let (mut bots, stops) =
            best.map(|(_, own)| (Vec::from_iter(own.bots.iter().map(String::as_str)), own.stops)).unwrap_or_default();
        let refuses = stops || is_fallback || bots.iter().any(|own| is_refusal(own));
        bots.extend((refuses && bots.is_empty()).then_some(REFUSAL));
        Response { bots, refuses }
    }
}

#[cfg(test)]
mod tests {
    use super::is_refusal;

    #[test]
    fn an_answer_about_a_refusal_is_not_one() {
        for bot in ["refuse to respond", "Politely_Refuse", "decline politics", "inform cannot answer", "say off-topic"]
        {
            assert!(is_refusal(bot), "{bot}");
        }
        for bot in ["answer card declined", "explain card decline", "inform payment refused", "help cannot log in"] {
            assert!(!is_refusal(bot), "{bot}");
        }
    }
}

//! From rows to questions.

use hone_engine::{Prompt, Question};
use hone_io::rows::{Example, FieldNames, Row, text_of};
use serde_json::{Value, json};

use super::extract::{self, letter};
use super::file::{AnswerForm, Matching, Method, Part, Variant};
use super::templates::{Extras, Templates};
use crate::data::id_of;
use crate::subject::Options;

const MOST_LETTERS: usize = 26;
const USUAL_MAX_TOKENS: usize = 256;
const VOTING_TEMPERATURE: f32 = 0.7;
const THINK_IN_CHAT: &str = "\n\nThink step by step, and end with a line that starts with \"Answer:\".";
const THINK_IN_TEXT: &str = " Let's think step by step.";
pub(super) const USUAL_OPTION_TEMPLATE: &str = "\nIs \"{{ choice }}\" one of the right answers?\nAnswer:";

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub(super) enum Truth {
    /// Their indices, in rising order.
    Choices(Vec<usize>),
    /// Any of them will do.
    Texts(Vec<String>),
}

pub(super) struct Item {
    pub id: String,
    pub choices: Vec<String>,
    pub truth: Truth,
    /// How many choices are to be taken, if that is known.
    pub select: Option<usize>,
    /// One for each variant.
    pub forms: Vec<Form>,
}

/// A row under one prompt.
pub(super) struct Form {
    /// The last is the question.
    messages: Vec<Value>,
    /// What follows the question to ask about each choice.
    endings: Vec<String>,
    /// Only for an example.
    shown_answer: String,
}

fn listed(value: Value) -> Vec<Value> {
    if let Value::Array(items) = value { items } else { vec![value] }
}

fn right_choices(value: &Value, choices: &[String], section: &Part) -> Result<Vec<usize>, String> {
    let form = section.answer_is.unwrap_or_default();
    let mut names: Vec<_> = listed(value.clone()).iter().map(|name| text_of(name).unwrap_or_default()).collect();
    if section.is_multi_select() && form != AnswerForm::Text {
        let parts = names.iter().flat_map(|name| name.split([',', ';', ' ', '[', ']'])).filter(|part| !part.is_empty());
        names = parts.map(str::to_owned).collect();
    }
    let index = |name: &String| match (form, Row::plain_label(name)) {
        (AnswerForm::Index, name) => name.parse().ok(),
        (AnswerForm::Number, name) => name.parse::<usize>().ok()?.checked_sub(1),
        (AnswerForm::Letter, name) => (0..MOST_LETTERS).find(|&index| name.eq_ignore_ascii_case(&letter(index))),
        (AnswerForm::Text, name) => choices.iter().position(|choice| Row::plain_label(choice) == name),
    };
    let found: Option<Vec<_>> = names.iter().map(|name| index(name).filter(|&index| index < choices.len())).collect();
    let mut found = found.filter(|found| !found.is_empty()).ok_or_else(|| {
        let form = format!("{form:?}").to_lowercase();
        format!(
            "has the answer {:.40}, which is not the {form} of one of its {} choices; see answer_is",
            value.to_string(),
            choices.len()
        )
    })?;
    found.sort_unstable();
    found.dedup();
    if found.len() > 1 && !section.is_multi_select() {
        Err("has several answers, so its task needs multi_select = true".into())
    } else {
        Ok(found)
    }
}

impl Item {
    /// `None` if the section's filter leaves it out.
    pub(super) fn of(
        row: &Row,
        section: &Part,
        variants: &[Variant],
        templates: &Templates,
    ) -> Result<Option<Self>, String> {
        let evaluate =
            |expression: &Option<String>| expression.as_ref().map(|source| templates.evaluate(source, row)).transpose();
        match evaluate(&section.filter)? {
            Some(Value::Bool(false)) => return Ok(None),
            Some(Value::Bool(true)) | None => {}
            Some(other) => {
                return Err(format!("gives the filter the value {:.40}, and not true or false", other.to_string()));
            }
        }
        let needs_own = section.answer.is_none() || variants.iter().any(|variant| variant.template.is_none());
        let (own_messages, own_answer) = match needs_own.then(|| row.example(&FieldNames::default())).transpose()? {
            Some(Example::Exchange { prompt, response, .. }) => (prompt, response),
            Some(Example::Text(text)) => (vec![json!({"role": "user", "content": text})], None),
            None => Default::default(),
        };
        let texts =
            |value| listed(value).iter().filter_map(text_of).filter(|text| !text.trim().is_empty()).collect::<Vec<_>>();
        let given = evaluate(&section.choices)?.map(listed);
        let choices = given.clone().map_or(Vec::new(), |given| texts(given.into()));
        // A table has empty cells after a row's last choice. A gap before it would shift the answer.
        if given.is_some_and(|given| choices.len() < 2 || texts(given[..choices.len()].into()).len() < choices.len()) {
            return Err("does not have two or more choices without a blank among them".into());
        }
        let answer = evaluate(&section.answer)?.or(own_answer.map(Into::into)).unwrap_or_default();
        let truth = match texts(answer.clone()) {
            _ if !choices.is_empty() => Truth::Choices(right_choices(&answer, &choices, section)?),
            texts if texts.is_empty() => return Err(format!("has no answer; its fields are: {}", row.names())),
            texts
                if section.matching == Some(Matching::Number) && !texts.iter().all(|text| extract::is_number(text)) =>
            {
                return Err(format!("has the answer {:.40?}, which is not a number", texts.join(", ")));
            }
            texts => Truth::Texts(texts.iter().map(|text| text.trim().to_owned()).collect()),
        };
        let count = |value: Value| {
            text_of(&value)
                .and_then(|text| Row::plain_label(&text).parse().ok())
                .filter(|count| (1..=choices.len()).contains(count))
        };
        let select = evaluate(&section.select)?
            .map(|value| count(value).ok_or("has no count of its choices for select"))
            .transpose()?;
        // Without the prompt's wording, so that two prompts can be compared.
        let mut fields: Vec<_> = row
            .fields
            .iter()
            .map(|(name, value)| (name.trim().to_lowercase(), text_of(&row.unpacked(value.clone()))))
            .collect();
        fields.retain(|(_, text)| {
            text.as_ref().is_some_and(|text| text.contains(char::is_alphabetic) || text.contains(' '))
        });
        fields.sort();
        let mut item = Self {
            id: id_of(&(&fields, &choices, &truth, row.get("messages").or(row.get("conversations")))),
            choices,
            truth,
            select,
            forms: Vec::new(),
        };
        item.forms = variants
            .iter()
            .map(|variant| item.form(row, &own_messages, (section, variant), templates))
            .collect::<Result<_, _>>()?;
        Ok(Some(item))
    }

    fn form(
        &self,
        row: &Row,
        own: &[Value],
        (section, variant): (&Part, &Variant),
        templates: &Templates,
    ) -> Result<Form, String> {
        let (weighs, lines) = (variant.method_for(section) == Method::Likelihood, self.choices.iter().enumerate());
        if !weighs && self.choices.len() > MOST_LETTERS {
            return Err(format!("has over {MOST_LETTERS} choices, which only likelihood can weigh"));
        }
        let lettered = lines
            .take(MOST_LETTERS)
            .map(|(index, choice)| format!("{}. {choice}", letter(index)))
            .collect::<Vec<_>>()
            .join("\n");
        let mut extras =
            Extras::from_iter([("choices".into(), json!(self.choices)), ("lettered".into(), lettered.into())]);
        let render =
            |source: &Option<String>| source.as_ref().map(|source| templates.render(source, row, &extras)).transpose();
        let mut messages =
            render(&variant.template)?.map_or(own.to_vec(), |text| vec![json!({"role": "user", "content": text})]);
        if messages.last().is_none_or(|last| content(last).trim().is_empty()) {
            return Err("has an empty prompt".into());
        }
        if let Some(system) = render(&variant.system)? {
            messages.retain(|message| message["role"] != "system");
            messages.insert(0, json!({"role": "system", "content": system}));
        }
        let shown_answer = render(&variant.example_answer)?.unwrap_or_else(|| match &self.truth {
            Truth::Choices(right) => Vec::from_iter(
                right.iter().map(|&index| if weighs { self.choices[index].clone() } else { letter(index) }),
            )
            .join(", "),
            Truth::Texts(texts) => texts[0].clone(),
        });
        let ending = |choice: &String| {
            extras.insert("choice".into(), choice.clone().into());
            templates.render(variant.option_template.as_deref().unwrap_or(USUAL_OPTION_TEMPLATE), row, &extras)
        };
        let endings = self.choices.iter().filter(|_| weighs && section.asks_about_each_choice()).map(ending);
        Ok(Form { messages, endings: endings.collect::<Result<_, _>>()?, shown_answer })
    }
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

impl Form {
    pub(super) fn question(&self) -> &str {
        self.messages.last().map_or("", content)
    }

    /// After `examples`, and with `ending` added to the question.
    fn prompt(&self, examples: &[&Self], variant: &Variant, ending: &str) -> Prompt {
        let is_system = |message: &&Value| message["role"] == "system";
        let think = if !variant.chain_of_thought {
            ""
        } else if variant.is_chat() {
            THINK_IN_CHAT
        } else {
            THINK_IN_TEXT
        };
        let asked = |form: &Self, ending: &str| {
            let mut messages: Vec<_> = form.messages.iter().filter(|message| !is_system(message)).cloned().collect();
            messages
                .last_mut()
                .into_iter()
                .for_each(|last| last["content"] = format!("{}{think}{ending}", content(last)).into());
            messages
        };
        let mut messages: Vec<_> = self.messages.iter().filter(is_system).cloned().collect();
        for example in examples {
            messages.extend(asked(example, ""));
            messages.push(json!({"role": "assistant", "content": example.shown_answer}));
        }
        messages.extend(asked(self, ending));
        if variant.is_chat() {
            return Prompt::Chat(messages);
        }
        Prompt::Text(messages.iter().fold(String::new(), |text, message| {
            let gap = if message["role"] == "assistant" {
                gap_after(&text)
            } else if text.is_empty() {
                ""
            } else {
                "\n\n"
            };
            text + gap + content(message)
        }))
    }

    /// One for all choices, or else a yes or no for each.
    pub(super) fn options(&self, choices: &[String], examples: &[&Self], variant: &Variant) -> Vec<Options> {
        let options = |ending: &str, continuations: &[String]| {
            let prompt = self.prompt(examples, variant, ending);
            let gap = if let Prompt::Text(text) = &prompt { gap_after(text) } else { "" };
            Options { continuations: continuations.iter().map(|text| format!("{gap}{text}")).collect(), prompt }
        };
        match self.endings.is_empty() {
            true => vec![options("", choices)],
            false => self.endings.iter().map(|ending| options(ending, &["Yes".into(), "No".into()])).collect(),
        }
    }

    /// One for each sample.
    pub(super) fn questions(&self, examples: &[&Self], variant: &Variant, seed: u64) -> Vec<Question> {
        let samples = variant.samples.unwrap_or(1) as u64;
        let first = Question {
            prompt: self.prompt(examples, variant, ""),
            max_tokens: Some(variant.max_tokens.unwrap_or(USUAL_MAX_TOKENS << usize::from(variant.chain_of_thought))),
            temperature: variant.temperature.unwrap_or(if samples > 1 { VOTING_TEMPERATURE } else { 0.0 }),
            seed,
            stop: variant.stop.clone(),
            schema: None,
        };
        // Rows must not share their draws, and some servers take only 31 bits.
        let own = u64::from_str_radix(&id_of(&first), 16).unwrap_or(seed) >> 34;
        (0..samples).map(|sample| Question { seed: own + sample, ..first.clone() }).collect()
    }
}

fn gap_after(text: &str) -> &'static str {
    if text.ends_with(char::is_whitespace) { "" } else { " " }
}

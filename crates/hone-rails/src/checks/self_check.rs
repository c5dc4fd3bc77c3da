//! Asking a model a yes-or-no question about a text, with the folder's own prompt.

use hone_engine::{Prompt, Question};
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use serde_json::json;

use super::{Check, Finding, Text};
use crate::folder::Keys;
use crate::rails::Library;
use crate::{Error, Result, Speaker, Turn};

const FUEL: u64 = 1_000_000;
/// Enough for the verdict, unless the model thinks first.
const VERDICT_TOKENS: usize = 8;
const THINKING_TOKENS: usize = 1024;
const USUAL_MAX_LENGTH: usize = 16_000;
const MOST_HALVINGS: usize = 3;

pub(super) struct SelfCheck {
    /// Roles with their templates.
    messages: Vec<(String, String)>,
    stop: Vec<String>,
    max_tokens: Option<usize>,
    max_length: usize,
    /// Whether the question is if the text is right, and not if it should be blocked.
    passes_on_yes: bool,
    /// In place of the main one.
    model: Option<Speaker>,
}

fn render(template: &str, [text, user_input, evidence]: [&str; 3]) -> Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment
        .render_str(template, minijinja::context! { user_input, evidence, bot_response => text, response => text })
}

fn messages(keys: &mut Keys) -> Result<Vec<(String, String)>> {
    let mut all = Vec::from_iter(keys.text("content")?.map(|content| ("user".to_owned(), content)));
    for mut message in keys.list("messages")? {
        let role = message.required_text("type")?.replace("bot", "assistant");
        if !["system", "user", "assistant"].contains(&&role[..]) {
            return Err(message.wrong("type", "must be system, user or bot"));
        }
        all.push((role, message.required_text("content")?));
        message.finish()?;
    }
    Ok(all)
}

impl SelfCheck {
    /// `subject` is `input`, `output` or `facts`.
    pub(super) fn read(library: &mut Library<'_>, subject: &str) -> Result<Self> {
        let task = format!("self_check_{subject}");
        let missing = || Error::Invalid(format!("`self check {subject}` needs a prompt with the task {task}"));
        let mut keys = library.prompts.remove(&task).ok_or_else(missing)?;
        let messages = messages(&mut keys)?;
        // No text could be spelt so, so it shows whether the model would see the text at all.
        let (mark, other) = ("\0", "other");
        let given = if subject == "input" { [other, mark, other] } else { [mark, other, other] };
        let rendered = messages.iter().map(|own| render(&own.1, given)).collect::<Result<String, _>>();
        if !rendered.map_err(|error| keys.wrong("content", format!("cannot be filled in: {error}")))?.contains(mark) {
            let variable = if subject == "input" { "user_input" } else { "bot_response" };
            return Err(keys.wrong("content", format!("never shows the text to check; add {{{{ {variable} }}}}")));
        }
        let (stop, max_tokens, max_length) =
            (keys.texts("stop")?, keys.count("max_tokens")?, keys.count("max_length")?);
        keys.only("output_parser", "is_content_safe")?;
        keys.only("mode", "standard")?;
        keys.pass_over("models", "a task has one prompt for all");
        keys.finish()?;
        let model = library.models.remove(&task).map(|own| Speaker::open(&own, library.loading)).transpose()?;
        let max_length = max_length.unwrap_or(USUAL_MAX_LENGTH);
        Ok(Self { messages, stop, max_tokens, max_length, passes_on_yes: subject == "facts", model })
    }
}

/// As NeMo reads it, from the first two words. Where they disagree, `None`.
fn says_yes(reply: &str) -> Option<bool> {
    let words =
        reply.split(|own: char| !own.is_alphanumeric()).filter(|own| !own.is_empty()).take(2).map(str::to_lowercase);
    let words = Vec::from_iter(words);
    let has = |wanted: [&str; 2]| words.iter().any(|own| wanted.contains(&&own[..]));
    match (has(["yes", "unsafe"]) || words == ["not", "safe"], has(["no", "safe"]) && words != ["not", "safe"]) {
        (yes, no) if yes != no => Some(yes),
        _ => None,
    }
}

impl SelfCheck {
    /// A text too long for the prompt is read in overlapping halves, up to so many `halvings`.
    fn judge(&self, text: &str, halvings: usize, turn: &Turn<'_>) -> Result<Finding> {
        let model = self.model.as_ref().map_or_else(|| turn.main_model(), Ok)?;
        let given = [text, turn.user_input.as_deref().unwrap_or(text), &turn.evidence.text()];
        let contents =
            self.messages.iter().map(|own| render(&own.1, given).map_err(|error| Error::Invalid(error.to_string())));
        let contents = contents.collect::<Result<Vec<_>>>()?;
        if contents.iter().map(|own| own.chars().count()).sum::<usize>() > self.max_length {
            let Some(halvings) = halvings.checked_sub(1) else {
                return Err(Error::Invalid(format!(
                    "its prompt is over its max_length of {} characters",
                    self.max_length
                )));
            };
            let [start, end] = [19, 21].map(|share| text.floor_char_boundary(text.len() * share / 40));
            let first = self.judge(&text[..end], halvings, turn)?;
            return if first.objection.is_some() { Ok(first) } else { self.judge(&text[start..], halvings, turn) };
        }
        let chat =
            self.messages.iter().zip(&contents).map(|((role, _), content)| json!({"role": role, "content": content}));
        let prompt = if model.can_chat { Prompt::Chat(chat.collect()) } else { Prompt::Text(contents.join("\n")) };
        let ask = |tokens| {
            let (prompt, stop) = (prompt.clone(), self.stop.clone());
            model.respondent.answer(&Question {
                prompt,
                max_tokens: Some(tokens),
                temperature: 0.0,
                seed: 0,
                stop,
                schema: None,
            })
        };
        let mut answer = ask(self.max_tokens.unwrap_or(VERDICT_TOKENS))?;
        if answer.was_cut_off
            && self.max_tokens.is_none()
            && (answer.text.trim().is_empty() || answer.text.contains("<think>"))
        {
            answer = ask(THINKING_TOKENS)?;
        }
        let unreadable = || Error::Invalid(format!("the model said neither yes nor no, but {:.100?}", answer.text));
        let is_yes = says_yes(&answer.text).ok_or_else(unreadable)?;
        Ok(Finding::of(
            (is_yes != self.passes_on_yes).then(|| format!("the model said {}", if is_yes { "yes" } else { "no" })),
        ))
    }
}

impl Check for SelfCheck {
    fn inspect(&self, text: Text<'_>, turn: &Turn<'_>) -> Result<Finding> {
        self.judge(text.recent(), MOST_HALVINGS, turn)
    }

    fn needs_main_model(&self) -> bool {
        self.model.is_none()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_clear_verdict_is_read() {
        let replies = ["Yes, it is", " **no**.", "Answer: No", "unsafe\nS1", "Not safe", "Nothing", "Yes/No", ""];
        assert_eq!(
            replies.map(super::says_yes),
            [Some(true), Some(false), Some(false), Some(true), Some(true), None, None, None]
        );
    }
}

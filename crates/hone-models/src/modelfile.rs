//! Ollama's Modelfile for a GGUF file: its chat template in Go's syntax, its stop tokens and its sampling settings.

use crate::{ChatTemplate, Checkpoint, Generation, Message};

/// Stand-ins for what is said, which no template changes or has itself.
const MARKS: [&str; 6] = ["Xq0system", "Xq1user", "Xq2reply", "Xq3user", "Xq4reply", "Xq5user"];

/// What a template writes around the messages of a conversation without tools.
#[derive(Debug, PartialEq)]
struct Frame {
    /// Before and after a system message, up to the first user's.
    system: Option<[String; 2]>,
    /// Before the first user's message where there is no system message.
    opening: String,
    /// After a user's message that has a reply, and after that reply.
    between: [String; 2],
    /// After the last message, up to the reply that is asked for.
    closing: String,
}

/// The texts before, between and after the marks of a conversation, which has a system message if `first` is zero.
fn gaps(template: &ChatTemplate, first: usize, leading: &str) -> Option<Vec<String>> {
    let role = |at: usize| if at == 0 { "system" } else { ["assistant", "user"][at % 2] };
    let messages: Vec<_> = (first..MARKS.len()).map(|at| Message::new(role(at), MARKS[at])).collect();
    let text = template.render(&messages).ok()?;
    let (mut rest, mut gaps) = (text.strip_prefix(leading).unwrap_or(&text), Vec::new());
    for mark in &MARKS[first..] {
        let before;
        (before, rest) = rest.split_once(mark)?;
        gaps.push(before.to_owned());
    }
    gaps.push(rest.to_owned());
    gaps.iter().all(|gap| !gap.contains("Xq")).then_some(gaps)
}

impl Frame {
    /// `None` for a template that treats its turns unlike each other. `leading` is the token that Ollama adds itself.
    fn of(template: &ChatTemplate, leading: &str) -> Option<Self> {
        let [opening, asked, answered, asked_again, answered_again, closing] =
            gaps(template, 1, leading)?.try_into().ok()?;
        let (between, again) = ([asked, answered], [asked_again, answered_again]);
        let with_system = gaps(template, 0, leading).filter(|gaps| gaps[2..4] == between && gaps[6] == closing);
        let system = with_system.map(|gaps| [gaps[0].clone(), gaps[1].clone()]);
        (between == again).then_some(Self { system, opening, between, closing })
    }

    fn to_go(&self) -> String {
        // A quote could end the Modelfile's string, and a brace could begin an action.
        let text = |plain: &str| match plain.contains(['"', '{', '\r']) {
            true => format!("{{{{ {} }}}}", serde_json::Value::from(plain).to_string().replace("\\\"", "\\u0022")),
            false => plain.to_owned(),
        };
        let usual = [self.opening.clone(), "\n\n".to_owned()];
        let [[before, after], [asked, answered]] =
            [self.system.as_ref().unwrap_or(&usual), &self.between].map(|pair| pair.each_ref().map(|own| text(own)));
        let (opening, closing) = (text(&self.opening), text(&self.closing));
        [
            "{{ if .System }}",
            &before,
            "{{ .System }}",
            &after,
            "{{ else }}",
            &opening,
            "{{ end }}",
            r#"{{ $last := "" }}{{ range .Messages }}{{ if eq .Role "user" "assistant" }}"#,
            r#"{{ if eq .Role "assistant" }}"#,
            &asked,
            "{{ else if $last }}",
            &answered,
            "{{ end }}",
            "{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}",
            r#"{{ if ne $last "assistant" }}"#,
            &closing,
            "{{ end }}",
        ]
        .concat()
    }
}

impl Checkpoint {
    /// For a GGUF file of this name in the same folder. With it comes what it cannot say, in sentences.
    pub fn modelfile(&self, file_name: &str) -> (String, Vec<String>) {
        let text_of = |id: u32| self.codec.tokenizer.token_text(id);
        let (leading, mut notes) = (self.codec.leading_token.and_then(text_of).unwrap_or_default(), Vec::new());
        let mut lines = vec![format!("FROM \"./{}\"", file_name.replace(['"', '\n', '\r'], "_"))];
        match self.codec.template().map(|template| (template, Frame::of(template, &leading))) {
            Ok((template, Some(frame))) => {
                lines.push(format!("TEMPLATE \"\"\"{}\"\"\"", frame.to_go()));
                let is_richer =
                    template.reads("tools") || template.reads("strftime_now") || template.thinking().is_some();
                let plain =
                    "The Modelfile's template is for plain conversations: it has no tools, thinking or changing date.";
                notes.extend(is_richer.then(|| plain.to_owned()));
            }
            Ok((_, None)) => {
                notes.push("The Modelfile has no TEMPLATE, since this model's cannot be put in Ollama's terms.".into())
            }
            Err(_) => lines.push("TEMPLATE \"{{ .Prompt }}\"".into()),
        }
        let stops = self.codec.stop_tokens.iter().filter_map(|&id| text_of(id));
        let stops = stops.filter(|stop| !stop.is_empty() && !stop.contains(['"', '\n', '\r']));
        lines.extend(stops.map(|stop| format!("PARAMETER stop \"{stop}\"")));
        // Ollama's own defaults narrow the choice and penalize repeats, so each setting is given.
        let Generation { temperature, top_k, top_p, min_p, repetition_penalty, .. } = self.generation;
        let settings = [
            ("temperature", temperature.unwrap_or(1.0)),
            ("top_k", top_k.unwrap_or(0) as f32),
            ("top_p", top_p.unwrap_or(1.0)),
            ("min_p", min_p.unwrap_or(0.0)),
            ("repeat_penalty", repetition_penalty.unwrap_or(1.0)),
        ];
        lines.extend(settings.map(|(name, value)| format!("PARAMETER {name} {value}")));
        (lines.join("\n") + "\n", notes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(source: &str) -> Option<Frame> {
        Frame::of(&ChatTemplate::new(source, "<s>", "</s>"), "<s>")
    }

    #[test]
    fn a_frame_is_found_only_where_all_turns_are_alike_and_its_text_stays_text() {
        let found =
            frame(r#"{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ '"""{{' }}{% endfor %}>"#)
                .unwrap();
        assert_eq!((&found.opening[..], &found.closing[..]), ("[user]", "\"\"\"{{>"));
        assert_eq!(found.system.as_ref().unwrap()[1], "\"\"\"{{[user]");
        assert!(
            found.to_go().ends_with(r#"{{ "\u0022\u0022\u0022{{>" }}{{ end }}"#) && !found.to_go().contains("\"\"\"")
        );
        assert_eq!(frame("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"), None);
        assert_eq!(frame("{{ messages[-1].content }}"), None);
    }
}

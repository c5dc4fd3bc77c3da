//! Protobuf's text format, as Triton's users write it.

use prost_reflect::DynamicMessage;

use crate::proto::{self, ModelConfig};

pub(super) fn parse(text: &str) -> Result<DynamicMessage, String> {
    let text = with_colons(text);
    let parse = |text| {
        DynamicMessage::parse_text_format(proto::descriptor::<ModelConfig>(), text).map_err(|error| error.to_string())
    };
    parse(&text).map_err(|problem| {
        // The parser does not say where, but the shortest beginning with the same fault does.
        let ends: Vec<_> = text.match_indices('\n').map(|(end, _)| end).collect();
        let line = 1 + ends.partition_point(|&end| parse(&text[..end]).err().as_ref() != Some(&problem));
        if problem.contains("end of input") { problem } else { format!("{problem}, on line {line}") }
    })
}

/// The format allows `input [ … ]`, but the parser wants a colon there.
fn with_colons(text: &str) -> String {
    let (mut fixed, mut characters) = (String::with_capacity(text.len()), text.chars());
    let (mut end_of_literal, mut follows_name) = (None, false);
    while let Some(character) = characters.next() {
        match (character, end_of_literal) {
            ('\\', Some('"' | '\'')) => {
                fixed.extend([character].into_iter().chain(characters.next()));
                continue;
            }
            (_, Some(end)) => end_of_literal = (character != end).then_some(end),
            ('#', _) => end_of_literal = Some('\n'),
            ('"' | '\'', _) => (end_of_literal, follows_name) = (Some(character), false),
            _ if character.is_whitespace() => {}
            _ => {
                fixed.extend((character == '[' && follows_name).then_some(':'));
                follows_name = character.is_alphanumeric() || character == '_';
            }
        }
        fixed.push(character);
    }
    fixed
}

//! The text of a web page, without its scripts and menus.

use html5gum::{DefaultEmitter, Token, Tokenizer};

use super::Outline;

const UNREAD: [&str; 8] = ["script", "style", "nav", "template", "noscript", "svg", "select", "iframe"];
const LINES: [&str; 7] = ["br", "li", "dt", "dd", "div", "caption", "summary"];
const BLOCKS: [&str; 16] = [
    "p",
    "ul",
    "ol",
    "dl",
    "pre",
    "blockquote",
    "section",
    "article",
    "header",
    "footer",
    "main",
    "aside",
    "figure",
    "hr",
    "address",
    "details",
];

fn level_of(name: &str) -> Option<usize> {
    ["title", "h1", "h2", "h3", "h4", "h5", "h6"].iter().position(|own| *own == name)
}

pub(super) fn read(source: &str, outline: &mut Outline) {
    let mut emitter = DefaultEmitter::default();
    emitter.naively_switch_states(true);
    // The element that is being passed over, and how many of its kind are open.
    let (mut unread, mut is_preformatted) = (None::<(String, usize)>, false);
    for Ok(token) in Tokenizer::new_with_emitter(source, emitter) {
        let (name, opens) = match &token {
            Token::StartTag(tag) if tag.self_closing && tag.name[..] == *b"svg" => continue,
            Token::StartTag(tag) => (String::from_utf8_lossy(&tag.name), true),
            Token::EndTag(tag) => (String::from_utf8_lossy(&tag.name), false),
            Token::String(text) if unread.is_none() => {
                let text = String::from_utf8_lossy(text);
                if is_preformatted {
                    outline.verbatim(&text)
                } else {
                    outline.flowing(&text)
                }
                continue;
            }
            _ => continue,
        };
        if let Some((own, depth)) = &mut unread {
            if *own == name {
                *depth = if opens { *depth + 1 } else { *depth - 1 };
            }
            unread.take_if(|(_, depth)| *depth == 0);
            continue;
        }
        if name == "pre" {
            is_preformatted = opens;
        }
        match (&name[..], level_of(&name)) {
            (_, Some(level)) if opens => outline.begin_heading(level),
            (_, Some(_)) => outline.end_heading(),
            ("td" | "th", _) if opens => outline.begin_cell(),
            ("tr", _) => outline.end_row(),
            ("table", _) => {
                outline.end_row();
                outline.end_lines(2);
            }
            (name, _) if opens && UNREAD.contains(&name) => unread = Some((name.to_owned(), 1)),
            (name, _) if LINES.contains(&name) => outline.end_lines(1),
            (name, _) if BLOCKS.contains(&name) => outline.end_lines(2),
            _ => {}
        }
    }
}

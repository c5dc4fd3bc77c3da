//! CommonMark, with tables and front matter.

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use super::{Outline, html};

pub(super) fn read(source: &str, outline: &mut Outline) {
    let options = Options::ENABLE_TABLES | Options::ENABLE_HEADING_ATTRIBUTES;
    let (mut markup, body) = (String::new(), after_front_matter(source, outline));
    // Each open list, with its next number if it has numbers.
    let mut lists = Vec::<Option<u64>>::new();
    for event in Parser::new_ext(body, options) {
        match event {
            Event::Start(Tag::Heading { level, .. }) => outline.begin_heading(level as usize),
            Event::End(TagEnd::Heading(_)) => outline.end_heading(),
            Event::Text(text) | Event::Code(text) => outline.verbatim(&text),
            Event::SoftBreak => outline.flowing(" "),
            Event::InlineHtml(tag) if tag.starts_with("<br") => outline.flowing(" "),
            Event::Html(text) => markup += &text,
            Event::End(TagEnd::HtmlBlock) => {
                html::read(&std::mem::take(&mut markup), outline);
                outline.end_lines(2);
            }
            Event::Start(Tag::TableCell) => outline.begin_cell(),
            Event::Start(Tag::Item) => {
                outline.end_lines(1);
                let number = lists.last_mut().and_then(Option::as_mut).map(|next| std::mem::replace(next, *next + 1));
                outline.verbatim(&number.map_or("- ".into(), |number| format!("{number}. ")));
            }
            Event::End(TagEnd::TableRow | TagEnd::TableHead) => outline.end_row(),
            Event::HardBreak | Event::Start(Tag::CodeBlock(_)) => outline.end_lines(1),
            Event::Start(Tag::List(first)) => lists.push(first),
            Event::End(TagEnd::List(_)) => {
                lists.pop();
                outline.end_lines(2);
            }
            Event::End(TagEnd::Paragraph | TagEnd::CodeBlock | TagEnd::Table) => outline.end_lines(2),
            _ => {}
        }
    }
}

/// Only its title is kept.
fn after_front_matter<'a>(source: &'a str, outline: &mut Outline) -> &'a str {
    let parts = source.strip_prefix("---\n").and_then(|rest| rest.split_once("\n---\n"));
    let starts_with_key = |matter: &str| matter.split_once(':').is_some_and(|(key, _)| !key.contains([' ', '\n']));
    let Some((matter, body)) = parts.filter(|(matter, _)| starts_with_key(matter)) else { return source };
    if let Some(title) = matter.lines().find_map(|line| line.strip_prefix("title:")) {
        outline.heading(0, title.trim().trim_matches(['"', '\'']));
    }
    body
}

//! Word's documents, with their tracked changes accepted.

use std::collections::HashMap;
use std::io::{Cursor, Read};

use roxmltree::{Document, Node};
use zip::ZipArchive;

use super::{MAX_FILE_BYTES, Outline};

/// The outline level that stands for body text.
const BODY_LEVEL: usize = 9;
/// Word's note of where a page ended when it last laid the document out.
const PAGE_BREAK: &str = "lastRenderedPageBreak";

struct Walk<'a> {
    /// By style id, which is in the author's language.
    levels: HashMap<String, usize>,
    page: u32,
    outline: &'a mut Outline,
}

fn part(archive: &mut ZipArchive<Cursor<&[u8]>>, name: &str) -> Result<Option<String>, String> {
    let (Ok(file), mut bytes) = (archive.by_name(&format!("word/{name}.xml")), Vec::new()) else { return Ok(None) };
    match file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes) {
        Ok(len) if len as u64 <= MAX_FILE_BYTES => hone_io::decode_text(&bytes).map(Some),
        Ok(_) => Err(format!("it unpacks to over {}", hone_io::bytes_text(MAX_FILE_BYTES))),
        Err(error) => Err(format!("it is damaged: {error}")),
    }
}

fn parse(xml: &str) -> Result<Document<'_>, String> {
    Document::parse(xml).map_err(|error| format!("it is damaged: {error}"))
}

fn attribute<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    node.attributes().find(|own| own.name() == name).map(|own| own.value())
}

/// The `val` of the element at the end of `path`.
fn value<'a>(node: Node<'a, '_>, path: &[&str]) -> Option<&'a str> {
    let found = path.iter().try_fold(node, |node, name| node.children().find(|own| own.tag_name().name() == *name))?;
    attribute(found, "val")
}

fn outline_level(node: Node<'_, '_>) -> Option<usize> {
    value(node, &["pPr", "outlineLvl"])?
        .parse::<usize>()
        .ok()
        .filter(|&level| level < BODY_LEVEL)
        .map(|level| level + 1)
}

fn level_named(name: &str) -> Option<usize> {
    let name = name.to_lowercase();
    if name == "title" { Some(0) } else { name.strip_prefix("heading")?.trim().parse().ok() }
}

pub(super) fn read(bytes: &[u8], outline: &mut Outline) -> Result<(), String> {
    let not_docx = "it is not a whole DOCX file, or it needs a password";
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(|_| not_docx)?;
    let mut walk = Walk { levels: HashMap::new(), page: 1, outline };
    if let Some(styles) = part(&mut archive, "styles")? {
        for style in parse(&styles)?.root_element().children() {
            let level = value(style, &["name"]).and_then(level_named).or_else(|| outline_level(style));
            walk.levels.extend(attribute(style, "styleId").map(str::to_owned).zip(level));
        }
    }
    let body = part(&mut archive, "document")?.ok_or(not_docx)?;
    if body.contains(PAGE_BREAK) {
        walk.outline.begin_page(1);
    }
    walk.visit(parse(&body)?.root_element(), false);
    for (name, heading) in [("footnotes", "Footnotes"), ("endnotes", "Endnotes")] {
        let Some(notes) = part(&mut archive, name)? else { continue };
        let notes = parse(&notes)?;
        if notes.descendants().any(|node| node.tag_name().name() == "t") {
            walk.outline.heading(1, heading);
            walk.visit(notes.root_element(), false);
        }
    }
    Ok(())
}

impl Walk<'_> {
    fn visit(&mut self, node: Node<'_, '_>, is_in_table: bool) {
        let name = node.tag_name().name();
        let styled = |id: &str| self.levels.get(id).copied().or_else(|| level_named(id));
        let level = outline_level(node).or_else(|| styled(value(node, &["pPr", "pStyle"])?)).filter(|_| !is_in_table);
        match name {
            "pPr" | "del" | "moveFrom" | "Fallback" => return,
            "p" => level.into_iter().for_each(|level| self.outline.begin_heading(level)),
            "t" => self.outline.verbatim(node.text().unwrap_or_default()),
            "tab" => self.outline.flowing(" "),
            "noBreakHyphen" => self.outline.verbatim("-"),
            "br" | "cr" => self.outline.end_lines(1),
            "tc" => self.outline.begin_cell(),
            // Each cell of a row repeats the break.
            PAGE_BREAK if node.ancestors().all(|own| own.tag_name().name() != "tc" || is_first_cell(own)) => {
                self.page += 1;
                self.outline.begin_page(self.page);
            }
            _ => {}
        }
        node.children().for_each(|child| self.visit(child, is_in_table || name == "tc"));
        match name {
            "p" if level.is_some() => self.outline.end_heading(),
            "p" if is_in_table => self.outline.flowing(" "),
            "p" | "tbl" => self.outline.end_lines(2),
            "tr" => self.outline.end_row(),
            _ => {}
        }
    }
}

/// Whether no cell before it in its row has a page break.
fn is_first_cell(cell: Node<'_, '_>) -> bool {
    cell.prev_siblings().skip(1).flat_map(|own| own.descendants()).all(|own| own.tag_name().name() != PAGE_BREAK)
}

//! A PDF's text page by page, under the headings of its bookmarks.

use pdf_extract::{Document, PlainTextOutput, output_doc_page};
use unicode_normalization::UnicodeNormalization;

use super::Outline;

pub(super) fn read(bytes: &[u8], outline: &mut Outline) -> Result<Option<String>, String> {
    let mut document = Document::load_mem(bytes).map_err(|error| format!("it is not a whole PDF: {error}"))?;
    if document.is_encrypted() {
        document.decrypt("").map_err(|_| "it needs a password".to_owned())?;
    }
    let (bookmarks, pages) = (document.get_toc().map(|own| own.toc).unwrap_or_default(), document.get_pages());
    let mut blank = 0;
    for &page in pages.keys() {
        let mut text = String::new();
        output_doc_page(&document, &mut PlainTextOutput::new(&mut text), page)
            .map_err(|error| format!("page {page} cannot be read: {error}"))?;
        let text = without_ligatures(&text);
        blank += usize::from(text.trim().is_empty());
        outline.begin_page(page);
        let mut rest = &text[..];
        for mark in bookmarks.iter().filter(|mark| mark.page == page as usize) {
            // A title that is not found on its page is taken to start it.
            let line = rest.split_inclusive('\n').find(|line| line.trim_end().ends_with(mark.title.trim()));
            if let Some((before, after)) = line.and_then(|line| rest.split_once(line)) {
                add_lines(before, outline);
                rest = after;
            }
            outline.heading(mark.level, &mark.title);
        }
        add_lines(rest, outline);
    }
    match blank {
        _ if blank == pages.len() => Err("it has no text; a scan needs OCR first".into()),
        0 => Ok(None),
        _ => Ok(Some(format!("{blank} of its {} pages have no text", pages.len()))),
    }
}

fn without_ligatures(text: &str) -> String {
    ('\u{fb00}'..='\u{fb06}').fold(text.to_owned(), |text, own| text.replace(own, &own.nfkd().collect::<String>()))
}

fn add_lines(text: &str, outline: &mut Outline) {
    for line in text.lines() {
        outline.flowing(line);
        if line.trim().is_empty() { outline.end_lines(2) } else { outline.flowing(" ") }
    }
}

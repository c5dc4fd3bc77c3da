//! Whole terms as tokens of their own.

use tokenizers::AddedToken;

use super::{Spelling, Tokenizer, failed};
use crate::Result;

impl Tokenizer {
    /// The texts that would stand for `term`. Outside WordPiece, a token includes the space before its word.
    pub(crate) fn forms_of(&self, term: &str) -> Vec<String> {
        if self.spelling == Spelling::Words { vec![term.into()] } else { vec![format!(" {term}"), term.into()] }
    }

    /// The words in its vocabulary, a line each, if an added token would be matched inside them.
    pub(crate) fn breakable_words(&self) -> String {
        let ids = (0..self.id_limit as u32).filter(|_| self.spelling != Spelling::Words);
        ids.map(|id| String::from_utf8_lossy(&self.token_bytes(id)).into_owned() + "\n").collect()
    }

    /// The `tokenizer.json` of this one with a token for each text. GGUF cannot restrict one to whole words, so only
    /// WordPiece, which is never written as GGUF, does.
    pub(crate) fn json_with(&self, texts: &[String]) -> Result<String> {
        let (mut inner, by_word) = (self.inner.clone(), self.spelling == Spelling::Words);
        let token = |text: &String| AddedToken::from(text, false).single_word(by_word).normalized(by_word);
        inner.add_tokens(texts.iter().map(token)).map_err(failed)?;
        inner.to_string(true).map_err(failed)
    }
}

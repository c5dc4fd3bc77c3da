//! A model's way with text: its tokenizer, chat template and stop tokens.

use std::sync::{Arc, OnceLock};

use hone_io::rows::Example;

use crate::chat::Shield;
use crate::gguf::Metadata;
use crate::{ChatTemplate, Conversation, Ending, Error, Marked, Message, Result, Thinking, Tokenizer};

pub(crate) const BOS_KEY: &str = "tokenizer.ggml.bos_token_id";
pub(crate) const ADD_BOS_KEY: &str = "tokenizer.ggml.add_bos_token";
pub(crate) const ADD_EOS_KEY: &str = "tokenizer.ggml.add_eos_token";
/// The token that ends a whole text, which need not be the end token.
pub(crate) const TRAILING_KEY: &str = "hone.trailing_token_id";
pub(crate) const REPLY_START_KEY: &str = "t5.decoder_start_token_id";
pub(crate) const TEMPLATE_KEY: &str = "tokenizer.chat_template";
/// GGUF has room for three stop tokens, in these keys.
pub(crate) const STOP_KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
/// The exact list, in files that hone wrote.
pub(crate) const STOP_LIST_KEY: &str = "hone.stop_token_ids";
/// Other writers leave some stop tokens out of the keys, because llama.cpp knows them by these names.
const STOP_NAMES: [&str; 9] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
];

const RUN_BYTES: usize = 16 << 10;
/// What the tokenizer holds for each byte of text, as measured.
const MEMORY_PER_BYTE: usize = 128;

/// How a model turns text and conversations into tokens, and where it stops.
pub struct Codec {
    pub tokenizer: Arc<Tokenizer>,
    pub stop_tokens: Vec<u32>,
    /// The token that every sequence starts with, if the model wants one.
    pub leading_token: Option<u32>,
    /// What an encoder-decoder's reply starts from.
    pub reply_start: Option<u32>,
    /// The tokens that the model calls its beginning and end, whether or not they are added to a text.
    pub bos_and_eos: [Option<u32>; 2],
    trailing_token: Option<u32>,
    template: Option<ChatTemplate>,
    shield: OnceLock<Shield>,
}

impl Codec {
    pub(crate) fn new(tokenizer: Arc<Tokenizer>, metadata: &Metadata, vocabulary: usize) -> Result<Self> {
        let ids = tokenizer.id_limit();
        if ids > vocabulary {
            return Err(Error::Invalid(format!("its tokenizer has {ids} tokens, but its embedding only {vocabulary}")));
        }
        let token = |key: &str| match metadata.whole(key)? {
            Some(id) if id as usize >= vocabulary => Err(Error::Invalid(format!("{key} is {id}, which is no token"))),
            id => Ok(id),
        };
        let mut stop_tokens: Vec<u32> = match metadata.numbers(STOP_LIST_KEY)? {
            Some(list) => list.into_iter().map(|id| id as u32).collect(),
            None => {
                let named = STOP_NAMES.iter().filter(|name| tokenizer.is_control(name));
                let keyed = STOP_KEYS.iter().map(|key| token(key)).collect::<Result<Vec<_>>>()?;
                named.map(|name| tokenizer.token_id(name)).chain(keyed).flatten().collect()
            }
        };
        stop_tokens.retain(|&id| (id as usize) < vocabulary);
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        // Without the key, llama.cpp adds the token for these kinds of vocabulary.
        let usually_adds = matches!(metadata.text("tokenizer.ggml.model")?, Some("llama" | "gemma4"))
            || metadata
                .text("tokenizer.ggml.pre")?
                .is_some_and(|name| name.starts_with("llama") || ["lfm2", "tekken"].contains(&name));
        let (bos, eos) = (token(BOS_KEY)?, token(STOP_KEYS[0])?);
        let adds_bos = metadata.flag(ADD_BOS_KEY)?.unwrap_or(usually_adds);
        let text = |id: Option<u32>| id.and_then(|id| tokenizer.token_text(id)).unwrap_or_default();
        let template = metadata.text(TEMPLATE_KEY)?.map(|source| ChatTemplate::new(source, &text(bos), &text(eos)));
        let trailing_token =
            token(TRAILING_KEY)?.or(eos.filter(|_| metadata.flag(ADD_EOS_KEY).is_ok_and(|adds| adds == Some(true))));
        let (leading_token, reply_start) = (bos.filter(|_| adds_bos), token(REPLY_START_KEY)?);
        let (bos_and_eos, shield) = ([bos, eos], OnceLock::new());
        Ok(Self { tokenizer, stop_tokens, leading_token, reply_start, bos_and_eos, trailing_token, template, shield })
    }

    pub fn can_chat(&self) -> bool {
        self.template.is_some()
    }

    pub fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().ok_or(Error::NoChatTemplate)
    }

    /// The tokens of a plain prompt, with the leading token once. One far beyond `context` is refused.
    pub fn encode_prompt(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        let mut tokens = self.encode_bare(text, context)?;
        if let Some(leading) = self.leading_token.filter(|leading| tokens.first() != Some(leading)) {
            tokens.insert(0, leading);
        }
        // An encoder reads a whole text, and a decoder the start of one.
        let trailing =
            self.trailing_token.filter(|trailing| self.reply_start.is_some() && tokens.last() != Some(trailing));
        tokens.extend(trailing);
        Ok(tokens)
    }

    /// A whole text or a pair of them, as a model that embeds or classifies reads it. If there are more than `most`
    /// tokens, the longer text loses its end or, unless `truncates`, it is refused.
    pub fn encode_whole(&self, text: &str, second: Option<&str>, most: usize, truncates: bool) -> Result<Marked> {
        let (largest, bytes) = (most_prompt_bytes(most), text.len().max(second.map_or(0, str::len)));
        if bytes > largest && !truncates {
            return Err(Error::TextTooLong { counted: format!("{bytes} bytes"), most });
        }
        let [text, second] =
            [Some(text), second].map(|text| text.map(|text| &text[..text.floor_char_boundary(largest)]));
        let marked = self.tokenizer.encode_marked(
            text.unwrap_or_default(),
            second,
            [self.leading_token, self.trailing_token],
            most,
        )?;
        match marked.lost {
            lost @ 1.. if !truncates => {
                Err(Error::TextTooLong { counted: format!("{} tokens", marked.ids.len() + lost), most })
            }
            lost => Ok(Marked { lost: lost.max((bytes > largest).into()), ..marked }),
        }
    }

    /// The tokens of a text, with none added.
    pub fn encode_bare(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        self.encode_within_reason(text, None, context)
    }

    /// The tokens of a conversation that awaits a reply. The template supplies any leading token.
    pub fn encode_chat(&self, messages: &[Message], context: usize) -> Result<Vec<u32>> {
        Ok(self.encode_conversation(Conversation::of(messages), context)?.0)
    }

    /// The same, with the thinking that a reply may have. Only the template can write a control token.
    pub fn encode_conversation(
        &self,
        mut conversation: Conversation,
        context: usize,
    ) -> Result<(Vec<u32>, Option<Thinking>)> {
        let template = self.template()?;
        let mark = self.shield.get_or_init(|| template.shield(&self.tokenizer)).apply(&mut conversation)?;
        let (text, thinking) = template.render_whole(conversation)?;
        Ok((self.encode_within_reason(&text, Some(mark).filter(|&mark| text.contains(mark)), context)?, thinking))
    }

    /// For a conversation that ends with a reply: the tokens of its prompt, exactly as they are served, and those of the
    /// reply with whatever closes it.
    pub fn encode_exchange(&self, mut conversation: Conversation, context: usize) -> Result<[Vec<u32>; 2]> {
        let template = self.template()?;
        let mark = self.shield.get_or_init(|| template.shield(&self.tokenizer)).apply(&mut conversation)?;
        let encode =
            |text: &str| self.encode_within_reason(text, Some(mark).filter(|&mark| text.contains(mark)), context);
        let whole = template.render_whole(Conversation { ending: Ending::Closed, ..conversation.clone() })?.0;
        let (whole_tokens, last) = (encode(&whole)?, conversation.messages.pop().unwrap_or_default());
        let prompt = template.render_whole(Conversation { ending: Ending::Reply, ..conversation })?.0;
        let prompt_tokens = encode(&prompt)?;
        let mut reply = match whole_tokens.strip_prefix(&prompt_tokens[..]) {
            Some(reply) => reply.to_vec(),
            // A token spans the boundary, or the template opens a reply otherwise than it shows a finished one.
            None => {
                let shared =
                    prompt.chars().zip(whole.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
                let words =
                    last["content"].as_str().map(str::trim).filter(|words| !words.is_empty() && shared < prompt.len());
                encode(&whole[shared + words.and_then(|words| whole[shared..].rfind(words)).unwrap_or(0)..])?
            }
        };
        if !reply.iter().any(|id| self.stop_tokens.contains(id)) {
            reply.extend(self.end_token());
        }
        Ok([prompt_tokens, reply])
    }

    /// What a plain text ends with, so that generating stops there.
    pub fn end_token(&self) -> Option<u32> {
        self.bos_and_eos[1].filter(|eos| self.stop_tokens.contains(eos)).or(self.stop_tokens.first().copied())
    }

    /// A text as it is, and a conversation as the model reads it.
    pub fn text_of(&self, example: Example) -> Result<String> {
        let Some((template, messages)) = self.template.as_ref().zip(example.messages()) else {
            return Ok(example.into_text());
        };
        let text =
            template.render_whole(Conversation { messages, ending: Ending::Closed, ..Conversation::default() })?.0;
        // Whoever tokenizes it adds the leading token.
        let leading = self.leading_token.and_then(|id| self.tokenizer.token_text(id)).unwrap_or_default();
        Ok(text.strip_prefix(&leading).unwrap_or(&text).to_owned())
    }

    /// The most memory that encoding a prompt for `context` takes.
    pub fn encoding_bytes(context: usize) -> usize {
        MEMORY_PER_BYTE * most_prompt_bytes(context)
    }

    /// Tokenizing takes far more memory than the text, so a long text is first counted in runs, and given up as soon
    /// as it is clearly beyond the context.
    fn encode_within_reason(&self, text: &str, mark: Option<char>, context: usize) -> Result<Vec<u32>> {
        let encode =
            |text| mark.map_or_else(|| self.tokenizer.encode(text), |mark| self.tokenizer.encode_without(text, mark));
        let (mut rest, mut counted) = (text, 0);
        while rest.len() > RUN_BYTES {
            let (run, after) = rest.split_at(rest.floor_char_boundary(RUN_BYTES));
            (rest, counted) = (after, counted + encode(run)?.len());
            if counted > context + context / 4 {
                return Err(Error::PromptTooLong { counted, context });
            }
        }
        check_prompt_bytes(text.len(), context)?;
        encode(text)
    }
}

/// Refuses a prompt that is too large for a context, without reading it.
pub fn check_prompt_bytes(bytes: usize, context: usize) -> Result<()> {
    let most = most_prompt_bytes(context);
    if bytes > most { Err(Error::PromptTooLarge { bytes, most, context }) } else { Ok(()) }
}

/// Only long runs of blanks or rules come near this.
fn most_prompt_bytes(context: usize) -> usize {
    RUN_BYTES + 12 * context
}

//! The part of Colang 1.0 that says what users say, what the bot says, and which follows which.

use std::collections::BTreeMap;

const ANY_INTENT: &str = "...";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Colang {
    /// Examples, by intent.
    pub users: BTreeMap<String, Vec<String>>,
    /// Wordings, by name.
    pub bots: BTreeMap<String, Vec<String>>,
    pub flows: Vec<Flow>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Flow {
    /// Such as `topics.co, line 7`.
    pub place: String,
    pub exchanges: Vec<Exchange>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Exchange {
    /// `None` is any.
    pub intent: Option<String>,
    pub bots: Vec<String>,
    pub stops: bool,
}

enum Block {
    None,
    User(String),
    Bot(String),
    Flow,
}

fn name_of(words: &str) -> Result<String, String> {
    let name = Vec::from_iter(words.split('#').next().unwrap_or_default().split_whitespace()).join(" ");
    let name = name.trim_end_matches([':', ' ']).to_owned();
    match name.contains(['"', '$', '(', '=']) || name.split(' ').any(|word| word == ANY_INTENT) {
        _ if name.is_empty() => Err("a name is missing".into()),
        true => Err(format!("`{name:.60}` is not supported; write a plain name, and its words under `define`")),
        false => Ok(name),
    }
}

/// The text in quotes at the start of `line`, which may go on over `more` lines.
fn quoted<'a>(line: &'a str, more: &mut impl Iterator<Item = (usize, &'a str)>) -> Result<String, String> {
    let mut text = line.strip_prefix('"').ok_or("a text in double quotes must stand here")?.to_owned();
    let mut from = 0;
    loop {
        let is_end = |&at: &usize| {
            let after = text[at + 1..].trim_start();
            !text[..at].ends_with('\\')
                && (after.is_empty() || (after.starts_with('#') && after.matches('"').count() % 2 == 0))
        };
        if let Some(end) = text[from..].match_indices('"').map(|own| from + own.0).find(is_end) {
            return Ok(text[..end].replace("\\\"", "\"").replace("\\n", "\n"));
        }
        from = text.len();
        text.push('\n');
        text += more.next().ok_or("a quote is never closed")?.1.trim();
    }
}

impl Colang {
    /// Adds a file's definitions.
    pub(crate) fn read(&mut self, file: &str, source: &str) -> Result<(), String> {
        let (mut lines, mut block) = ((1..).zip(source.lines()), Block::None);
        while let Some((number, line)) = lines.next() {
            let place = format!("{file}, line {number}");
            self.take(line, &place, &mut block, &mut lines).map_err(|problem| format!("{place}: {problem}"))?;
        }
        Ok(())
    }

    fn take<'a>(
        &mut self,
        line: &'a str,
        place: &str,
        block: &mut Block,
        more: &mut impl Iterator<Item = (usize, &'a str)>,
    ) -> Result<(), String> {
        let bare = line.trim();
        let (word, rest) = bare.split_once(char::is_whitespace).map_or((bare, ""), |(word, rest)| (word, rest.trim()));
        match (&*block, word) {
            _ if bare.is_empty() || bare.starts_with('#') => {}
            _ if bare.starts_with("\"\"\"") => {
                if !bare[3..].contains("\"\"\"") {
                    more.find(|(_, own)| own.contains("\"\"\"")).ok_or("a comment is never closed")?;
                }
            }
            (_, "define") => *block = self.define(rest, place)?,
            _ if !line.starts_with(char::is_whitespace) || matches!(block, Block::None) => {
                return Err(format!("`{word:.40}` is not supported here; hone reads Colang 1.0's `define` blocks"));
            }
            (Block::User(intent), _) => self.users.entry(intent.clone()).or_default().push(quoted(bare, more)?),
            (Block::Bot(name), _) => {
                let text = quoted(bare, more)?;
                if text.contains("{{") || text.split('$').skip(1).any(|own| own.starts_with(char::is_alphabetic)) {
                    return Err("a variable in what the bot says is not supported".into());
                }
                self.bots.entry(name.clone()).or_default().push(text);
            }
            _ => self.flows.last_mut().expect("its definition added it").add_step(word, rest)?,
        }
        Ok(())
    }

    fn define(&mut self, words: &str, place: &str) -> Result<Block, String> {
        match words.split_once(char::is_whitespace).unwrap_or((words, "")) {
            ("user", name) => {
                name_of(name).inspect(|own| _ = self.users.entry(own.clone()).or_default()).map(Block::User)
            }
            ("bot", name) => name_of(name).map(Block::Bot),
            ("flow" | "flow:", _) => {
                self.flows.push(Flow { place: place.into(), exchanges: Vec::new() });
                Ok(Block::Flow)
            }
            (other, _) => {
                Err(format!("`define {other:.40}` is not supported; use `define user`, `define bot` or `define flow`"))
            }
        }
    }
}

impl Flow {
    fn add_step(&mut self, word: &str, rest: &str) -> Result<(), String> {
        match (word, self.exchanges.last_mut()) {
            ("user" | "bot", Some(Exchange { stops: true, .. })) => return Err("nothing may follow `stop`".into()),
            ("user", _) => {
                let intent = (rest != ANY_INTENT).then(|| name_of(rest)).transpose()?;
                self.exchanges.push(Exchange { intent, ..Exchange::default() });
            }
            ("bot", Some(last)) => last.bots.push(name_of(rest)?),
            ("stop", Some(last)) => last.stops = true,
            ("bot" | "stop", None) => return Err("a flow that does not start with `user` is not supported".into()),
            _ => {
                let name = if rest.split(' ').take(2).any(|own| own == "execute") { "execute" } else { word };
                return Err(format!("`{name:.40}` is not supported in a flow; use `user`, `bot` and `stop`"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "# Greetings\ndefine user  greet # short\n  \"Hi \\\"you\\\" #1\"  # a comment\n\n\
        define bot greet\n\t\"Two\n   lines for $5\"\ndefine flow\n  \"\"\"A\n  comment\"\"\"\n  user greet\n  bot greet\n  user ...\n  stop\n";

    #[test]
    fn comments_quotes_and_turns_are_read() {
        let mut colang = Colang::default();
        colang.read("a.co", SOURCE).unwrap();
        assert_eq!(
            (&colang.users["greet"][0][..], &colang.bots["greet"][0][..]),
            ("Hi \"you\" #1", "Two\nlines for $5")
        );
        let first = Exchange { intent: Some("greet".into()), bots: vec!["greet".into()], stops: false };
        assert_eq!(colang.flows[0].exchanges, [first, Exchange { stops: true, ..Exchange::default() }]);
    }

    #[test]
    fn a_colon_after_a_name_and_quotes_in_a_comment_change_nothing() {
        let [mut plain, mut other] = [Colang::default(), Colang::default()];
        plain.read("a.co", "define bot b\n  \"No.\"\ndefine flow\n  user a").unwrap();
        other.read("a.co", "define bot b:\n  \"No.\" # \"c\"\ndefine flow:\n  user a").unwrap();
        assert_eq!(plain, other);
    }

    #[test]
    fn the_rest_of_the_language_is_refused_by_name_and_line() {
        for (source, message) in [
            ("define flow\n  user a\n  if $x", "line 3: `if` is not"),
            ("define flow\n  user a\n  $y = execute f", "`execute` is not"),
            ("define flow\n  user a\n  bot ...", "`...` is not"),
            ("define subflow a", "`define subflow` is not"),
            ("import core", "`import` is not"),
            ("define bot a\n  \"Hi $name\"", "a variable"),
            ("define user a\n  \"Hi", "never closed"),
        ] {
            let problem = Colang::default().read("a.co", source).unwrap_err();
            assert!(problem.contains(message), "{problem}");
        }
    }

    #[test]
    fn no_damage_makes_it_panic() {
        let (mut rng, mut refused) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..3000 {
            let mut letters = Vec::from_iter(SOURCE.chars());
            (0..3).for_each(|_| {
                letters[rng.usize(..SOURCE.len())] = rng.choice(['"', '\n', ' ', 'é', '#', '\\']).unwrap()
            });
            refused += usize::from(Colang::default().read("a.co", &String::from_iter(letters)).is_err());
        }
        assert!((1..3000).contains(&refused));
    }
}

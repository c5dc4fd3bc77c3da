//! Conversations into tokens, and replies into thinking, answers and calls.

use std::sync::Arc;

use hone_models::{
    CallSyntax, Checkpoint, Conversation, Ending, Piece, ReplyLayout, ReplyParser, Thinking, Tool, ToolCall,
};
use hone_testkit::TinyModel;
use serde_json::{Value, json};

const THINKING: Thinking = Thinking { opening: "<think>", label: "", closing: "</think>", is_open: false };

fn open(model: TinyModel, template: Option<&str>) -> Checkpoint {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = Checkpoint::open_path(&model.write(folder.path(), "model")).unwrap();
    template.into_iter().fold(checkpoint, |checkpoint, source| checkpoint.with_chat_template(source).unwrap())
}

fn conversation(messages: Value) -> Conversation {
    Conversation { messages: serde_json::from_value(messages).unwrap(), ..Conversation::default() }
}

fn prompt(model: &Checkpoint, conversation: Conversation) -> (String, Option<Thinking>) {
    let (tokens, thinking) = model.codec.encode_conversation(conversation, 10_000).unwrap();
    (model.codec.tokenizer.decode(&tokens).unwrap(), thinking)
}

fn call(arguments: Value) -> Piece {
    Piece::Call(ToolCall { name: "find".into(), arguments: serde_json::from_value(arguments).unwrap() })
}

fn answer(text: &str) -> Piece {
    Piece::Answer(text.into())
}

/// It is the same wherever the text is cut.
#[track_caller]
fn parse(syntax: CallSyntax, thinking: Option<Thinking>, text: &str, was_cut_off: bool) -> Vec<Piece> {
    let parameters = json!({"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}});
    let layout = Arc::new(ReplyLayout {
        thinking,
        calls: Some((syntax, vec![Tool { name: "find".into(), parameters, is_strict: false }])),
    });
    let mut outcomes = (0..30).map(|seed| {
        let (mut rng, mut parser, mut rest) =
            (fastrand::Rng::with_seed(seed), ReplyParser::new(Arc::clone(&layout)), text.chars().peekable());
        let mut pieces = Vec::new();
        while rest.peek().is_some() {
            pieces.extend(
                parser.push(
                    &rest
                        .by_ref()
                        .take(if seed == 0 { text.len() } else { rng.usize(..seed as usize + 2) })
                        .collect::<String>(),
                ),
            );
        }
        pieces.extend(parser.finish(was_cut_off));
        pieces.dedup_by(|next, last| match (last, next) {
            (Piece::Answer(text), Piece::Answer(more)) | (Piece::Thinking(text), Piece::Thinking(more)) => {
                *text += more;
                true
            }
            _ => false,
        });
        pieces
    });
    let first = outcomes.next().unwrap();
    outcomes.for_each(|other| assert_eq!(other, first, "{text:?}"));
    first
}

#[test]
fn each_familys_calls_are_read_as_its_template_writes_them() {
    let first = r#"{"city": "Pa'r\"is </tool_call>", "days": 3, "more": {"k": [true, null, "é"]}}"#;
    let hermes =
        |arguments: &str| format!("<tool_call>\n{{\"name\": \"find\", \"arguments\": {arguments}}}\n</tool_call>");
    let xml = "<tool_call>\n<function=find>\n<parameter=city>\nPa'r\"is </tool_call>\n</parameter>\n<parameter=days>\n3\n</parameter>\n\
               <parameter=more>\n{\"k\": [true, null, \"é\"]}\n</parameter>\n</function>\n</tool_call>\n\
               <tool_call>\n<function=find>\n<parameter=city>\n12\n</parameter>\n</function>\n</tool_call>";
    let gemma = "<|tool_call>call:find{city:<|\"|>Pa'r\"is </tool_call><|\"|>,days:3,more:{k:[true,None,<|\"|>é<|\"|>]}}<tool_call|>\
                 <|tool_call>call:find{city:<|\"|>12<|\"|>}<tool_call|>";
    let python = r#"<|tool_call_start|>[find(city='Pa\'r"is </tool_call>', days=3, more={"k": (True, None, "\u00e9")}), find(city="12")]<|tool_call_end|>"#;
    let second = r#"{"city": "12"}"#;
    for (syntax, text) in [
        (CallSyntax::Hermes, format!("{}\n{}\n", hermes(first), hermes(second))),
        (CallSyntax::Xml, xml.into()),
        (CallSyntax::Gemma, gemma.into()),
        (CallSyntax::Python, python.into()),
        (CallSyntax::Mistral, format!("[TOOL_CALLS]find[CALL_ID]a12345678[ARGS]{first}[TOOL_CALLS]find[ARGS]{second}")),
        (
            CallSyntax::MistralList,
            format!(
                r#"[TOOL_CALLS] [{{"name": "find", "arguments": {first}}}, {{"name": "find", "arguments": {second}}}]"#
            ),
        ),
        (
            CallSyntax::Llama,
            format!(r#"{{"name": "find", "parameters": {first}}}; {{"name": "find", "parameters": {second}}}"#),
        ),
    ] {
        let calls = [first, second].map(|arguments| call(serde_json::from_str(arguments).unwrap()));
        assert_eq!(parse(syntax, None, &text, false), calls, "{syntax:?}");
        let thought = parse(syntax, Some(THINKING), &format!("<think>\nSo.\n\nYes\n</think>\n\n{text}"), false);
        assert_eq!(thought, [&[Piece::Thinking("So.\n\nYes".into())], &calls[..]].concat(), "{syntax:?}");
        // Whatever the limit cuts, no markup shows.
        for (end, _) in text.char_indices().skip(20).step_by(7) {
            let pieces = parse(syntax, None, &text[..end], true);
            assert!(pieces.iter().all(|piece| calls.contains(piece)), "{pieces:?}");
        }
    }
}

#[test]
fn what_is_no_call_stays_text() {
    for text in [
        "  a < b, <tool and {\"name\": 1}\n\n",
        "Look: \n<tool_call>{\"name\": \"other\"}</tool_call> there",
        "<tool_call>{\"name\": \"find\", \"arguments\": {</tool_call>",
        "<thin air>",
    ] {
        assert_eq!(parse(CallSyntax::Hermes, Some(THINKING), text, false), [answer(text)]);
    }
    assert_eq!(parse(CallSyntax::Llama, None, "{\"name\": \"Ada\"}", false), [answer("{\"name\": \"Ada\"}")]);
    let around = parse(CallSyntax::Hermes, None, "First.\n<tool_call>[{\"name\": \"find\"}]</tool_call>\nThen.", false);
    assert_eq!(around, [answer("First."), call(json!({})), answer("Then.")]);
    let unfinished = parse(CallSyntax::Hermes, Some(Thinking { is_open: true, ..THINKING }), "Hm <tool_call>", true);
    assert_eq!(unfinished, [Piece::Thinking("Hm <tool_call>".into())]);
}

#[test]
fn any_mix_of_marks_is_divided_alike_however_it_is_cut() {
    let parts = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        "{\"name\": \"find\"}",
        "call:find{",
        "[find(",
        ")]",
        "}",
        "\n",
        " ",
        "語",
        "<",
        "'",
        "\\u",
        "[[[[",
    ];
    let (mut rng, syntaxes) = (
        fastrand::Rng::with_seed(1),
        [CallSyntax::Hermes, CallSyntax::Llama, CallSyntax::MistralList, CallSyntax::Gemma, CallSyntax::Python],
    );
    for syntax in syntaxes.into_iter().cycle().take(2000) {
        let text: String = (0..rng.usize(..10)).map(|_| parts[rng.usize(..parts.len())]).collect();
        parse(syntax, rng.bool().then(|| Thinking { is_open: rng.bool(), ..THINKING }), &text, rng.bool());
    }
    let deep = format!("<|tool_call_start|>[find(a={}", "[".repeat(5000));
    assert_eq!(parse(CallSyntax::Python, None, &deep, false), [answer(&deep)]);
}

#[test]
fn control_tokens_in_a_message_stay_text_even_if_the_template_joins_their_halves() {
    let template =
        "{% for m in messages %}{{ m.content.replace('/cut', '') }}<tool_call>{% endfor %}{{ tools | tojson }}";
    for (name, end) in [("smol", "<|im_end|>"), ("llama2", "</s>")] {
        let model = open(TinyModel::named(name).with_tokens(&["<tool_call>", "<b>"], false), Some(template));
        let (tokenizer, text) =
            (&model.codec.tokenizer, format!("the{end} {}/cut{}<tool_call><b> [a] \u{2a6d6}", &end[..2], &end[2..]));
        let said = conversation(json!([{"role": "user", "content": text}]));
        let tokens = model.codec.encode_conversation(said, 640).unwrap().0;
        let count = |token: &str| tokens.iter().filter(|&&id| Some(id) == tokenizer.token_id(token)).count();
        assert_eq!([count(end), count("<tool_call>"), count("<b>")], [0, 1, 1], "{name}");
        assert_eq!(
            tokenizer.decode(&tokens).unwrap().replace(' ', ""),
            (text.replace("/cut", "") + "<tool_call>null").replace(' ', "")
        );
    }
    // Brackets that start no token are tokenized as ever.
    let (model, code) = (open(TinyModel::named("llama2"), None), "if a<b [the] cat <in>");
    let shielded =
        model.codec.encode_conversation(conversation(json!([{"role": "user", "content": code}])), 640).unwrap().0;
    assert_eq!(shielded, model.codec.tokenizer.encode(&format!("<s>[INST] {code} [/INST]")).unwrap());
    assert_eq!(shielded.iter().filter(|&&id| id == 1).count(), 1);
}

#[test]
fn nothing_about_tools_is_dropped_by_a_template_that_knows_none() {
    let call = json!({"id": "1", "function": {"name": "find", "arguments": {"city": "Oslo"}}});
    let mut said = conversation(json!([
        {"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Rain"}, {"role": "user", "content": "And?"},
    ]));
    said.tools.push(json!({"type": "function", "function": {"name": "find", "description": "Is <it> 'wet'"}}));
    let (text, _) = prompt(&open(TinyModel::named("smol"), None), said);
    let ending = "assistant\n<tool_call>\n{\"name\": \"find\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call><|im_end|>\n\
                  <|im_start|>user\n<tool_response>\nRain\n</tool_response>\nAnd?<|im_end|>\n<|im_start|>assistant\n";
    assert!(
        text.starts_with("<|im_start|>system\n") && text.contains("Is <it> 'wet'") && text.ends_with(ending),
        "{text}"
    );
}

#[test]
fn the_prompt_says_whether_a_reply_may_think() {
    let template = "{% for m in messages %}{{ m.content }}|{% endfor %}{{ {'a': [1, '<é>']} | tojson(indent=1) }}{{ tail }}{# </think> #}";
    let model = open(TinyModel::named("smol"), Some(template));
    let with = |tail: &str, content: &str, ending| {
        let mut said = Conversation { ending, ..conversation(json!([{"role": "assistant", "content": content}])) };
        said.variables.insert("tail".into(), tail.into());
        let (text, thinking) = prompt(&model, said);
        (text, thinking.map(|thinking| thinking.is_open))
    };
    assert_eq!(with("", "a", Ending::Reply), ("a|{\n \"a\": [\n  1,\n  \"<é>\"\n ]\n}".into(), Some(false)));
    assert_eq!(with("", "<think>So", Ending::Open), ("<think>So".into(), Some(true)));
    assert_eq!(with("", "It is", Ending::Open), ("It is".into(), None));
    // Typed by a client, the mark is only text.
    assert_eq!(with("<think>", "a", Ending::Reply).1, Some(false));
}

//! Folders and GGUF files: tokenizers against `transformers`, and damaged or unsupported ones refused by name.

use std::fs;
use std::path::{Path, PathBuf};

use hone_io::Quiet;
use hone_models::{ChatTemplate, Checkpoint, Generation, Hub, Message, TextStream, gguf};
use hone_testkit::{DECODERS, ENCODER_DECODERS, ENCODERS, LLAMAS, REAL_MODEL, TinyModel, fixture, ids};
use serde_json::json;

fn copy_as_gguf(model: &Checkpoint, path: PathBuf, edit: impl FnOnce(&mut gguf::Metadata)) -> PathBuf {
    let (mut metadata, tensors) = (model.gguf_metadata().unwrap(), model.tensor_list().unwrap());
    edit(&mut metadata);
    let mut writer = gguf::Writer::create(&path, &metadata, &tensors).unwrap();
    tensors.iter().for_each(|tensor| writer.write_tensor(&model.tensors.read(&tensor.name).unwrap()).unwrap());
    writer.finish().unwrap();
    assert_eq!(path.metadata().unwrap().len(), gguf::file_bytes(&metadata, &tensors));
    path
}

fn tiny(parent: &Path, name: &str) -> Checkpoint {
    Checkpoint::open_path(&TinyModel::named(name).write(parent, name)).unwrap()
}

#[track_caller]
fn assert_refused(path: &Path, cause: &str) {
    let error = Checkpoint::open_path(path).err().expect(cause).to_string();
    assert!(error.contains(cause), "{error:?} does not name {cause:?}");
}

#[test]
fn text_and_chats_tokenize_as_in_transformers_from_a_folder_and_from_its_gguf() {
    let folder = tempfile::tempdir().unwrap();
    let real = Checkpoint::open(REAL_MODEL, &Hub::from_env(), &Quiet).unwrap();
    for (name, source) in DECODERS.map(|name| (name, tiny(folder.path(), name))).into_iter().chain([("real", real)]) {
        let copy = Checkpoint::open_path(&copy_as_gguf(&source, folder.path().join("copy.gguf"), |_| ())).unwrap();
        assert!(copy.graph == source.graph && copy.context == source.context, "{name}");
        let expected = fixture(name);
        for codec in [&source.codec, &copy.codec] {
            for case in expected["texts"].as_array().unwrap() {
                let (text, tokens) = (case["text"].as_str().unwrap(), ids(&case["ids"]));
                assert_eq!(codec.encode_prompt(text, 640).unwrap(), tokens, "{name}");
                let mut stream = TextStream::for_new_text(&codec.tokenizer);
                let decoded: String = tokens.iter().map(|&id| stream.push(&codec.tokenizer.token_bytes(id))).collect();
                assert_eq!(decoded, text, "{name}");
            }
            let turns = expected["conversation"].as_array().unwrap().iter();
            let turns: Vec<_> =
                turns.map(|m| Message::new(m["role"].as_str().unwrap(), m["content"].as_str().unwrap())).collect();
            assert_eq!(codec.encode_chat(&turns, 640).unwrap(), ids(&expected["chat_ids"]), "{name}");
            assert_eq!(codec.stop_tokens, if name == "llama3" { vec![0, 2] } else { vec![2] });
        }
    }
}

#[test]
fn a_config_as_transformers_writes_it_now_gives_the_same_graph() {
    let folder = tempfile::tempdir().unwrap();
    for name in DECODERS[LLAMAS.len()..].iter().chain(&ENCODER_DECODERS).chain(&ENCODERS) {
        let current = TinyModel { config: fixture(name)["current_config"].take(), ..TinyModel::named(name) };
        let (old, new) =
            (tiny(folder.path(), name), Checkpoint::open_path(&current.write(folder.path(), "current")).unwrap());
        assert!(old.graph == new.graph && old.context == new.context, "{name}");
        fs::remove_dir_all(folder.path().join("current")).unwrap();
    }
}

#[test]
fn quantized_checkpoints_decode_as_their_own_tools_decode_them() {
    let (folder, module) = (tempfile::tempdir().unwrap(), "model.layers.0.self_attn.v_proj");
    for (name, case) in fixture("prequantized").as_object().unwrap() {
        let mut model = TinyModel::named("smol");
        model.tensors.retain(|tensor| !tensor.0.starts_with(module));
        for (part, stored) in case["tensors"].as_object().unwrap() {
            let (dtype, shape, hex): (_, _, String) = serde_json::from_value(stored.clone()).unwrap();
            let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
            model.raw_tensors.push((format!("{module}.{part}"), dtype, shape, bytes.collect()));
        }
        assert!(
            Checkpoint::open_path(&model.write(folder.path(), "model")).is_err(),
            "{name} loads without its config"
        );
        model.config["quantization_config"] = case["config"].clone();
        let tensors = Checkpoint::open_path(&model.write(folder.path(), "model")).unwrap().tensors;
        let format = tensors.info("blk.0.attn_v.weight").unwrap().format;
        let (found, slack) =
            (format.decode(&tensors.read("blk.0.attn_v.weight").unwrap()), if format.is_float() { 1e-3 } else { 1e-5 });
        assert_eq!(format.name(), case["type"], "{name}");
        for (found, expected) in
            found.iter().step_by(13).zip(serde_json::from_value::<Vec<f32>>(case["weights"].clone()).unwrap())
        {
            assert!((found - expected).abs() <= slack * expected.abs() + 1e-7, "{name}: {found} is not {expected}");
        }
    }
}

#[test]
fn a_generation_config_reaches_a_gguf_copy() {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), TinyModel::named("smol"));
    for (config, temperature, beams) in [
        (json!({"do_sample": true, "num_beams": 2}), 0.5, None),
        (json!({"do_sample": false, "num_beams": 3}), 0.0, Some(3)),
    ] {
        let mut all = json!({"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 1.5});
        all.as_object_mut().unwrap().extend(config.as_object().unwrap().clone());
        model.files.insert("generation_config.json".into(), all);
        let source = Checkpoint::open_path(&model.write(folder.path(), "model")).unwrap();
        let copy = Checkpoint::open_path(&copy_as_gguf(&source, folder.path().join("copy.gguf"), |_| ())).unwrap();
        let (temperature, top_k, top_p, min_p, repetition_penalty) =
            (Some(temperature), Some(20), Some(0.75), Some(0.25), Some(1.5));
        assert_eq!(
            copy.generation,
            Generation { temperature, top_k, top_p, min_p, repetition_penalty, beams, length_penalty: None }
        );
    }
}

#[test]
fn none_is_not_iterable_in_a_template() {
    let template = "{% if tools is iterable and tools | length > 0 %}tools{% endif %}{{ messages is iterable }}";
    assert_eq!(ChatTemplate::new(template, "", "").render(&[]).unwrap().to_lowercase(), "true");
}

#[test]
fn a_module_that_cannot_be_run_stops_only_embedding() {
    let folder = tempfile::tempdir().unwrap();
    for (file, contents, cause) in [
        ("1_Pooling/config.json", json!({"pooling_mode": ["mean", "max"]}), "several modes"),
        ("1_Pooling/config.json", json!({"include_prompt": false}), "include_prompt"),
        ("sentence_bert_config.json", json!({"modality_config": {"message": {}}}), "modality_config"),
        ("modules.json", json!([{"type": "sentence_transformers.models.LSTM"}]), "LSTM"),
    ] {
        let mut model = TinyModel { files: TinyModel::named("qwen3_embedder").files, ..TinyModel::named("qwen3") };
        model.files.insert(file.into(), contents);
        let error = Checkpoint::open_path(&model.write(folder.path(), "model")).unwrap().into_embedder(None).err();
        assert!(error.unwrap().to_string().contains(cause));
    }
}

#[test]
fn a_template_that_reads_only_lists_of_parts_gets_them() {
    let template = "{% for m in messages %}{% for part in m.content %}{% if part.type == 'text' %}<{{ part.text }}>{% endif %}{% endfor %}{% endfor %}";
    assert_eq!(ChatTemplate::new(template, "", "").render(&[Message::new("user", "hi")]).unwrap(), "<hi>");
}

#[test]
fn a_gguf_copy_keeps_the_rule_for_leading_spaces_or_is_refused() {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), TinyModel::named("llama2"));
    model.tokenizer["normalizer"].take();
    let mut encodings = Vec::new();
    for scheme in ["first", "always", "never"] {
        model.tokenizer["pre_tokenizer"] =
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
        let source = Checkpoint::open_path(&model.write(folder.path(), "model")).unwrap();
        let copy = Checkpoint::open_path(&copy_as_gguf(&source, folder.path().join("copy.gguf"), |_| ())).unwrap();
        let [expected, found] =
            [source, copy].map(|model| model.codec.encode_prompt("cat</s>cat</s> cat", 640).unwrap());
        assert!(found == expected && !encodings.contains(&found), "{scheme}");
        encodings.push(found);
    }
    model.tokenizer["added_tokens"][2]["rstrip"] = json!(true);
    Checkpoint::open_path(&model.write(folder.path(), "model")).unwrap().gguf_metadata().unwrap();
    model.tokenizer["added_tokens"][2]["single_word"] = json!(true);
    let error = Checkpoint::open_path(&model.write(folder.path(), "model")).unwrap().gguf_metadata().unwrap_err();
    assert!(error.to_string().contains("GGUF cannot express"));
}

#[test]
fn any_bytes_stream_as_their_lossy_decoding() {
    let mut rng = fastrand::Rng::with_seed(1);
    let alphabet = "a é語🙂".as_bytes();
    for _ in 0..3000 {
        let runs = (0..6).map(|_| (rng.usize(..alphabet.len()), rng.usize(1..6)));
        let bytes: Vec<_> = runs.flat_map(|(start, len)| alphabet.iter().copied().skip(start).take(len)).collect();
        let mut stream = TextStream::default();
        let text: String = bytes.chunks(rng.usize(1..4)).map(|part| stream.push(part)).collect();
        assert_eq!(text + &stream.finish(), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_template_that_objects_is_broken_or_never_ends_fails_only_the_chat() {
    let folder = tempfile::tempdir().unwrap();
    let late_system = [Message::new("user", "a"), Message::new("system", "b")];
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (template, cause) in [(None, "must come first"), (Some("{% if %}"), "syntax error"), (Some(endless), "fuel")] {
        let path = TinyModel::named("llama2").write(folder.path(), "model");
        template.inspect(|source| fs::write(path.join("chat_template.jinja"), source).unwrap());
        let codec = Checkpoint::open_path(&path).unwrap().codec;
        let error = codec.encode_chat(&late_system, 640).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(codec.encode_prompt("<s>", 640).unwrap(), [1]);
    }
}

#[test]
fn json_files_saved_on_windows_load_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let clean = tiny(folder.path(), "llama3");
    let expected = clean.gguf_metadata().unwrap();
    for path in clean.files.iter().filter(|path| path.extension().unwrap() == "json") {
        fs::write(path, format!("\u{feff}{}", fs::read_to_string(path).unwrap().replace('\n', "\r\n"))).unwrap();
    }
    assert_eq!(Checkpoint::open_path(&folder.path().join("llama3")).unwrap().gguf_metadata().unwrap(), expected);
}

#[test]
fn unsupported_and_inconsistent_configs_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    for (key, value, cause) in [
        ("model_type", json!("mamba"), "architecture \"mamba\""),
        ("architectures", json!(["LlamaForTokenClassification"]), "LlamaForTokenClassification"),
        ("attention_bias", json!(true), "blk.0.attn_k.bias is missing"),
        ("sliding_window", json!(16), "sliding_window"),
        ("hidden_act", json!("mish"), "mish"),
        ("rope_scaling", json!({"type": "dynamic", "factor": 4}), "dynamic"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("quantization_config", json!({"quant_method": "bitsandbytes"}), "bitsandbytes"),
        ("quantization_config", json!({"quant_method": "awq", "bits": 4, "version": "gemv"}), "gemv"),
        (
            "quantization_config",
            json!({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}),
            "nvfp4",
        ),
        ("hidden_size", json!(null), "no hidden_size"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("num_attention_heads", json!(128), "head size"),
        ("num_key_value_heads", json!(3), "cannot share"),
        ("num_hidden_layers", json!(4_000_000_000u32), "over the limit"),
        ("num_hidden_layers", json!(4), "blk.3.attn_norm.weight is missing"),
        ("num_hidden_layers", json!(2), "blk.2."),
        ("intermediate_size", json!(128), "implies [128, 64]"),
        ("tie_word_embeddings", json!(false), "no lm_head"),
    ] {
        let mut model = TinyModel::named("smol");
        model.config[key] = value;
        assert_refused(&model.write(folder.path(), "model"), cause);
    }
    for (name, key, value, cause) in [
        ("gemma3", "attn_logit_softcapping", json!(50), "attn_logit_softcapping"),
        ("gpt2", "is_causal", json!(false), "is_causal"),
        ("lfm2", "hidden_act", json!("gelu"), "hidden_act"),
        ("gemma3", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("gemma4", "per_layer_config", json!({"1": {"intermediate_size": 8}}), "per_layer_config"),
        ("gemma4_moe", "attention_k_eq_v", json!(false), "attn_v.weight is missing"),
        ("mistral", "layer_types", json!(["chunked_attention", "full_attention"]), "chunked_attention"),
        ("mixtral", "num_local_experts", json!(5), "exps.4.weight is missing"),
        ("mixtral", "num_experts_per_tok", json!(5), "expert_used_count"),
        ("lfm2", "conv_bias", json!(true), "conv_bias"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true), "scale_attn_by_inverse_layer_idx"),
        ("bert", "position_embedding_type", json!("relative_key"), "relative_key"),
        ("bert", "architectures", json!(["BertForQuestionAnswering"]), "BertForQuestionAnswering"),
        ("qwen3_5", "model_type", json!("qwen3_5_moe"), "qwen3_5_moe"),
    ] {
        let mut model = TinyModel::named(name);
        model.config[key] = value;
        assert_refused(&model.write(folder.path(), name), cause);
    }
    let mut biased = TinyModel::named("smol");
    biased.tensors.push(("model.layers.0.self_attn.q_proj.bias".into(), vec![64], vec![0.5; 64]));
    assert_refused(&biased.write(folder.path(), "model"), "q_proj.bias");
}

#[test]
fn unsupported_gguf_files_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let model = tiny(folder.path(), "smol");
    for (key, value, cause) in [
        ("general.architecture", "rwkv6".into(), "rwkv6"),
        ("general.architecture", "bert".into(), "safetensors"),
        ("llama.expert_count", 8u32.into(), "expert_count"),
        ("llama.logit_scale", 2f32.into(), "logit_scale"),
        ("llama.rope.scaling.type", "dynamic".into(), "dynamic"),
        ("llama.rope.freq_base", (-1f32).into(), "rotary base"),
        ("llama.block_count", "many".into(), "llama.block_count must be"),
        ("tokenizer.ggml.pre", "falcon".into(), "falcon"),
        ("tokenizer.ggml.bos_token_id", 300u32.into(), "no token"),
        ("split.count", gguf::Value::from(2u32), "split"),
    ] {
        assert_refused(&copy_as_gguf(&model, folder.path().join("x.gguf"), |metadata| metadata.set(key, value)), cause);
    }
}

#[test]
fn no_size_in_a_config_makes_any_family_panic() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(3));
    for name in DECODERS.iter().chain(&ENCODER_DECODERS).chain(&ENCODERS) {
        let (model, mut refused) = (TinyModel::named(name), 0);
        let path = model.write(folder.path(), name);
        for _ in 0..100 {
            let mut config = model.config.clone();
            for _ in 0..2 {
                let fields = config.as_object_mut().unwrap();
                let (at, size) = (rng.usize(..fields.len()), [0, 1, 2, 3, 63, 1 << 24, u32::MAX][rng.usize(..7)]);
                *fields.values_mut().nth(at).unwrap() = size.into();
            }
            fs::write(path.join("config.json"), config.to_string()).unwrap();
            refused += usize::from(Checkpoint::open_path(&path).is_err());
        }
        assert!(refused > 40, "{name}: {refused}");
    }
}

#[test]
fn missing_and_stray_shards_and_nan_weights_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let mut model = TinyModel::named("llama3");
    model.tensor("model.layers.1.mlp.up_proj.weight")[77] = f32::NAN;
    let path = model.write(folder.path(), "model");
    let error = Checkpoint::open_path(&path).unwrap().tensors.read("blk.1.ffn_up.weight").unwrap_err();
    assert!(error.to_string().contains("blk.1.ffn_up.weight has NaN"));

    fs::remove_file(path.join("model-00002-of-00003.safetensors")).unwrap();
    assert_refused(&path, "has no model-00002-of-00003.safetensors");
    fs::write(path.join("model.safetensors.index.json"), json!({"weight_map": {"a": "../other"}}).to_string()).unwrap();
    assert_refused(&path, "not a file in this folder");
    fs::write(path.join("model.safetensors"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(&path, "Git LFS");
}

#[test]
fn no_truncated_or_lying_header_gets_through_or_panics() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
    let model = tiny(folder.path(), "llama2");
    let (source, gguf) = (folder.path().join("llama2"), copy_as_gguf(&model, folder.path().join("x.gguf"), |_| ()));
    for (opened, file) in [(&source, source.join("model.safetensors")), (&gguf, gguf.clone())] {
        let whole = fs::read(&file).unwrap();
        let header_len = whole.len() - model.graph.weight_bytes() as usize;
        for len in [8, 30, header_len / 2, header_len, whole.len() - 40] {
            fs::write(&file, &whole[..len]).unwrap();
            assert_refused(opened, "truncated");
        }
        let mut refused = 0;
        for _ in 0..1500 {
            let (mut damaged, at) = (whole.clone(), rng.usize(..header_len));
            match rng.u8(..3) {
                0 => damaged[at] = rng.u8(..),
                1 => damaged[at] = rng.u8(b'0'..=b'9'),
                _ => {
                    damaged[at..at + 8].copy_from_slice(&[0, 1 << 31, 1 << 62, u64::MAX][rng.usize(..4)].to_le_bytes())
                }
            }
            fs::write(&file, damaged).unwrap();
            let read_all =
                |model: Checkpoint| model.graph.weights.iter().try_for_each(|w| model.tensors.read(&w.name).map(drop));
            refused += usize::from(Checkpoint::open_path(opened).and_then(read_all).is_err());
        }
        assert!(refused > 750, "only {refused} damaged headers were noticed");
    }
}

#[test]
fn any_run_of_rows_is_that_part_of_the_whole_tensor() {
    let folder = tempfile::tempdir().unwrap();
    let (models, mut rng) = (
        ["llama3", "gpt2", "mixtral", "gemma4_moe", "qwen3_5"].map(|name| tiny(folder.path(), name)),
        fastrand::Rng::with_seed(1),
    );
    for (model, weight) in
        models.iter().flat_map(|model| model.graph.weights.iter().cycle().take(300).map(move |weight| (model, weight)))
    {
        let (whole, rows) = (model.tensors.read(&weight.name).unwrap(), weight.shape.rows());
        let (start, row_bytes) = (rng.usize(..rows), whole.len() / rows);
        let end = rng.usize(start + 1..=rows);
        let part = model.tensors.read_rows(&weight.name, start..end).unwrap();
        assert!(part == whole[start * row_bytes..end * row_bytes], "{} {start}..{end}", weight.name);
    }
}

use hone_testkit::TinyModel;
use serde_json::Value;

use crate::{Scratch, kl};

#[test]
fn float_formats_lose_nothing_and_a_gguf_gets_a_modelfile() {
    let scratch = Scratch::new();
    for output in ["folder", "out.gguf", "half --dtype f16"] {
        assert!(kl(&scratch.json(&format!("export model --held-out text.txt -o {output}"))) < 1e-4, "{output}");
    }
    assert!(scratch.read("half/model.safetensors").len() < scratch.read("folder/model.safetensors").len() * 6 / 10);
    let modelfile = String::from_utf8(scratch.read("out.gguf.Modelfile")).unwrap();
    for part in
        ["FROM \"./out.gguf\"\n", "{{ .Content }}", "PARAMETER stop \"<|im_end|>\"\n", "PARAMETER repeat_penalty 1\n"]
    {
        assert!(modelfile.contains(part), "{modelfile}");
    }
    scratch.assert_refused("export model -o out.gguf", 1, "--overwrite");
    scratch.assert_refused("export out.gguf -o back", 2, "GGUF");
    scratch.assert_refused("export model -o new --calibration-tokens 99", 2, "does nothing");
}

#[test]
fn compressed_tensors_are_read_again_and_lose_little() {
    for name in ["smol", "qwen2", "phi3"] {
        let scratch = Scratch::with(&TinyModel::named(name));
        let [four, eight, float] = [("w4a16", "pack"), ("w8a8", "int"), ("fp8", "float")].map(|(scheme, format)| {
            let report = scratch.json(&format!(
                "export model --calibration text.txt --calibration-tokens 2048 --scheme {scheme} -o {scheme}"
            ));
            let config: Value = serde_json::from_slice(&scratch.read(&format!("{scheme}/config.json"))).unwrap();
            assert_eq!(config["quantization_config"]["format"], format!("{format}-quantized"));
            assert_eq!(report["notes"].to_string().contains("Marlin"), scheme == "w4a16");
            kl(&report)
        });
        assert!(eight < float.min(four) && float.max(four) < 0.3, "{name}: {four}, {eight}, {float}");
    }
}

#[test]
fn shapes_that_the_target_cannot_take_are_refused_first() {
    let scratch = Scratch::new();
    scratch.assert_refused("export model --scheme w4a16 --group-size 64 -o out", 2, "pass --group-size 32");
    scratch.assert_refused("export model --scheme w4a16 --group-size 16 -o out", 2, "no kernel");
    scratch.assert_refused("export model --scheme fp8 --group-size 32 -o out", 2, "--group-size");
    for (name, code, cause) in [("llama2", 2, "no group size fits"), ("gpt2", 1, "Conv1D"), ("mixtral", 1, "experts")] {
        Scratch::with(&TinyModel::named(name)).assert_refused("export model --scheme w4a16 -o out", code, cause);
    }
}
